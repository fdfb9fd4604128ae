//! Int16 weights that are split into two bytes. From the upper bytes alone comes a bound on each product.
//!
//! A weight is `128 * upper + lower`, and no lower byte is larger than 64. So those add at most 64 times the sum of the input's
//! sizes. That holds in integers, and every later step keeps the order of its operands, so no product exceeds its bound by a bit,
//! unless the scales are too small for F32 to hold their product.

use super::sums::Span;
use super::{HEAD_WORDS, SPAN_WORDS, TILE_PANELS, TILE_ROWS, Winograd, sweep};
use crate::kernels::gemm::{Arithmetic, GROUP_PANELS, Task, Tile, multiply_in_groups};
use crate::kernels::int8::add_scaled;
use crate::kernels::int16::{RUN_PAIRS, SPAN_PAIRS};
use crate::kernels::simd::{LANES, Vnni, prefetch};

pub const LOWER_BITS: u32 = 7;
/// With more rows, bounds take as long as the products.
pub const BOUNDED_ROWS: usize = 12;
const UNIT: i16 = 1 << LOWER_BITS;
const PAIR_BYTES: usize = 2 * LANES;
const LINE_BYTES: usize = 4 * LANES;

/// Of a weight that BF16 gave, which is at most 16,320.
#[inline(always)]
pub fn split(weight: i16) -> [i8; 2] {
    let upper = weight.wrapping_add(UNIT / 2 - 1) >> LOWER_BITS;
    [upper as i8, weight.wrapping_sub(upper << LOWER_BITS) as i8]
}

#[inline(always)]
pub fn join(upper: i8, lower: i8) -> i16 {
    (i16::from(upper) << LOWER_BITS) + i16::from(lower)
}

/// The bytes from a span's upper ones to its lower ones.
#[inline(always)]
fn half_bytes(span: &Span) -> usize {
    span.pairs.next_multiple_of(RUN_PAIRS) * PAIR_BYTES
}

/// For each panel, a line of scales and those of a span.
#[repr(align(64))]
pub struct Joined([[u32; (1 + SPAN_PAIRS) * LANES]; TILE_PANELS]);

/// Copies a span as plain Int16.
#[inline(always)]
pub unsafe fn join_span<S: Vnni>(span: &Span, room: *mut Joined) -> Span {
    let (scales, panel_stride) = ((&raw mut (*room).0).cast::<u32>(), (1 + SPAN_PAIRS) * LANES);
    for panel in 0..TILE_PANELS {
        let (from, to) = (panel * span.panel_stride, scales.add(panel * panel_stride).cast::<f32>());
        S::store(to, S::load(span.scales.add(from).cast()));
        for pair in 0..span.pairs {
            let upper = span.lines.add(from).cast::<i8>().add(pair * PAIR_BYTES);
            S::store(
                to.add((1 + pair) * LANES),
                S::join(S::load_bytes(upper), S::load_bytes(upper.add(half_bytes(span)))),
            );
        }
    }
    Span { scales, lines: scales.add(LANES), panel_stride, ..*span }
}

pub struct Split<S, const BOUNDS: bool>(std::marker::PhantomData<S>);

impl<S: Vnni, const BOUNDS: bool> Arithmetic for Split<S, BOUNDS> {
    type Simd = S;

    const TILE_ROWS: usize = if BOUNDS { BOUNDED_ROWS } else { TILE_ROWS };
    const STREAMS_LONE_ROW: bool = true;

    #[inline(always)]
    fn height(rows: usize) -> usize {
        if rows > Self::TILE_ROWS { Winograd::<S>::height(rows) } else { rows }
    }

    #[inline(always)]
    fn group(rows: usize) -> usize {
        if rows > Self::TILE_ROWS { TILE_PANELS } else { GROUP_PANELS }
    }

    #[inline(always)]
    fn input_words(pairs: usize) -> usize {
        Winograd::<S>::input_words(pairs)
    }

    #[inline(always)]
    fn panel_words(pairs: usize) -> usize {
        Winograd::<S>::panel_words(pairs)
    }

    /// For bounds, what the lower bytes could add takes the place of the sum of `xy`, and all counts in upper bytes.
    #[inline(always)]
    unsafe fn pack_row(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
        Winograd::<S>::pack_row(values, row, rows, out);
        for span in out.chunks_mut(rows * SPAN_WORDS).filter(|_| BOUNDS) {
            let own = bytemuck::cast_slice::<_, i16>(&span[HEAD_WORDS * rows + row * SPAN_PAIRS..][..SPAN_PAIRS]);
            span[rows + row] = own.iter().map(|value| u32::from(value.unsigned_abs())).sum::<u32>().div_ceil(2);
            span[row] = (f32::from_bits(span[row]) * f32::from(UNIT)).to_bits();
        }
    }

    #[inline(always)]
    unsafe fn multiply(task: &Task) {
        if BOUNDS { multiply_in_groups::<Self>(task) } else { sweep::multiply::<S, Self, true>(task, TILE_ROWS) }
    }

    /// A lone tile, or an odd last panel.
    #[inline(always)]
    unsafe fn multiply_tile<const ROWS: usize, const PANELS: usize>(tile: Tile) {
        let (stride, halves) = (4 * tile.panel_stride, if BOUNDS { 1 } else { 2 });
        let span_at = |first: usize| Span::new::<S>(tile.weights, tile.panel_stride, first, tile.pairs);
        for first in (0..tile.pairs).step_by(SPAN_PAIRS) {
            let (head, span) = (tile.input.add(ROWS * Self::input_words(first)), span_at(first));
            let (upper, half) = (span.lines.cast::<i8>(), half_bytes(&span));
            // The streams go on with the next span, or with later panels from their scales on.
            let after = match first + SPAN_PAIRS < tile.pairs {
                true => span_at(first + SPAN_PAIRS).lines.cast::<i8>(),
                false if ROWS == 1 => tile.upcoming.cast(),
                false => tile.weights.cast::<i8>().wrapping_add(PANELS * stride),
            };
            let (mut sums, mut weights) = ([[S::splat(0.0); PANELS]; ROWS], [S::splat(0.0); PANELS]);
            for row in (0..ROWS).filter(|_| BOUNDS) {
                sums[row] = [S::splat_word(head.add(ROWS + row).read()); PANELS];
            }
            for line in 0..half / LINE_BYTES {
                for stream in 0..PANELS * halves {
                    let fetched = (line * halves + stream % halves) * LINE_BYTES;
                    prefetch::<false, _>(after.wrapping_add(stream / halves * stride + fetched));
                }
                for pair in [2 * line, 2 * line + 1] {
                    for panel in 0..PANELS {
                        let upper = upper.add(panel * stride + pair * PAIR_BYTES);
                        weights[panel] = S::load_bytes(upper);
                        if !BOUNDS {
                            weights[panel] = S::join(weights[panel], S::load_bytes(upper.add(half)));
                        }
                    }
                    for row in 0..ROWS {
                        let input = S::splat_word(head.add(HEAD_WORDS * ROWS + row * SPAN_PAIRS + pair).read());
                        for panel in 0..PANELS {
                            sums[row][panel] = S::dot(weights[panel], input, sums[row][panel]);
                        }
                    }
                }
            }
            let (earlier, out) = tile.rows(first);
            add_scaled::<S, ROWS, PANELS>(&sums, head, span.scales, tile.panel_stride, earlier, out);
        }
    }
}
