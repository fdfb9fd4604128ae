//! Attention in F32, over keys and values in F16. All scores are kept, and then their weights.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{AttentionTask, BLOCKS_AHEAD as BLOCKS, KvFormat, Layout, aligned, saturate};
use crate::kernels::bf16::accumulate;
use crate::kernels::rows::{exponentiate, max};
use crate::kernels::simd::{LANES, Simd, prefetch, tile_width, with_constant};

/// A task has enough queries to reuse a block while it is in the first cache, and few enough that
/// the scores of a long context stay in the second.
pub const LAYOUT: Layout = Layout { format: KvFormat::F16, queries: 24, aligned_blocks: 1 };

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

/// Rounds a token's keys and then values as [`attend`] reads them.
#[inline(always)]
#[expect(clippy::extra_unused_type_parameters, reason = "the tables take both kinds of attention alike")]
pub fn narrow_kv<S>(both: &mut [f32], _head_dim: usize, out: &mut [u16]) {
    saturate(both);
    bytemuck::cast_slice_mut::<_, f16>(out).convert_from_f32_slice(both);
}

/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn attend<S: Simd>(task: AttentionTask) {
    task.check();
    let (length, mut scratch) = (task.length(), std::mem::take(task.scratch));
    let AttentionTask { tokens, tiles, next_tiles, head_dim, group, sinks, scale, .. } = task;
    let (rows, places) = (tokens.len() * group, tiles.len() * LANES);
    let (queries, rest) = aligned(&mut scratch, rows * (2 * head_dim + places + 1)).split_at_mut(rows * head_dim);
    let (out, rest) = rest.split_at_mut(rows * head_dim);
    let (scores, totals) = rest.split_at_mut(rows * places);
    queries.chunks_exact_mut(group * head_dim).zip(tokens).for_each(|(to, token)| to.copy_from_slice(token.queries));

    let halves = Halves { tiles, next_tiles };
    for block in (0..tiles.len()).step_by(BLOCKS) {
        let product = Product {
            inputs: queries.as_ptr(),
            input_stride: head_dim,
            halves,
            first: block,
            head_dim,
            depth: head_dim,
            out: scores.as_mut_ptr().add(block * LANES),
            out_stride: places,
            resumes: false,
        };
        multiply::<S, false>(product, rows, BLOCKS.min(tiles.len() - block));
    }

    for (row, scores) in scores.chunks_exact_mut(places).enumerate() {
        let seen = task.seen(row / group);
        scores[..seen.start].fill(f32::NEG_INFINITY);
        scores[seen.end..].fill(f32::NEG_INFINITY);
        let largest = max(scores);
        let of_sink = sinks.map_or(0.0, |sinks| (sinks[row % group] - largest * scale).exp());
        totals[row] = exponentiate::<S>(scores, largest, scale) + of_sink;
    }

    for block in (0..tiles.len()).step_by(BLOCKS) {
        let product = Product {
            inputs: scores.as_ptr().add(block * LANES),
            input_stride: places,
            halves,
            first: tiles.len() + block,
            head_dim,
            depth: (BLOCKS * LANES).min(length - block * LANES),
            out: out.as_mut_ptr(),
            out_stride: head_dim,
            resumes: block > 0,
        };
        multiply::<S, true>(product, rows, head_dim / LANES);
    }
    let places = task.out.iter_mut().flat_map(|out| out.chunks_exact_mut(head_dim));
    for ((out, sums), total) in places.zip(out.chunks_exact(head_dim)).zip(totals) {
        let scale = total.recip();
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * scale);
    }
    *task.scratch = scratch;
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
    let out = product.out.add(first * LANES);
    let mut sums = [[S::splat(0.0); WIDTH]; ROWS];
    if product.resumes {
        for row in 0..ROWS {
            for column in 0..WIDTH {
                sums[row][column] = S::load(out.add(row * product.out_stride + column * LANES));
            }
        }
    }
    let (piece_depth, operand_stride) = if OF_VALUES { (LANES, product.head_dim) } else { (product.depth, LANES) };
    let operand = |half: usize, column: usize| match OF_VALUES {
        true => product.halves.get(half).wrapping_add(column * LANES),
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
                vectors[column] = S::load_f16(operands[column].add(offset).cast());
            }
            upcoming.iter().for_each(|operand| prefetch::<false, _>(operand.wrapping_add(offset)));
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
