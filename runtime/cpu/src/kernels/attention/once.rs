//! What the kernels share that take their scores from [integers](super::keys), and go through the blocks once.
//!
//! A weight has as many exponents as F32, so it need not be measured from the largest score. It is measured from that of the
//! token's own key, which is known at the start. Only a query whose weights then leave the range has its largest score sought.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::queries::{QUERIES, Queries};
use super::weights::Keys;
use super::{AttentionTask, aligned};
use crate::kernels::simd::{Integers, LANES};

/// Totals with which no output overflows, and no weight of any account vanishes.
const SAFE: Range<f32> = 1e-18..1e30;

/// One way through the blocks.
pub trait Pass {
    /// Its scratch space, in whole vectors.
    type Room: bytemuck::Pod;

    /// Adds the values, times their weights, to each query's row of `out`, and returns the totals of the weights.
    unsafe fn run<S: Integers>(
        task: &AttentionTask,
        queries: &Queries,
        room: &mut Self::Room,
        out: &mut [f32],
    ) -> [f32; QUERIES];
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

#[inline(always)]
pub unsafe fn attend<S: Integers, P: Pass>(mut task: AttentionTask) {
    task.check();
    let mut scratch = std::mem::take(task.scratch);
    let (head_dim, group, rows) = (task.head_dim, task.group, task.tokens.len() * task.group);
    let all = aligned(&mut scratch, size_of::<P::Room>() / 4 + QUERIES * (head_dim / 2 + head_dim));
    let (room, rest) = all.split_at_mut(size_of::<P::Room>() / 4);
    let (room, (pairs, out)) = (&mut bytemuck::cast_slice_mut(room)[0], rest.split_at_mut(QUERIES * head_dim / 2));
    let mut places = std::mem::take(&mut task.out).iter_mut().flat_map(|out| out.chunks_exact_mut(head_dim));
    for first in (0..rows).step_by(QUERIES) {
        let own = first..rows.min(first + QUERIES);
        let mut queries = Queries::new::<S>(&task, own.clone(), bytemuck::cast_slice_mut(pairs));
        let (out, mut totals) = (&mut out[..own.len() * head_dim], [0.0; QUERIES]);
        let sink = |index: usize| task.sinks.map(|sinks| sinks[(first + index) % group] * LOG2_E);
        for is_first_try in [true, false] {
            out.fill(0.0);
            totals = P::run::<S>(&task, &queries, room, out);
            for index in 0..own.len() {
                totals[index] +=
                    sink(index).map_or(0.0, |it| (it + queries.offsets[index] * queries.factors[index]).exp2());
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
