//! Adds up values in BF16, two positions at a time.

use super::fetch::Share;
use super::weights::Weights;
use crate::kernels::bf16::accumulate_pairs;
use crate::kernels::simd::{LANES, Simd, with_constant};

const TILE_ROWS: usize = 6;
const BLOCK_PAIRS: usize = LANES / 2;

/// Those of a stretch of blocks.
pub struct Values<'a> {
    pub blocks: &'a [*const u32],
    /// For each, what is fetched while it is read.
    pub upcoming: &'a [*const u32],
    /// Of positions.
    pub pairs: usize,
    pub head_dim: usize,
}

impl Values<'_> {
    /// Adds them, times its weights, to each row of `out`.
    #[inline(always)]
    pub unsafe fn add_to<S: Simd>(&self, weights: &Weights, out: &mut [f32]) {
        let (rows, width) = (out.len() / self.head_dim, self.head_dim / LANES);
        let tiles = rows.div_ceil(TILE_ROWS);
        let (height, mut share) = (rows.div_ceil(tiles), Share::first_of(tiles * width.div_ceil(4), self.head_dim / 2));
        for first in (0..rows).step_by(height) {
            let (inputs, out) = (weights.pairs[first..].as_ptr().cast(), out[first * self.head_dim..].as_mut_ptr());
            with_constant!(ROWS = height.min(rows - first), up to TILE_ROWS, in [1 2 3 4 5 6], {
                let mut column = 0;
                while column < width {
                    column += match width - column {
                        4.. => self.add_tile::<S, ROWS, 4>(inputs, column, out, share),
                        2.. => self.add_tile::<S, ROWS, 2>(inputs, column, out, share),
                        _ => self.add_tile::<S, ROWS, 1>(inputs, column, out, share),
                    };
                    share.advance();
                }
            });
        }
    }

    /// For the vectors of each row from `first` on. Returns `WIDTH`.
    #[inline(always)]
    unsafe fn add_tile<S: Simd, const ROWS: usize, const WIDTH: usize>(
        &self,
        mut inputs: *const u32,
        first: usize,
        out: *mut f32,
        share: Share,
    ) -> usize {
        let place = |row: usize, column: usize| out.add(row * self.head_dim + (first + column) * LANES);
        let (mut sums, mut vectors) = ([[S::splat(0.0); WIDTH]; ROWS], [S::splat(0.0); WIDTH]);
        for row in 0..ROWS {
            for column in 0..WIDTH {
                sums[row][column] = S::load(place(row, column));
            }
        }
        for (index, (block, upcoming)) in self.blocks.iter().zip(self.upcoming).enumerate() {
            share.fetch::<true, _>([*upcoming]);
            for pair in 0..BLOCK_PAIRS.min(self.pairs - index * BLOCK_PAIRS) {
                for column in 0..WIDTH {
                    vectors[column] = S::load(block.add(pair * self.head_dim + (first + column) * LANES).cast());
                }
                accumulate_pairs::<S, ROWS, WIDTH>(&mut sums, &vectors, inputs, Weights::ROW_PAIRS);
                inputs = inputs.add(1);
            }
        }
        for row in 0..ROWS {
            for column in 0..WIDTH {
                S::store(place(row, column), sums[row][column]);
            }
        }
        WIDTH
    }
}
