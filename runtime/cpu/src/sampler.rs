//! Picks a token from one row of logits.

use std::cmp::Ordering;

use rouse_backend::{Logprobs, Sample, SampleSpec};

use crate::kernels::Kernels;
use crate::likeliest::{is_plainly_greedy, likeliest};

pub fn sample(kernels: Kernels, logits: &mut [f32], scale: f32, spec: &SampleSpec<'_>) -> Option<Sample> {
    if is_plainly_greedy(spec) {
        return likeliest(kernels, logits, scale, spec.mask.unwrap_or_default())
            .map(|token| Sample { token: token as u32, logprobs: None });
    }
    logits.iter_mut().for_each(|logit| *logit *= scale);
    let original = spec.logprobs.map(|count| (logits.to_vec(), count));
    for adjustment in &spec.adjustments {
        let logit = &mut logits[adjustment.token as usize];
        *logit = if *logit > 0.0 { *logit / adjustment.penalty } else { *logit * adjustment.penalty } + adjustment.bias;
    }
    apply_mask(logits, spec.mask.unwrap_or_default());
    let best = Some(kernels.max(logits)).filter(|best| best.is_finite())?;
    let token = match spec.inverse_temperature() {
        None => logits.iter().position(|logit| *logit == best)? as u32,
        Some(factor) => {
            let total = kernels.exponentiate(logits, best, factor);
            draw(logits, total, spec)?
        }
    };
    Some(Sample { token, logprobs: original.map(|(logits, count)| logprobs(kernels, logits, token, count)) })
}

fn apply_mask(logits: &mut [f32], mask: &[u32]) {
    for (logits, word) in logits.chunks_mut(32).zip(mask) {
        match word {
            &u32::MAX => {}
            0 => logits.fill(f32::NEG_INFINITY),
            _ => (0..logits.len()).filter(|bit| word >> bit & 1 == 0).for_each(|bit| logits[bit] = f32::NEG_INFINITY),
        }
    }
}

fn likelier_first(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn keep_likeliest(candidates: &mut Vec<(u32, f32)>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, likelier_first);
        candidates.truncate(count);
    }
}

fn mass(candidates: &[(u32, f32)]) -> f64 {
    candidates.iter().map(|(_, weight)| f64::from(*weight)).sum()
}

/// The least likely of the fewest candidates that together weigh more than `wanted`. Halving finds it without a sort.
fn last_needed(mut candidates: &mut [(u32, f32)], mut wanted: f64) -> Option<(u32, f32)> {
    while candidates.len() > 1 {
        candidates.select_nth_unstable_by(candidates.len() / 2, likelier_first);
        let (likelier, rest) = candidates.split_at_mut(candidates.len() / 2);
        let weight = mass(likelier);
        (candidates, wanted) = if weight > wanted { (likelier, wanted) } else { (rest, wanted - weight) };
    }
    candidates.first().copied()
}

/// `weights` are probabilities scaled so that the largest is 1.
fn draw(weights: &[f32], total: f32, spec: &SampleSpec<'_>) -> Option<u32> {
    // Tokens below this floor together weigh less than what top-p cuts.
    let only_top_p = spec.top_k == 0 && spec.min_p == 0.0;
    let floor = if only_top_p { ((1.0 - spec.top_p) * total / weights.len() as f32).min(1.0) } else { spec.min_p };
    let floor = floor.max(f32::MIN_POSITIVE);
    let mut candidates: Vec<(u32, f32)> = (0..).zip(weights.iter().copied()).filter(|(_, w)| *w >= floor).collect();
    if spec.top_k > 0 || spec.top_p < 1.0 {
        let mut kept = candidates.clone();
        keep_likeliest(&mut kept, if spec.top_k > 0 { spec.top_k } else { usize::MAX });
        let whole = if only_top_p { total.into() } else { mass(&kept) };
        let last =
            last_needed(&mut kept, if spec.top_p < 1.0 { f64::from(spec.top_p) * whole } else { f64::INFINITY })?;
        candidates.retain(|candidate| likelier_first(candidate, &last).is_le());
    }
    let (target, mut sum) = (spec.draw * mass(&candidates), 0.0);
    let reached = candidates.iter().find(|(_, weight)| {
        sum += f64::from(*weight);
        sum > target
    });
    Some(reached.or(candidates.last())?.0)
}

fn logprobs(kernels: Kernels, mut logits: Vec<f32>, token: u32, count: usize) -> Logprobs {
    let mut top: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
    keep_likeliest(&mut top, count);
    top.sort_unstable_by(likelier_first);
    let (chosen, best) = (logits[token as usize], kernels.max(&logits));
    let log_total = kernels.exponentiate(&mut logits, best, 1.0).ln();
    let normalise = |logit: f32| logit - best - log_total;
    Logprobs { chosen: normalise(chosen), top: top.iter().map(|(token, logit)| (*token, normalise(*logit))).collect() }
}
