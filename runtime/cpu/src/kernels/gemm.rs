//! Projections. Each output is one chain of multiply-adds along its row of weights, so its value
//! does not depend on the tile, block or thread that computes it.
//!
//! The input is first packed into tiles of a few rows, interleaved by pairs of columns. A task then
//! multiplies a block of tiles, which stays in the second cache, by a run of weight panels.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::Kernels;
use super::simd::{LANES, Simd, prefetch, tile_height, tile_width, with_constant};
use crate::buffer::Buffer;
use crate::matrix::Matrix;
use crate::threads::Threads;

const MAX_TILE_ROWS: usize = 12;
/// Rows and column pairs in a block of input: about half a megabyte.
const BLOCK_ROWS: usize = 120;
const BLOCK_PAIRS: usize = 512;
/// Panels that every tile of a block meets before the next ones are touched.
const GROUP_PANELS: usize = 4;
/// Tasks per thread, so that a slow thread costs little.
const TASKS_PER_THREAD: usize = 8;
/// How far ahead in a panel to prefetch, in cache lines.
const PREFETCH_LINES: usize = 16;

#[derive(Clone, Copy)]
pub struct Tiling {
    rows: usize,
    /// A packed pair of inputs is two F32 values, or one word of two BF16 values.
    pub words_per_pair: usize,
}

impl Tiling {
    pub const fn of<S: Simd>() -> Self {
        Self { rows: tile_height::<S>(MAX_TILE_ROWS), words_per_pair: if S::BF16_INPUT { 1 } else { 2 } }
    }
}

/// Some rows of packed input times some panels.
pub struct Task {
    input: *const u32,
    rows: usize,
    pairs: usize,
    weights: *const u32,
    panels: usize,
    out: *mut f32,
    out_stride: usize,
}

struct SharedOutput(*mut f32);
// SAFETY: tasks write disjoint parts of it.
unsafe impl Sync for SharedOutput {}

pub fn project(
    kernels: Kernels,
    threads: &Threads,
    input: &Buffer,
    packed: &mut [u32],
    matrix: &Matrix,
    out: &mut Buffer,
) {
    assert!(input.width() == 2 * matrix.pairs() && out.width() == matrix.rows());
    let (rows, pairs, tiling) = (input.rows(), matrix.pairs(), kernels.0.tiling);
    let out_stride = out.stride();
    let out = &SharedOutput(out.resize(rows).as_mut_ptr());
    if rows == 0 {
        return;
    }
    let row_words = pairs * tiling.words_per_pair;
    let packed = &mut packed[..rows * row_words];
    let tiles = input.values().chunks(tiling.rows * input.stride()).zip(packed.chunks_mut(tiling.rows * row_words));
    threads.for_each(tiles, 1, |_, (tile, packed)| kernels.pack(tile, input.stride(), pairs, packed));

    let block_rows = rows.div_ceil(rows.div_ceil(BLOCK_ROWS)).next_multiple_of(tiling.rows);
    let blocks = rows.div_ceil(block_rows);
    let panels = matrix.rows().div_ceil(LANES);
    let run_panels =
        panels.div_ceil((threads.count() * TASKS_PER_THREAD).div_ceil(blocks)).next_multiple_of(GROUP_PANELS);
    let runs = panels.div_ceil(run_panels);
    let (packed, weights) = (&*packed, matrix.words());
    threads.run(blocks * runs, &|index| {
        let (row, panel) = (index / runs * block_rows, index % runs * run_panels);
        let task = Task {
            input: packed[row * row_words..].as_ptr(),
            rows: block_rows.min(rows - row),
            pairs,
            weights: weights[panel * pairs * LANES..].as_ptr(),
            panels: run_panels.min(panels - panel),
            out: out.0.wrapping_add(row * out_stride + panel * LANES),
            out_stride,
        };
        // SAFETY: `kernels` proves the CPU features. The task's rows were packed above, matrix and
        // output are both padded to whole panels, and no other task has these rows and panels.
        unsafe { (kernels.0.multiply)(&task) };
    });
}

/// Rounds to the nearest BF16, ties to even.
#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16
}

/// Interleaves one tile's rows: for each pair of columns, that pair of every row.
#[inline(always)]
pub fn pack<S: Simd>(input: &[f32], stride: usize, pairs: usize, out: &mut [u32]) {
    let rows = input.len() / stride;
    for (row, values) in input.chunks_exact(stride).enumerate() {
        let values = &values.as_chunks::<2>().0[..pairs];
        if S::BF16_INPUT {
            for (line, [even, odd]) in out.chunks_exact_mut(rows).zip(values) {
                line[row] = round_to_bf16(*even) | round_to_bf16(*odd) << 16;
            }
        } else {
            for (line, [even, odd]) in out.as_chunks_mut::<2>().0.chunks_exact_mut(rows).zip(values) {
                line[row] = [even.to_bits(), odd.to_bits()];
            }
        }
    }
}

/// One tile of input against some panels, over a run of column pairs.
#[derive(Clone, Copy)]
struct Tile {
    input: *const u32,
    weights: *const u32,
    panel_stride: usize,
    pairs: usize,
    out: *mut f32,
    out_stride: usize,
    /// Whether `out` holds the sums of earlier pairs.
    resumes: bool,
}

/// # Safety
/// The CPU must have `S`'s features, and the task's pointers must cover what its counts say.
#[inline(always)]
pub unsafe fn multiply<S: Simd>(task: &Task) {
    let tiling = const { Tiling::of::<S>() };
    // A lone tile reads each weight once, and is best served by unbroken streams.
    let block_pairs = if task.rows <= tiling.rows { task.pairs } else { BLOCK_PAIRS };
    let panel_stride = task.pairs * LANES;
    for pair in (0..task.pairs).step_by(block_pairs) {
        for panel in (0..task.panels).step_by(GROUP_PANELS) {
            for row in (0..task.rows).step_by(tiling.rows) {
                let rows = tiling.rows.min(task.rows - row);
                let tile = Tile {
                    input: task.input.add((row * task.pairs + pair * rows) * tiling.words_per_pair),
                    weights: task.weights.add(panel * panel_stride + pair * LANES),
                    panel_stride,
                    pairs: block_pairs.min(task.pairs - pair),
                    out: task.out.add(row * task.out_stride + panel * LANES),
                    out_stride: task.out_stride,
                    resumes: pair > 0,
                };
                let panels = GROUP_PANELS.min(task.panels - panel);
                with_constant!(ROWS = rows, up to Tiling::of::<S>().rows, in [1 2 3 4 5 6 7 8 9 10 11 12], {
                    across::<S, ROWS>(tile, panels);
                });
            }
        }
    }
}

#[inline(always)]
unsafe fn across<S: Simd, const ROWS: usize>(mut tile: Tile, mut panels: usize) {
    while panels > 0 {
        let done = if const { tile_width::<S>(ROWS) >= 4 } && panels >= 4 {
            multiply_tile::<S, ROWS, 4>(tile)
        } else if const { tile_width::<S>(ROWS) >= 2 } && panels >= 2 {
            multiply_tile::<S, ROWS, 2>(tile)
        } else {
            multiply_tile::<S, ROWS, 1>(tile)
        };
        panels -= done;
        tile.weights = tile.weights.wrapping_add(done * tile.panel_stride);
        tile.out = tile.out.wrapping_add(done * LANES);
    }
}

/// Returns `PANELS`.
#[inline(always)]
unsafe fn multiply_tile<S: Simd, const ROWS: usize, const PANELS: usize>(tile: Tile) -> usize {
    let mut sums = [[S::splat(0.0); PANELS]; ROWS];
    if tile.resumes {
        for row in 0..ROWS {
            for panel in 0..PANELS {
                sums[row][panel] = S::load(tile.out.add(row * tile.out_stride + panel * LANES));
            }
        }
    }
    let mut weights = [S::splat(0.0); PANELS];
    for pair in 0..tile.pairs {
        let line = tile.weights.add(pair * LANES);
        for panel in 0..PANELS {
            prefetch::<true, _>(line.wrapping_add(panel * tile.panel_stride + PREFETCH_LINES * LANES));
        }
        if S::BF16_INPUT {
            for panel in 0..PANELS {
                weights[panel] = S::load(line.add(panel * tile.panel_stride).cast());
            }
            for row in 0..ROWS {
                let input = tile.input.add(pair * ROWS + row).read();
                for panel in 0..PANELS {
                    sums[row][panel] = S::dot_pairs(weights[panel], input, sums[row][panel]);
                }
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
    PANELS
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
