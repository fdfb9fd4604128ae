//! Attention of some queries over one KV head.
//!
//! A score is one chain along the head's dimensions, and an output one chain along the positions.
//! Positions that a query must not see weigh exactly zero, so the other queries of the task, which
//! may reach further, change none of its bits. A set with BF16 dot products rounds the weights, and takes two positions
//! at a time. BF16 is too coarse for scores, whose errors are exponentiated, so it has those from [integers](super::keys).
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::array::from_fn;
use std::f32::consts::LOG2_E;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::bf16::{accumulate, accumulate_pairs, round_all};
use super::keys::{fix_key, fix_query, key_scales};
use super::rows::{exponentiate, max, reduce, rough_exp2};
use super::simd::{LANES, Simd, prefetch, tile_width, with_constant};

const MAX_TILE_WIDTH: usize = 4;
/// Blocks of values that are summed before the sums leave their registers.
const VALUE_BLOCKS: usize = 4;

pub struct AttentionTask<'a> {
    /// For consecutive tokens, `group` queries each. They are used up.
    pub queries: &'a mut [f32],
    /// The KV tiles of consecutive blocks.
    pub tiles: &'a [&'a [u16]],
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

/// `out += inputs * operands`: each operand is a column of `depth` vectors, which lies in pieces.
#[derive(Clone, Copy)]
struct Product<'a, const PIECES: usize> {
    inputs: *const f32,
    input_stride: usize,
    operands: &'a [[*const u16; MAX_TILE_WIDTH]; PIECES],
    operand_stride: usize,
    /// For each operand, the one that will be read in its place next.
    upcoming: &'a [[*const u16; MAX_TILE_WIDTH]; PIECES],
    piece_depth: usize,
    depth: usize,
    out: *mut f32,
    out_stride: usize,
    resumes: bool,
}

/// Rounds a token's keys and then values as [`attend`] reads them. It saturates, because masked values are multiplied by
/// zero, and infinity would turn that into NaN.
///
/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn narrow_kv<S: Simd>(both: &mut [f32], head_dim: usize, out: &mut [u16]) {
    both.iter_mut().for_each(|value| *value = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()));
    if S::BF16_INPUT {
        let (keys, values) = both.split_at(both.len() / 2);
        for (key, out) in keys.chunks_exact(head_dim).zip(out.chunks_exact_mut(head_dim)) {
            fix_key(key, bytemuck::cast_slice_mut(out));
        }
        round_all::<S>(values, &mut out[keys.len()..]);
    } else {
        bytemuck::cast_slice_mut::<_, f16>(out).convert_from_f32_slice(both);
    }
}

/// Turns scores into weights in BF16, which fill the first half of their place, and returns their sum.
#[inline(always)]
unsafe fn weigh_in_bf16<S: Simd>(scores: &mut [f32], largest: f32, scale: f32) -> f32 {
    let mut sums = [0.0; LANES];
    for index in 0..scores.len() / LANES {
        let mut vector = scores.as_chunks::<LANES>().0[index];
        for lane in 0..LANES {
            vector[lane] = rough_exp2::<S>((vector[lane] - largest) * (scale * LOG2_E));
            sums[lane] += vector[lane];
        }
        scores.as_chunks_mut::<{ LANES / 2 }>().0[index] = bytemuck::cast(S::round(vector));
    }
    reduce(sums, |sum, other| sum + other)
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

    // The dimensions, or the positions, in one lane.
    let links = 1 + usize::from(S::BF16_INPUT);
    // What each query's scores count, and later the sum of its weights.
    let mut factors = vec![scale; rows];
    if S::BF16_INPUT {
        for (query, factor) in queries.chunks_exact_mut(head_dim).zip(&mut factors) {
            *factor *= fix_query(query);
        }
    }

    // The first values follow the last keys.
    let keys_or_values = |block: usize| match block.checked_sub(tiles.len()) {
        Some(beyond) => tile(beyond % VALUE_BLOCKS).wrapping_add(LANES * head_dim),
        None => tile(block),
    };
    for block in (0..tiles.len()).step_by(MAX_TILE_WIDTH) {
        let product = Product {
            inputs: queries.as_ptr(),
            input_stride: head_dim,
            operands: &[from_fn(|column| tile(block + column))],
            operand_stride: links * LANES,
            upcoming: &[from_fn(|column| keys_or_values(block + MAX_TILE_WIDTH + column))],
            piece_depth: head_dim / links,
            depth: head_dim / links,
            out: scores.as_mut_ptr().add(block * LANES),
            out_stride: places,
            resumes: false,
        };
        multiply::<S, _, false>(product, rows, MAX_TILE_WIDTH.min(tiles.len() - block));
    }

    for (row, scores) in scores.chunks_exact_mut(places).enumerate() {
        let end = position + row / group + 1;
        scores[..end.saturating_sub(window)].fill(f32::NEG_INFINITY);
        scores[end..].fill(f32::NEG_INFINITY);
        let (largest, scale) = (max(scores), factors[row]);
        let of_sink = sinks.map_or(0.0, |sinks| (sinks[row % group] - largest * scale).exp());
        let total = if S::BF16_INPUT {
            weigh_in_bf16::<S>(scores, largest, scale)
        } else {
            exponentiate::<S>(scores, largest, scale)
        };
        factors[row] = total + of_sink;
    }

    for block in (0..tiles.len()).step_by(VALUE_BLOCKS) {
        for dimension in (0..head_dim).step_by(MAX_TILE_WIDTH * LANES) {
            let values = |first: usize| -> [_; VALUE_BLOCKS] {
                let start = LANES * head_dim + links * dimension;
                from_fn(|piece| from_fn(|column| tile(first + piece).wrapping_add(start + links * column * LANES)))
            };
            let product = Product {
                inputs: scores.as_ptr().add(block * LANES / links),
                input_stride: places,
                operands: &values(block),
                operand_stride: links * head_dim,
                upcoming: &values(block + VALUE_BLOCKS),
                piece_depth: LANES / links,
                // The rest of the last block was written by some earlier sequence.
                depth: (VALUE_BLOCKS * LANES).min(length - block * LANES).div_ceil(links),
                out: out.as_mut_ptr().add(dimension),
                out_stride: head_dim,
                resumes: block > 0,
            };
            multiply::<S, _, true>(product, rows, MAX_TILE_WIDTH.min((head_dim - dimension) / LANES));
        }
    }
    for (out, total) in out.chunks_exact_mut(head_dim).zip(factors) {
        let scale = total.recip();
        for value in out {
            *value *= scale;
        }
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd, const PIECES: usize, const OF_VALUES: bool>(
    product: Product<'_, PIECES>,
    rows: usize,
    width: usize,
) {
    let height = S::ATTENTION_ROWS;
    for row in (0..rows).step_by(height) {
        let (inputs, out) = (product.inputs.add(row * product.input_stride), product.out.add(row * product.out_stride));
        let product = &Product { inputs, out, ..product };
        with_constant!(ROWS = height.min(rows - row), up to S::ATTENTION_ROWS, in [1 2 3 4 5 6], {
            let mut column = 0;
            while column < width {
                // The first tile has fetched what comes next.
                column += if const { S::BF16_INPUT && ROWS == S::ATTENTION_ROWS } && row > 0 && width == 4 {
                    multiply_tile::<S, ROWS, 4, PIECES, OF_VALUES, false>(product, column)
                } else if const { tile_width::<S>(ROWS) >= 4 } && width - column >= 4 {
                    multiply_tile::<S, ROWS, 4, PIECES, OF_VALUES, true>(product, column)
                } else if const { tile_width::<S>(ROWS) >= 2 } && width - column >= 2 {
                    multiply_tile::<S, ROWS, 2, PIECES, OF_VALUES, true>(product, column)
                } else {
                    multiply_tile::<S, ROWS, 1, PIECES, OF_VALUES, true>(product, column)
                };
            }
        });
    }
}

/// Returns `WIDTH`.
#[inline(always)]
unsafe fn multiply_tile<
    S: Simd,
    const ROWS: usize,
    const WIDTH: usize,
    const PIECES: usize,
    const OF_VALUES: bool,
    const FETCHES: bool,
>(
    product: &Product<'_, PIECES>,
    first: usize,
) -> usize {
    let (out, in_pairs) = (product.out.add(first * LANES), S::BF16_INPUT);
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
                let operand = operands[first + column].add(offset);
                vectors[column] = if in_pairs { S::load(operand.cast()) } else { S::load_f16(operand.cast()) };
                if FETCHES {
                    prefetch::<false, _>(upcoming[first + column].wrapping_add(offset));
                }
            }
            let inputs = product.inputs.add(start + index);
            if in_pairs && !OF_VALUES {
                for row in 0..ROWS {
                    let input = inputs.add(row * product.input_stride).cast::<u32>().read();
                    for column in 0..WIDTH {
                        sums[row][column] = S::dot_integers(vectors[column], input, sums[row][column]);
                    }
                }
            } else if in_pairs {
                accumulate_pairs::<S, ROWS, WIDTH>(&mut sums, &vectors, inputs.cast(), product.input_stride);
            } else {
                accumulate::<S, ROWS, WIDTH>(&mut sums, &vectors, inputs, product.input_stride);
            }
        }
    }
    if in_pairs && !OF_VALUES {
        for column in 0..WIDTH {
            let scales =
                S::load(key_scales(product.operands[0][first + column].cast::<[u32; LANES]>().read()).as_ptr());
            for row in 0..ROWS {
                sums[row][column] = S::multiply_add(S::from_integers(sums[row][column]), scales, S::splat(0.0));
            }
        }
    }
    for row in 0..ROWS {
        for column in 0..WIDTH {
            S::store(out.add(row * product.out_stride + column * LANES), sums[row][column]);
        }
    }
    WIDTH
}
