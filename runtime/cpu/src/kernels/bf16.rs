//! The arithmetic of BF16 weights: one chain of multiply-adds along a row.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::gemm::{Arithmetic, Tile};
use super::simd::{LANES, Simd, prefetch};

/// The cache lines that are asked for ahead of their use, in all of a tile's panels together.
const PREFETCH_LINES: usize = 64;
/// Packed input has this many pairs of one row side by side, so that it is written a vector at a time.
const RUN_PAIRS: usize = 16;

/// Whole vectors.
#[inline(always)]
pub unsafe fn round_all<S: Simd>(values: &[f32], out: &mut [u16]) {
    for (out, values) in out.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
        *out = S::round(*values);
    }
}

pub struct Bf16<S>(std::marker::PhantomData<S>);

impl<S: Simd> Arithmetic for Bf16<S> {
    type Simd = S;

    const STREAMS_LONE_ROW: bool = true;

    /// A pair is two F32 values, or one word of two BF16 values.
    #[inline(always)]
    fn input_words(pairs: usize) -> usize {
        if S::BF16_INPUT { pairs.next_multiple_of(RUN_PAIRS) } else { 2 * pairs }
    }

    #[inline(always)]
    fn panel_words(pairs: usize) -> usize {
        pairs * LANES
    }

    /// For each pair of columns, or in BF16 each run of them, that of every row.
    #[inline(always)]
    unsafe fn pack_row(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
        if S::BF16_INPUT {
            let (runs, rest) = values.as_chunks::<{ 2 * RUN_PAIRS }>();
            let out = out.as_chunks_mut::<RUN_PAIRS>().0;
            for (index, run) in runs.iter().enumerate() {
                round_all::<S>(run, bytemuck::cast_slice_mut(&mut out[index * rows + row]));
            }
            if !rest.is_empty() {
                let run: [f32; 2 * RUN_PAIRS] = std::array::from_fn(|at| rest.get(at).copied().unwrap_or_default());
                round_all::<S>(&run, bytemuck::cast_slice_mut(&mut out[runs.len() * rows + row]));
            }
        } else {
            for (line, [even, odd]) in out.as_chunks_mut::<2>().0.chunks_exact_mut(rows).zip(values.as_chunks().0) {
                line[row] = [even.to_bits(), odd.to_bits()];
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_tile<const ROWS: usize, const PANELS: usize>(tile: Tile) {
        let mut sums = [[S::splat(0.0); PANELS]; ROWS];
        if tile.resumes {
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    sums[row][panel] = S::load(tile.out.add(row * tile.out_stride + panel * LANES));
                }
            }
        }
        let mut weights = [S::splat(0.0); PANELS];
        // Short panels, such as an adapter's, lie so close that they are one stream.
        let ahead = if tile.pairs < PREFETCH_LINES {
            PREFETCH_LINES
        } else if ROWS == 1 {
            S::STREAMED_LINES / PANELS
        } else {
            PREFETCH_LINES / 4
        };
        // Where many tiles share the weights, arithmetic is the bound, and instructions are best not spent on much else.
        let is_one_of_many = S::BF16_INPUT && ROWS == Self::TILE_ROWS && tile.upcoming_step <= 8;
        let runs = if is_one_of_many { tile.pairs / RUN_PAIRS } else { 0 };
        for first in (0..runs).map(|run| run * RUN_PAIRS) {
            for panel in 0..PANELS {
                let upcoming = tile.upcoming.wrapping_add(4 * panel * tile.panel_stride + first * tile.upcoming_step);
                prefetch::<false, _>(upcoming);
                prefetch::<false, _>(upcoming.wrapping_add(RUN_PAIRS / 2 * tile.upcoming_step));
            }
            for pair in 0..RUN_PAIRS {
                for panel in 0..PANELS {
                    weights[panel] =
                        S::load(tile.weights.add(panel * tile.panel_stride + (first + pair) * LANES).cast());
                }
                accumulate_pairs::<S, ROWS, PANELS>(
                    &mut sums,
                    &weights,
                    tile.input.add(first * ROWS + pair),
                    RUN_PAIRS,
                );
            }
        }
        for pair in runs * RUN_PAIRS..tile.pairs {
            let line = tile.weights.add(pair * LANES);
            for panel in 0..PANELS {
                prefetch::<true, _>(line.wrapping_add(panel * tile.panel_stride + ahead * LANES));
                if ROWS == Self::TILE_ROWS {
                    prefetch::<false, _>(
                        tile.upcoming.wrapping_add(4 * panel * tile.panel_stride + pair * tile.upcoming_step),
                    );
                }
            }
            if S::BF16_INPUT {
                for panel in 0..PANELS {
                    weights[panel] = S::load(line.add(panel * tile.panel_stride).cast());
                }
                let inputs = tile.input.add(pair / RUN_PAIRS * ROWS * RUN_PAIRS + pair % RUN_PAIRS);
                accumulate_pairs::<S, ROWS, PANELS>(&mut sums, &weights, inputs, RUN_PAIRS);
            } else if ROWS == 1 {
                let [even, odd] = tile.input.add(2 * pair).cast::<[f32; 2]>().read();
                for panel in 0..PANELS {
                    let line = line.add(panel * tile.panel_stride);
                    let sum = S::multiply_add(S::load_even(line), S::splat(even), sums[0][panel]);
                    sums[0][panel] = S::multiply_add(S::load_odd(line), S::splat(odd), sum);
                }
            } else {
                let input = tile.input.add(2 * pair * ROWS).cast::<f32>();
                for panel in 0..PANELS {
                    weights[panel] = S::load_even(line.add(panel * tile.panel_stride));
                }
                accumulate::<S, ROWS, PANELS>(&mut sums, &weights, input, 2);
                for panel in 0..PANELS {
                    weights[panel] = S::load_odd(line.add(panel * tile.panel_stride));
                }
                accumulate::<S, ROWS, PANELS>(&mut sums, &weights, input.add(1), 2);
            }
        }
        for row in 0..ROWS {
            for panel in 0..PANELS {
                S::store(tile.out.add(row * tile.out_stride + panel * LANES), sums[row][panel]);
            }
        }
    }
}

/// Adds to each row of `sums` its one input times the vectors.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, const ROWS: usize, const WIDTH: usize>(
    sums: &mut [[S::Vector; WIDTH]; ROWS],
    vectors: &[S::Vector; WIDTH],
    inputs: *const f32,
    input_stride: usize,
) {
    for row in 0..ROWS {
        let input = S::splat(inputs.add(row * input_stride).read());
        for column in 0..WIDTH {
            sums[row][column] = S::multiply_add(vectors[column], input, sums[row][column]);
        }
    }
}

/// The same where an input, and each lane, is a pair of BF16 values.
#[inline(always)]
pub unsafe fn accumulate_pairs<S: Simd, const ROWS: usize, const WIDTH: usize>(
    sums: &mut [[S::Vector; WIDTH]; ROWS],
    vectors: &[S::Vector; WIDTH],
    inputs: *const u32,
    input_stride: usize,
) {
    for row in 0..ROWS {
        let input = inputs.add(row * input_stride).read();
        for column in 0..WIDTH {
            sums[row][column] = S::dot_pairs(vectors[column], input, sums[row][column]);
        }
    }
}
