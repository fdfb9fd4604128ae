//! Attention for a set that multiplies pairs. Values and their weights are BF16. That is too coarse for scores, whose errors are
//! exponentiated, so those come from [integers](super::keys).
//!
//! A weight has as many exponents as F32, so it need not be measured from the largest score. It is measured from that of the
//! token's own key, which is known at the start, and the blocks are gone through once. Only a query whose weights then leave the
//! range has its largest score sought.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::fetch::{STRETCH, halves};
use super::keys::fix_key;
pub use super::queries::QUERIES;
use super::queries::Queries;
use super::values::Values;
use super::weights::{Keys, Weights};
use super::{AttentionTask, BLOCKS_AHEAD, aligned, saturate};
use crate::kernels::bf16::round_all;
use crate::kernels::simd::{Integers, LANES};

/// Totals with which no output overflows, and no weight of any account vanishes.
const SAFE: Range<f32> = 1e-18..1e30;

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

/// Fills the totals, and `out` with sums that are yet to be divided by them.
#[inline(always)]
unsafe fn go_through<S: Integers, const TRIOS: bool>(
    (halves, length): (&[*const u32], usize),
    queries: &Queries,
    weights: &mut Weights,
    out: &mut [f32],
) {
    weights.totals[..queries.count].fill([0.0; LANES]);
    out.fill(0.0);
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
        Values { blocks: own, upcoming, pairs: positions.div_ceil(2), head_dim: 2 * queries.pairs.len() }
            .add_to::<S>(weights, out);
    }
}

#[inline(always)]
unsafe fn largest_score<S: Integers>(tiles: &[&[u16]], queries: &Queries, row: usize) -> f32 {
    let mut largest = f32::NEG_INFINITY;
    for (index, tiles) in tiles.chunks(2).enumerate() {
        let lines = [tiles[0], tiles[tiles.len() - 1]].map(|tile| tile.as_ptr().cast());
        largest = largest.max(Keys::<S>::new(lines, 2 * index * LANES).largest_score(queries, row));
    }
    largest
}

/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn attend<S: Integers>(task: AttentionTask) {
    attend_with::<S, false>(task);
}

/// The same, with the same scores from Winograd's product.
///
/// # Safety
/// As for [`attend`].
#[inline(always)]
pub unsafe fn attend_in_trios<S: Integers>(task: AttentionTask) {
    attend_with::<S, true>(task);
}

#[inline(always)]
unsafe fn attend_with<S: Integers, const TRIOS: bool>(mut task: AttentionTask) {
    let (length, halves, mut scratch) = (task.checked_length(), halves(&task), std::mem::take(task.scratch));
    let (head_dim, group, rows) = (task.head_dim, task.group, task.tokens.len() * task.group);
    let room = aligned(&mut scratch, size_of::<Weights>() / 4 + QUERIES * (head_dim / 2 + head_dim));
    let (weights, room) = room.split_at_mut(size_of::<Weights>() / 4);
    let (weights, (pairs, out)) =
        (&mut bytemuck::cast_slice_mut::<_, Weights>(weights)[0], room.split_at_mut(QUERIES * head_dim / 2));
    let mut places = std::mem::take(&mut task.out).iter_mut().flat_map(|out| out.chunks_exact_mut(head_dim));
    for first in (0..rows).step_by(QUERIES) {
        let own = first..rows.min(first + QUERIES);
        let mut queries = Queries::new::<S>(&task, own.clone(), bytemuck::cast_slice_mut(pairs));
        let (out, mut totals) = (&mut out[..own.len() * head_dim], [0.0; QUERIES]);
        let sink = |index: usize| task.sinks.map(|sinks| sinks[(first + index) % group] * LOG2_E);
        for is_first_try in [true, false] {
            go_through::<S, TRIOS>((&halves, length), &queries, weights, out);
            for index in 0..own.len() {
                let of_sink =
                    sink(index).map_or(0.0, |it| (it + queries.offsets[index] * queries.factors[index]).exp2());
                totals[index] = weights.total(index) + of_sink;
            }
            if !is_first_try || totals[..own.len()].iter().all(|total| SAFE.contains(total)) {
                break;
            }
            for index in (0..own.len()).filter(|index| !SAFE.contains(&totals[*index])) {
                queries.offsets[index] = -largest_score::<S>(task.tiles, &queries, index);
            }
        }
        for ((sums, total), out) in out.chunks_exact(head_dim).zip(totals).zip(&mut places) {
            let scale = S::splat(total.recip());
            for (out, sums) in out.chunks_exact_mut(LANES).zip(sums.chunks_exact(LANES)) {
                S::store(out.as_mut_ptr(), S::multiply(S::load(sums.as_ptr()), scale));
            }
        }
    }
    *task.scratch = scratch;
}
