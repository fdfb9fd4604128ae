//! Attention for a set that multiplies pairs of BF16, which values and their weights are. That is too coarse for scores, whose
//! errors are exponentiated, so those come from [integers](super::keys).

use super::fetch::{STRETCH, halves};
use super::keys::fix_key;
use super::once::{self, Pass};
use super::queries::{QUERIES, Queries};
use super::values::Values;
use super::weights::{Keys, Weights};
use super::{AttentionTask, BLOCKS_AHEAD, KvFormat, Layout, saturate};
use crate::kernels::bf16::round_all;
use crate::kernels::simd::{Integers, LANES};

pub const LAYOUT: Layout = Layout { format: KvFormat::Bf16Pairs, queries: QUERIES, aligned_blocks: 1 };

/// Rounds a token's keys and then values as [`attend`] reads them.
///
/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn narrow_kv<S: Integers>(both: &mut [f32], head_dim: usize, out: &mut [u16]) {
    saturate(both);
    let (keys, values) = both.split_at(both.len() / 2);
    for (key, out) in keys.chunks_exact(head_dim).zip(out.chunks_exact_mut(head_dim)) {
        fix_key::<S>(key, bytemuck::cast_slice_mut(out));
    }
    round_all::<S>(values, &mut out[keys.len()..]);
}

struct InPairs<const TRIOS: bool>;

impl<const TRIOS: bool> Pass for InPairs<TRIOS> {
    type Room = Weights;

    #[inline(always)]
    unsafe fn run<S: Integers>(
        task: &AttentionTask,
        queries: &Queries,
        weights: &mut Weights,
        out: &mut [f32],
    ) -> [f32; QUERIES] {
        let (halves, length, mut totals) = (halves(task), task.length(), [0.0; QUERIES]);
        weights.totals[..queries.count].fill([0.0; LANES]);
        for first in (0..length).step_by(STRETCH * LANES) {
            let (halves, positions) = (&halves[2 * first / LANES..], (length - first).min(STRETCH * LANES));
            let blocks = positions.div_ceil(LANES);
            for block in (0..blocks).step_by(2) {
                // An odd last block stands in for the one after it, which nobody sees.
                let both = [block, (block + 1).min(blocks - 1)];
                let keys = Keys::<S>::new(both.map(|block| halves[block]), first + block * LANES);
                keys.weigh::<TRIOS>(queries, weights, block / 2, both.map(|block| halves[block + BLOCKS_AHEAD]));
            }
            let (own, upcoming) = (&halves[blocks..][..blocks], &halves[blocks + BLOCKS_AHEAD..][..blocks]);
            Values { blocks: own, upcoming, pairs: positions.div_ceil(2), head_dim: task.head_dim }
                .add_to::<S>(weights, out);
        }
        for row in 0..queries.count {
            totals[row] = weights.total(row);
        }
        totals
    }
}

/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn attend<S: Integers>(task: AttentionTask) {
    once::attend::<S, InPairs<false>>(task);
}

/// The same, with the same scores from Winograd's product.
///
/// # Safety
/// As for [`attend`].
#[inline(always)]
pub unsafe fn attend_in_trios<S: Integers>(task: AttentionTask) {
    once::attend::<S, InPairs<true>>(task);
}
