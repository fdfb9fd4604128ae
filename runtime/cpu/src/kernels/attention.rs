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

/// Blocks that all queries meet before the next ones, which are fetched meanwhile.
pub const BLOCKS: usize = 4;

pub struct AttentionTask<'a> {
    /// For consecutive tokens, `group` queries each. They are used up.
    pub queries: &'a mut [f32],
    /// The KV tiles of consecutive blocks.
    pub tiles: &'a [&'a [u16]],
    /// The first ones that the thread is likely to read next.
    pub next_tiles: &'a [&'a [u16]],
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

/// The halves of tiles in the order in which they are read: all keys, all values, and the keys of the next task.
#[derive(Clone, Copy)]
struct Halves<'a> {
    tiles: &'a [&'a [u16]],
    next_tiles: &'a [&'a [u16]],
}

impl Halves<'_> {
    #[inline(always)]
    fn get(&self, index: usize) -> *const u16 {
        let Some(block) = index.checked_sub(self.tiles.len()) else { return self.tiles[index].as_ptr() };
        match self.tiles.get(block) {
            Some(tile) => tile[tile.len() / 2..].as_ptr(),
            None => self.next_tiles.get(block - self.tiles.len()).unwrap_or(&self.tiles[0]).as_ptr(),
        }
    }
}

/// `out += inputs * operands`, for a few halves from `first` on. Of keys, each half is one column of operands. Of values, it
/// has a piece of every column.
#[derive(Clone, Copy)]
struct Product<'a> {
    inputs: *const f32,
    input_stride: usize,
    halves: Halves<'a>,
    first: usize,
    head_dim: usize,
    /// The vectors in a column.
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
    let AttentionTask { queries, tiles, next_tiles, head_dim, group, position, window, sinks, scale, scores, out } =
        task;
    let (rows, places) = (queries.len() / head_dim, tiles.len() * LANES);
    let length = position + rows / group;
    assert!(head_dim.is_multiple_of(LANES) && tiles.iter().all(|tile| tile.len() == 2 * LANES * head_dim));
    assert!(length.div_ceil(LANES) == tiles.len() && scores.len() == rows * places && out.len() == queries.len());

    // The dimensions, or the positions, in one lane.
    let links = 1 + usize::from(S::BF16_INPUT);
    // What each query's scores count, and later the sum of its weights.
    let mut factors = vec![scale; rows];
    if S::BF16_INPUT {
        for (query, factor) in queries.chunks_exact_mut(head_dim).zip(&mut factors) {
            *factor *= fix_query(query);
        }
    }

    let halves = Halves { tiles, next_tiles };
    for block in (0..tiles.len()).step_by(BLOCKS) {
        let product = Product {
            inputs: queries.as_ptr(),
            input_stride: head_dim,
            halves,
            first: block,
            head_dim,
            depth: head_dim / links,
            out: scores.as_mut_ptr().add(block * LANES),
            out_stride: places,
            resumes: false,
        };
        multiply::<S, false>(product, rows, BLOCKS.min(tiles.len() - block));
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

    for block in (0..tiles.len()).step_by(BLOCKS) {
        let product = Product {
            inputs: scores.as_ptr().add(block * LANES / links),
            input_stride: places,
            halves,
            first: tiles.len() + block,
            head_dim,
            // The rest of the last block was written by some earlier sequence.
            depth: (BLOCKS * LANES).min(length - block * LANES).div_ceil(links),
            out: out.as_mut_ptr(),
            out_stride: head_dim,
            resumes: block > 0,
        };
        multiply::<S, true>(product, rows, head_dim / LANES);
    }
    for (out, total) in out.chunks_exact_mut(head_dim).zip(factors) {
        let scale = total.recip();
        for value in out {
            *value *= scale;
        }
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd, const OF_VALUES: bool>(product: Product<'_>, rows: usize, width: usize) {
    let height = S::ATTENTION_ROWS;
    for row in (0..rows).step_by(height) {
        let (inputs, out) = (product.inputs.add(row * product.input_stride), product.out.add(row * product.out_stride));
        let product = &Product { inputs, out, ..product };
        with_constant!(ROWS = height.min(rows - row), up to S::ATTENTION_ROWS, in [1 2 3 4 5 6], {
            let mut column = 0;
            while column < width {
                // Two tiles share the fetching, so that memory is never idle.
                column += if const { tile_width::<S>(ROWS) >= 4 } && width - column >= 4 && rows > height {
                    multiply_tile::<S, ROWS, 4, 2, OF_VALUES>(product, column, column + row / height % 2 * 2)
                } else if const { tile_width::<S>(ROWS) >= 4 } && width - column >= 4 {
                    multiply_tile::<S, ROWS, 4, 4, OF_VALUES>(product, column, column)
                } else if const { tile_width::<S>(ROWS) >= 2 } && width - column >= 2 {
                    multiply_tile::<S, ROWS, 2, 2, OF_VALUES>(product, column, column)
                } else {
                    multiply_tile::<S, ROWS, 1, 1, OF_VALUES>(product, column, column)
                };
            }
        });
    }
}

/// For the columns from `first` on, while it fetches what will be read in the place of those from `fetched` on. Returns `WIDTH`.
#[inline(always)]
unsafe fn multiply_tile<S: Simd, const ROWS: usize, const WIDTH: usize, const FETCHES: usize, const OF_VALUES: bool>(
    product: &Product<'_>,
    first: usize,
    fetched: usize,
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
    let links = 1 + usize::from(in_pairs);
    let (piece_depth, operand_stride) =
        if OF_VALUES { (LANES / links, links * product.head_dim) } else { (product.depth, links * LANES) };
    let operand = |half: usize, column: usize| match OF_VALUES {
        true => product.halves.get(half).wrapping_add(links * column * LANES),
        false => product.halves.get(half + column),
    };
    let mut vectors = [S::splat(0.0); WIDTH];
    for piece in 0..if OF_VALUES { product.depth.div_ceil(piece_depth) } else { 1 } {
        let (start, half) = (piece * piece_depth, product.first + piece);
        let operands: [_; WIDTH] = from_fn(|column| operand(half, first + column));
        let upcoming: [_; FETCHES] = from_fn(|column| operand(half + BLOCKS, fetched + column));
        for index in 0..piece_depth.min(product.depth - start) {
            let offset = index * operand_stride;
            for column in 0..WIDTH {
                let operand = operands[column].add(offset);
                vectors[column] = if in_pairs { S::load(operand.cast()) } else { S::load_f16(operand.cast()) };
            }
            upcoming.iter().for_each(|operand| prefetch::<false, _>(operand.wrapping_add(offset)));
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
                S::load(key_scales(operand(product.first, first + column).cast::<[u32; LANES]>().read()).as_ptr());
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
