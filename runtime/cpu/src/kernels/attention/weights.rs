//! From queries and keys to weights in BF16. The scores between them stay in registers.

use super::fetch::{STRETCH, Share};
use super::keys::key_scales;
use super::queries::{QUERIES, Queries};
use crate::kernels::rows::reduce;
use crate::kernels::simd::{Integers, LANES, unrolled, with_constant};
use crate::kernels::winograd::{add_pair, add_trio};

/// In BF16.
const ONES: u32 = 0x3f80_3f80;
const TILE_ROWS: usize = 10;
/// A lower tile would not gain what the sums of `ab` cost.
const LEAST_TRIO_ROWS: usize = 5;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Weights {
    /// Of each query and two blocks of a stretch.
    pub pairs: [[[u32; LANES]; STRETCH / 2]; QUERIES],
    /// Of each query and pair of places in two blocks. They add the weights as rounded, so one that outweighs the rest counts
    /// exactly as 1.
    pub totals: [[f32; LANES]; QUERIES],
}

impl Weights {
    pub const ROW_PAIRS: usize = STRETCH / 2 * LANES;

    /// The halves are added first, since a window decides which of them a block is in.
    #[inline(always)]
    pub fn total(&self, row: usize) -> f32 {
        reduce(self.totals[row], |sum, other| sum + other)
    }
}

/// The keys of two blocks, from the position `first` on.
pub struct Keys<S: Integers> {
    lines: [*const u32; 2],
    first: usize,
    scales: [S::Vector; 2],
    /// For Winograd's product, the sums of `ab`.
    surplus: [S::Vector; 2],
}

impl<S: Integers> Keys<S> {
    #[inline(always)]
    pub unsafe fn new(lines: [*const u32; 2], first: usize) -> Self {
        let mut own = Self { lines, first, scales: [S::splat(0.0); 2], surplus: [S::splat(0.0); 2] };
        for block in 0..2 {
            own.scales[block] = S::load(key_scales(lines[block].cast::<[u32; LANES]>().read()).as_ptr());
        }
        own
    }

    #[inline(always)]
    unsafe fn pair(&self, pair: usize) -> [S::Vector; 2] {
        [S::load(self.lines[0].add(pair * LANES).cast()), S::load(self.lines[1].add(pair * LANES).cast())]
    }

    /// Of the queries from `first` on, as integers.
    #[inline(always)]
    unsafe fn scores<const ROWS: usize, const TRIOS: bool>(
        &self,
        queries: &Queries,
        first: usize,
    ) -> [[S::Vector; 2]; ROWS] {
        let (mut sums, mut pair) = ([[S::splat(0.0); 2]; ROWS], 0);
        let inputs = |pair: usize| queries.pairs.as_ptr().add(pair).cast::<u32>().add(first);
        if TRIOS && ROWS >= LEAST_TRIO_ROWS {
            for row in 0..ROWS {
                let start = S::splat_word(queries.starts.as_ptr().add(first + row).read());
                sums[row] = [S::subtract_words(start, self.surplus[0]), S::subtract_words(start, self.surplus[1])];
            }
            while pair + 3 <= queries.pairs.len() {
                let trio = [self.pair(pair), self.pair(pair + 1), self.pair(pair + 2)];
                add_trio::<S, ROWS, 2>(&mut sums, &trio, inputs(pair), [1, QUERIES]);
                pair += 3;
            }
        }
        for pair in pair..queries.pairs.len() {
            add_pair::<S, ROWS, 2>(&mut sums, &self.pair(pair), inputs(pair), 1);
        }
        sums
    }

    /// Of the scores that a query sees, if any is a number.
    #[inline(always)]
    pub unsafe fn largest_score(&self, queries: &Queries, row: usize) -> f32 {
        let ([sums], mut scores) = (self.scores::<1, false>(queries, row), [0.0; 2 * LANES]);
        for block in 0..2 {
            S::store(
                scores[block * LANES..].as_mut_ptr(),
                S::multiply(S::from_integers(sums[block]), self.scales[block]),
            );
        }
        let seen = (0..2 * LANES).filter(|place| queries.sees(row, self.first) >> place & 1 == 1);
        seen.fold(f32::NEG_INFINITY, |best, place| best.max(scores[place]))
    }

    /// Writes every query's weights at `place`, and adds them to its total.
    #[inline(always)]
    pub unsafe fn weigh<const TRIOS: bool>(
        mut self,
        queries: &Queries,
        weights: &mut Weights,
        place: usize,
        upcoming: [*const u32; 2],
    ) {
        let (rows, pairs) = (queries.count, queries.pairs.len());
        let (tiles, is_edge) =
            (rows.div_ceil(TILE_ROWS), queries.sees(0, self.first) & queries.sees(rows - 1, self.first) != u32::MAX);
        for trio in (0..pairs / 3).filter(|_| TRIOS && rows >= LEAST_TRIO_ROWS) {
            let (a, b) = (self.pair(3 * trio), self.pair(3 * trio + 1));
            self.surplus = [S::dot(a[0], b[0], self.surplus[0]), S::dot(a[1], b[1], self.surplus[1])];
        }
        let (height, mut share) = (rows.div_ceil(tiles), Share::first_of(tiles, pairs));
        for first in (0..rows).step_by(height) {
            with_constant!(ROWS = height.min(rows - first), up to TILE_ROWS, in [1 2 3 4 5 6 7 8 9 10], {
                let mut sums = self.scores::<ROWS, TRIOS>(queries, first);
                share.fetch::<true, _>(upcoming);
                share.advance();
                assert!(first + ROWS <= QUERIES);
                // Stage by stage, since a row's steps wait for each other.
                unrolled!(row < ROWS, in [0 1 2 3 4 5 6 7 8 9], {
                    let (offset, factor) = (S::splat(queries.offsets[first + row]), S::splat(queries.factors[first + row]));
                    for block in 0..2 {
                        let score = S::multiply_add(S::from_integers(sums[row][block]), self.scales[block], offset);
                        sums[row][block] = S::multiply(score, factor);
                    }
                });
                unrolled!(row < ROWS, in [0 1 2 3 4 5 6 7 8 9], {
                    sums[row] = [S::rough_exp2(sums[row][0]), S::rough_exp2(sums[row][1])];
                });
                if is_edge {
                    unrolled!(row < ROWS, in [0 1 2 3 4 5 6 7 8 9], {
                        let seen = queries.sees(first + row, self.first);
                        sums[row] = [S::keep(sums[row][0], seen as u16), S::keep(sums[row][1], (seen >> LANES) as u16)];
                    });
                }
                unrolled!(row < ROWS, in [0 1 2 3 4 5 6 7 8 9], {
                    let rounded = S::round_both(sums[row][0], sums[row][1]);
                    let total = weights.totals[first + row].as_mut_ptr();
                    S::store(total, S::dot_pairs(rounded, ONES, S::load(total)));
                    S::store(weights.pairs[first + row][place].as_mut_ptr().cast(), rounded);
                });
            });
        }
    }
}
