//! Attention for a set that multiplies pairs only of integers, which values and their weights then are too.
//!
//! A value's scale goes into its weight. A query's weights in each stretch of blocks are then scaled by their sum, so that their
//! products add up exactly in 32 bits.

use std::array::from_fn;

use super::fetch::Share;
use super::keys::{fix_key_and_value, key_scales, value_scales};
use super::once::{self, Pass};
use super::queries::{QUERIES, Queries};
use super::{AttentionTask, BLOCKS_AHEAD, KvFormat, Layout, saturate};
use crate::kernels::int8::ROUNDING;
use crate::kernels::simd::{Integers, LANES, tile_width, unrolled, with_constant};
use crate::kernels::winograd::add_pair;

const BLOCKS: usize = BLOCKS_AHEAD;
const TILE_ROWS: usize = 6;
/// In a block of positions, and in a vector of dimensions.
const PAIRS: usize = LANES / 2;
const WEIGHTS_SUM: f32 = i16::MAX as f32;
/// Large enough to divide by, and of no account beside a safe total.
const LEAST_SUM: f32 = 1e-33;

const _: () = assert!((WEIGHTS_SUM + (BLOCKS * LANES) as f32) * 32_768.0 < i32::MAX as f32, "a sum fits its lane");

pub const LAYOUT: Layout = Layout { format: KvFormat::IntegerPairs, queries: QUERIES, aligned_blocks: BLOCKS };

/// Rounds a token's keys and then values as [`attend`] reads them.
///
/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn narrow_kv<S: Integers>(both: &mut [f32], head_dim: usize, out: &mut [u16]) {
    saturate(both);
    let (half, out) = (both.len() / 2, bytemuck::cast_slice_mut(out));
    let (keys, values) = out.split_at_mut(half);
    for head in (0..half).step_by(head_dim).map(|first| first..first + head_dim) {
        let given = [&both[head.clone()], &both[half..][head.clone()]];
        fix_key_and_value::<S>(given, [&mut keys[head.clone()], &mut values[head]]);
    }
}

/// Whether a tile's registers hold all blocks of a stretch. If not, it takes one vector at a time.
const fn is_wide<S: Integers>() -> bool {
    tile_width::<S>(TILE_ROWS) >= BLOCKS
}

/// Some queries' weights in a stretch, as pairs, and what each query's count.
struct Weights<const ROWS: usize> {
    pairs: [[u32; BLOCKS * PAIRS]; ROWS],
    units: [f32; ROWS],
}

struct Stretch {
    /// The last block stands in for any after it, which nobody sees.
    tiles: [*const u32; BLOCKS],
    upcoming: [*const u32; BLOCKS],
    blocks: usize,
    first: usize,
    head_dim: usize,
    /// Whether some query misses some position.
    is_edge: bool,
    key_scales: [[f32; LANES]; BLOCKS],
    /// The logarithms and the inverses of the values' scales.
    value_scales: [[[f32; LANES]; 2]; BLOCKS],
}

impl Stretch {
    #[inline(always)]
    unsafe fn new(task: &AttentionTask, queries: &Queries, block: usize) -> Self {
        let (own, later) = task.tiles[block..].split_at(BLOCKS.min(task.tiles.len() - block));
        let later = if later.is_empty() { task.next_tiles } else { later };
        let tiles: [*const u32; BLOCKS] = from_fn(|index| own[index.min(own.len() - 1)].as_ptr().cast());
        let (first, line) = (block * LANES, |tile: *const u32, line| tile.cast::<[u32; LANES]>().add(line).read());
        let mut stretch = Self {
            tiles,
            upcoming: from_fn(|index| later.get(index).unwrap_or(&own[0]).as_ptr().cast()),
            blocks: own.len(),
            first,
            head_dim: task.head_dim,
            is_edge: queries.seen[queries.count - 1].start > first || queries.seen[0].end < first + BLOCKS * LANES,
            key_scales: [[0.0; LANES]; BLOCKS],
            value_scales: [[[0.0; LANES]; 2]; BLOCKS],
        };
        for index in 0..BLOCKS {
            stretch.key_scales[index] = key_scales(line(tiles[index], 0));
            stretch.value_scales[index] = value_scales(line(tiles[index], 1));
        }
        stretch
    }

    #[inline(always)]
    fn fetch(&self, share: &mut Share) {
        share.fetch::<false, _>(self.upcoming);
        share.advance();
    }

    /// Of the queries from `first` on and the blocks from `start` on, as integers.
    #[inline(always)]
    unsafe fn scores<S: Integers, const ROWS: usize, const WIDTH: usize>(
        &self,
        queries: &Queries,
        [first, start]: [usize; 2],
        share: &mut Share,
    ) -> [[S::Vector; WIDTH]; ROWS] {
        let (mut sums, mut keys) = ([[S::splat(0.0); WIDTH]; ROWS], [S::splat(0.0); WIDTH]);
        for run in 0..self.head_dim / LANES {
            self.fetch(share);
            for pair in run * PAIRS..(run + 1) * PAIRS {
                for block in 0..WIDTH {
                    keys[block] = S::load(self.tiles[start + block].add(pair * LANES).cast());
                }
                add_pair::<S, ROWS, WIDTH>(
                    &mut sums,
                    &keys,
                    queries.pairs.as_ptr().add(pair).cast::<u32>().add(first),
                    1,
                );
            }
        }
        sums
    }

    /// Also adds them to their queries' totals.
    #[inline(always)]
    unsafe fn weigh<S: Integers, const ROWS: usize>(
        &self,
        queries: &Queries,
        first: usize,
        totals: &mut [[f32; LANES]; QUERIES],
        share: &mut Share,
    ) -> Weights<ROWS> {
        let mut all = [[S::splat(0.0); BLOCKS]; ROWS];
        if const { is_wide::<S>() } {
            all = self.scores::<S, ROWS, BLOCKS>(queries, [first, 0], share);
        } else {
            for block in 0..self.blocks {
                let own = self.scores::<S, ROWS, 1>(queries, [first, block], share);
                (0..ROWS).for_each(|row| all[row][block] = own[row][0]);
            }
        }
        let mut weights = Weights { pairs: [[0; _]; ROWS], units: [0.0; ROWS] };
        assert!(first + ROWS <= QUERIES);
        unrolled!(row < ROWS, in [0 1 2 3 4 5], {
            let (offset, factor) = (S::splat(queries.offsets[first + row]), S::splat(queries.factors[first + row]));
            for block in 0..BLOCKS {
                let score = S::multiply_add(S::from_integers(all[row][block]), S::load(self.key_scales[block].as_ptr()), offset);
                all[row][block] = S::rough_exp2(S::multiply_add(score, factor, S::load(self.value_scales[block][0].as_ptr())));
            }
        });
        if self.is_edge {
            unrolled!(row < ROWS, in [0 1 2 3 4 5], {
                for block in 0..BLOCKS {
                    all[row][block] = S::keep(all[row][block], queries.sees(first + row, self.first + block * LANES) as u16);
                }
            });
        }
        unrolled!(row < ROWS, in [0 1 2 3 4 5], {
            let mut total = S::load(totals[first + row].as_ptr());
            for block in 0..BLOCKS {
                total = S::multiply_add(all[row][block], S::load(self.value_scales[block][1].as_ptr()), total);
            }
            S::store(totals[first + row].as_mut_ptr(), total);
            let [a, b, c, d] = all[row];
            let sum = S::sum_lanes(S::add(S::add(a, b), S::add(c, d))) + LEAST_SUM;
            weights.units[row] = sum * WEIGHTS_SUM.recip();
            let (factor, rounding) = (S::splat(WEIGHTS_SUM / sum), S::splat(ROUNDING));
            for (out, [low, high]) in weights.pairs[row].chunks_exact_mut(LANES).zip([[a, b], [c, d]]) {
                let whole = S::low_halves(S::multiply_add(low, factor, rounding), S::multiply_add(high, factor, rounding));
                S::store(out.as_mut_ptr().cast(), whole);
            }
        });
        weights
    }

    /// Adds the values, times the weights, to the vectors of each row of `out` from `first` on. Returns `WIDTH`.
    #[inline(always)]
    unsafe fn add_values<S: Integers, const ROWS: usize, const WIDTH: usize>(
        &self,
        weights: &Weights<ROWS>,
        first: usize,
        out: *mut f32,
        share: &mut Share,
    ) -> usize {
        let (mut sums, mut values) = ([[S::splat(0.0); WIDTH]; ROWS], [S::splat(0.0); WIDTH]);
        for (block, tile) in self.tiles.iter().take(self.blocks).enumerate() {
            self.fetch(share);
            for pair in 0..PAIRS {
                for column in 0..WIDTH {
                    values[column] =
                        S::load(tile.add((PAIRS + pair) * self.head_dim + (first + column) * LANES).cast());
                }
                let inputs = weights.pairs.as_ptr().cast::<u32>().add(block * PAIRS + pair);
                add_pair::<S, ROWS, WIDTH>(&mut sums, &values, inputs, BLOCKS * PAIRS);
            }
        }
        for row in 0..ROWS {
            let unit = S::splat(weights.units[row]);
            for column in 0..WIDTH {
                let place = out.add(row * self.head_dim + (first + column) * LANES);
                S::store(place, S::multiply_add(S::from_integers(sums[row][column]), unit, S::load(place)));
            }
        }
        WIDTH
    }
}

struct InIntegers;

impl Pass for InIntegers {
    /// The totals, of each query and place in a block.
    type Room = [[f32; LANES]; QUERIES];

    #[inline(always)]
    unsafe fn run<S: Integers>(
        task: &AttentionTask,
        queries: &Queries,
        lanes: &mut Self::Room,
        out: &mut [f32],
    ) -> [f32; QUERIES] {
        let (rows, width, mut totals) = (queries.count, task.head_dim / LANES, [0.0; QUERIES]);
        let tiles = rows.div_ceil(TILE_ROWS);
        let fetches = tiles * if is_wide::<S>() { width + BLOCKS } else { 2 * width * BLOCKS };
        let (height, first_share) = (rows.div_ceil(tiles), Share::first_of(fetches, task.head_dim));
        lanes[..rows].fill([0.0; LANES]);
        for block in (0..task.tiles.len()).step_by(BLOCKS) {
            let (stretch, share) = (Stretch::new(task, queries, block), &mut { first_share });
            for first in (0..rows).step_by(height) {
                with_constant!(ROWS = height.min(rows - first), up to TILE_ROWS, in [1 2 3 4 5 6], {
                    let (weights, mut column) = (stretch.weigh::<S, ROWS>(queries, first, lanes, share), 0);
                    let out = out[first * task.head_dim..].as_mut_ptr();
                    while column < width {
                        column += match width - column {
                            4.. if const { is_wide::<S>() } => stretch.add_values::<S, ROWS, 4>(&weights, column, out, share),
                            2.. if const { is_wide::<S>() } => stretch.add_values::<S, ROWS, 2>(&weights, column, out, share),
                            _ => stretch.add_values::<S, ROWS, 1>(&weights, column, out, share),
                        };
                    }
                });
            }
        }
        for row in 0..rows {
            totals[row] = S::sum_lanes(S::load(lanes[row].as_ptr()));
        }
        totals
    }
}

/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn attend<S: Integers>(task: AttentionTask) {
    once::attend::<S, InIntegers>(task);
}
