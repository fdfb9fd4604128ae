//! Attention of some queries over one KV head.
//!
//! A score is one chain along the head's dimensions, and an output one chain along the positions.
//! Positions that a query must not see weigh exactly zero, so the other queries of the task, which
//! may reach further, change none of its bits.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::array::from_fn;

use half::f16;

use super::bf16::accumulate;
use super::rows::{exponentiate, max};
use super::simd::{LANES, Simd, prefetch, tile_width, with_constant};

const MAX_TILE_WIDTH: usize = 4;
/// Blocks of values that are summed before the sums leave their registers.
const VALUE_BLOCKS: usize = 4;

pub struct AttentionTask<'a> {
    /// For consecutive tokens, `group` queries each.
    pub queries: &'a [f32],
    /// The KV tiles of consecutive blocks.
    pub tiles: &'a [&'a [f16]],
    pub head_dim: usize,
    pub group: usize,
    /// The first token's position, counted from the first tile.
    pub position: usize,
    pub window: usize,
    /// Of the group's heads.
    pub sinks: Option<&'a [f32]>,
    pub scale: f32,
    /// Scratch: for each query, a score for each place in the tiles.
    pub scores: &'a mut [f32],
    pub out: &'a mut [f32],
}

/// `out += inputs * operands`: each operand is a column of `depth` F16 vectors, which lies in pieces.
#[derive(Clone, Copy)]
struct Product<'a, const PIECES: usize> {
    inputs: *const f32,
    input_stride: usize,
    operands: &'a [[*const f16; MAX_TILE_WIDTH]; PIECES],
    operand_stride: usize,
    /// For each operand, the one that will be read in its place next.
    upcoming: &'a [[*const f16; MAX_TILE_WIDTH]; PIECES],
    piece_depth: usize,
    depth: usize,
    out: *mut f32,
    out_stride: usize,
    resumes: bool,
}

/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn attend<S: Simd>(task: AttentionTask<'_>) {
    let AttentionTask { queries, tiles, head_dim, group, position, window, sinks, scale, scores, out } = task;
    let (rows, places) = (queries.len() / head_dim, tiles.len() * LANES);
    let length = position + rows / group;
    assert!(head_dim.is_multiple_of(LANES) && tiles.iter().all(|tile| tile.len() == 2 * LANES * head_dim));
    assert!(length.div_ceil(LANES) == tiles.len() && scores.len() == rows * places && out.len() == queries.len());
    let tile = |block: usize| tiles[block.min(tiles.len() - 1)].as_ptr();

    for block in (0..tiles.len()).step_by(MAX_TILE_WIDTH) {
        let product = Product {
            inputs: queries.as_ptr(),
            input_stride: head_dim,
            operands: &[from_fn(|column| tile(block + column))],
            operand_stride: LANES,
            upcoming: &[from_fn(|column| tile(block + MAX_TILE_WIDTH + column))],
            piece_depth: head_dim,
            depth: head_dim,
            out: scores.as_mut_ptr().add(block * LANES),
            out_stride: places,
            resumes: false,
        };
        multiply::<S, _>(product, rows, MAX_TILE_WIDTH.min(tiles.len() - block));
    }

    let mut totals = Vec::with_capacity(rows);
    for (row, scores) in scores.chunks_exact_mut(places).enumerate() {
        let end = position + row / group + 1;
        scores[..end.saturating_sub(window)].fill(f32::NEG_INFINITY);
        scores[end..].fill(f32::NEG_INFINITY);
        let largest = max(scores);
        let of_sink = sinks.map_or(0.0, |sinks| (sinks[row % group] - largest * scale).exp());
        totals.push(exponentiate::<S>(scores, largest, scale) + of_sink);
    }

    for block in (0..tiles.len()).step_by(VALUE_BLOCKS) {
        for dimension in (0..head_dim).step_by(MAX_TILE_WIDTH * LANES) {
            let values = |first: usize| -> [_; VALUE_BLOCKS] {
                let start = LANES * head_dim + dimension;
                from_fn(|piece| from_fn(|column| tile(first + piece).wrapping_add(start + column * LANES)))
            };
            let product = Product {
                inputs: scores.as_ptr().add(block * LANES),
                input_stride: places,
                operands: &values(block),
                operand_stride: head_dim,
                upcoming: &values(block + VALUE_BLOCKS),
                piece_depth: LANES,
                // The rest of the last block was written by some earlier sequence.
                depth: (VALUE_BLOCKS * LANES).min(length - block * LANES),
                out: out.as_mut_ptr().add(dimension),
                out_stride: head_dim,
                resumes: block > 0,
            };
            multiply::<S, _>(product, rows, MAX_TILE_WIDTH.min((head_dim - dimension) / LANES));
        }
    }
    for (out, total) in out.chunks_exact_mut(head_dim).zip(totals) {
        let scale = total.recip();
        for value in out {
            *value *= scale;
        }
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd, const PIECES: usize>(product: Product<'_, PIECES>, rows: usize, width: usize) {
    let height = S::ATTENTION_ROWS;
    for row in (0..rows).step_by(height) {
        let (inputs, out) = (product.inputs.add(row * product.input_stride), product.out.add(row * product.out_stride));
        let product = &Product { inputs, out, ..product };
        with_constant!(ROWS = height.min(rows - row), up to S::ATTENTION_ROWS, in [1 2 3 4 5 6], {
            let mut column = 0;
            while column < width {
                column += if const { tile_width::<S>(ROWS) >= 4 } && width - column >= 4 {
                    multiply_tile::<S, ROWS, 4, PIECES>(product, column)
                } else if const { tile_width::<S>(ROWS) >= 2 } && width - column >= 2 {
                    multiply_tile::<S, ROWS, 2, PIECES>(product, column)
                } else {
                    multiply_tile::<S, ROWS, 1, PIECES>(product, column)
                };
            }
        });
    }
}

/// Returns `WIDTH`.
#[inline(always)]
unsafe fn multiply_tile<S: Simd, const ROWS: usize, const WIDTH: usize, const PIECES: usize>(
    product: &Product<'_, PIECES>,
    first: usize,
) -> usize {
    let out = product.out.add(first * LANES);
    let mut sums = [[S::splat(0.0); WIDTH]; ROWS];
    if product.resumes {
        for row in 0..ROWS {
            for column in 0..WIDTH {
                sums[row][column] = S::load(out.add(row * product.out_stride + column * LANES));
            }
        }
    }
    let mut vectors = [S::splat(0.0); WIDTH];
    for piece in 0..PIECES {
        let (start, operands, upcoming) =
            (piece * product.piece_depth, &product.operands[piece], &product.upcoming[piece]);
        for index in 0..product.piece_depth.min(product.depth.saturating_sub(start)) {
            let offset = index * product.operand_stride;
            for column in 0..WIDTH {
                vectors[column] = S::load_f16(operands[first + column].add(offset));
                prefetch::<false, _>(upcoming[first + column].wrapping_add(offset));
            }
            accumulate::<S, ROWS, WIDTH>(&mut sums, &vectors, product.inputs.add(start + index), product.input_stride);
        }
    }
    for row in 0..ROWS {
        for column in 0..WIDTH {
            S::store(out.add(row * product.out_stride + column * LANES), sums[row][column]);
        }
    }
    WIDTH
}
