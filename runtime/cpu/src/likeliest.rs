//! Finds the high logits of a row under a mask. Most pieces of a row have none, which their largest value shows.

use rouse_backend::SampleSpec;

use crate::kernels::{Kernels, LANES};

const PIECE: usize = 512;
const WORD: usize = u32::BITS as usize;

/// Whether its pick is the [`likeliest`], and it needs no other logit.
pub fn is_plainly_greedy(spec: &SampleSpec<'_>) -> bool {
    spec.inverse_temperature().is_none() && spec.logprobs.is_none() && spec.adjustments.is_empty()
}

/// Calls `visit` with allowed tokens in order, but not with those of a piece in which no logit times `scale` reaches what it
/// last returned, or at first `floor`. Tokens past the mask's end are allowed.
fn visit_high(
    kernels: Kernels,
    (logits, scale, mask): (&[f32], f32, &[u32]),
    mut floor: f32,
    mut visit: impl FnMut(usize, f32) -> f32,
) {
    let mut masks = mask.chunks(PIECE / WORD);
    for (index, piece) in logits.chunks(PIECE).enumerate() {
        let mask = masks.next().unwrap_or_default();
        let allows_some = WORD * mask.len() < piece.len() || mask.iter().fold(0, |all, word| all | word) != 0;
        if allows_some && kernels.max(piece) * scale >= floor {
            for (word, logits) in piece.chunks(WORD).enumerate() {
                let mut bits = mask.get(word).copied().unwrap_or(u32::MAX);
                while let Some(logit) = logits.get(bits.trailing_zeros() as usize) {
                    floor = visit(index * PIECE + word * WORD + bits.trailing_zeros() as usize, logit * scale);
                    bits &= bits - 1;
                }
            }
        }
    }
}

/// The first of the best, once they are multiplied by `scale`, which is positive.
pub fn likeliest(kernels: Kernels, logits: &[f32], scale: f32, mask: &[u32]) -> Option<usize> {
    let (mut best, mut first) = (f32::NEG_INFINITY, 0);
    visit_high(kernels, (logits, scale, mask), best, |token, logit| {
        if logit > best {
            (best, first) = (logit, token);
        }
        best
    });
    best.is_finite().then_some(first)
}

/// In order, those with an allowed logit of at least `floor`.
pub fn panels_reaching(kernels: Kernels, logits: &[f32], floor: f32, mask: &[u32]) -> Vec<usize> {
    let mut panels = Vec::new();
    visit_high(kernels, (logits, 1.0, mask), floor, |token, logit| {
        if logit >= floor && panels.last() != Some(&(token / LANES)) {
            panels.push(token / LANES);
        }
        floor
    });
    panels
}
