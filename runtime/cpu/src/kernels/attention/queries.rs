//! Queries as [the kernels with integers](super::once) hold them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::keys::{Extent, fix_query, query_unit};
use super::{Asker, AttentionTask};
use crate::kernels::simd::{Integers, LANES};

/// Queries that meet a block while it is in the first cache.
pub const QUERIES: usize = 48;
/// A token's own key weighs 2 to the minus this, since others are more often far above it than of any account far below.
const HEADROOM: f32 = 32.0;

pub struct Queries<'a> {
    pub count: usize,
    /// For each pair of dimensions, that of every query.
    pub pairs: &'a mut [[u32; QUERIES]],
    /// For Winograd's product, the sums of `xy` negated.
    pub starts: [u32; QUERIES],
    /// A weight is `2^((score + offset) * factor)`.
    pub offsets: [f32; QUERIES],
    pub factors: [f32; QUERIES],
    pub seen: [Range<usize>; QUERIES],
}

impl<'a> Queries<'a> {
    /// Some of the task's, where each token has a row for each of the group's heads.
    #[inline(always)]
    pub unsafe fn new<S: Integers>(task: &AttentionTask, rows: Range<usize>, pairs: &'a mut [[u32; QUERIES]]) -> Self {
        let (count, zeros, seen) = (rows.len(), [0.0; QUERIES], [const { 0..0 }; QUERIES]);
        let mut own = Self { count, pairs, starts: [0; QUERIES], offsets: zeros, factors: zeros, seen };
        let (mut given, mut extents, mut inverses) = ([&[][..]; QUERIES], [Extent::default(); QUERIES], zeros);
        let (mut token, mut head) = (rows.start / task.group, rows.start % task.group);
        // In stages, since one query's steps wait for each other.
        for index in 0..count {
            let Asker { queries, key } = task.tokens[token];
            (given[index], own.seen[index]) = (&queries[head * key.len()..][..key.len()], task.seen(token));
            (extents[index], own.offsets[index]) = Extent::of::<S>(given[index], key);
            (token, head) = if head + 1 < task.group { (token, head + 1) } else { (token + 1, 0) };
        }
        for index in 0..count.next_multiple_of(LANES) {
            let unit = query_unit(extents[index]);
            (inverses[index], own.factors[index]) = (unit.recip(), unit * task.scale * LOG2_E);
            own.offsets[index] = -(own.offsets[index] * inverses[index] + HEADROOM / own.factors[index]);
        }
        for index in 0..count {
            fix_query::<S, _>(given[index], inverses[index], own.pairs, index);
        }
        for first in (0..count).step_by(LANES) {
            let mut sums = S::splat(0.0);
            for [x, y, _] in own.pairs.as_chunks().0 {
                sums = S::dot(S::load(x[first..].as_ptr().cast()), S::load(y[first..].as_ptr().cast()), sums);
            }
            S::store(own.starts[first..][..LANES].as_mut_ptr().cast(), S::subtract_words(S::splat(0.0), sums));
        }
        own
    }

    /// A bit for each of 32 positions from `first` on, which is set if the query sees it.
    #[inline(always)]
    pub fn sees(&self, row: usize, first: usize) -> u32 {
        let below = |position: usize| ((1u64 << position.saturating_sub(first).min(2 * LANES)) - 1) as u32;
        below(self.seen[row].end) & !below(self.seen[row].start)
    }
}
