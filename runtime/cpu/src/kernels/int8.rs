//! The arithmetic of Int8 weights. The input is rounded to 16 bits, with a scale for each group of columns, so a group's
//! sum is an exact integer. 8 bits would be no faster without special instructions, and outliers would drown the rest.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use rouse_backend::Quantization;

use super::gemm::{Arithmetic, GROUP_PANELS, Rows, Tile};
use super::simd::{LANES, Simd, prefetch};

pub const GROUP_PAIRS: usize = Quantization::GROUP / 2;
const LINE_WORDS: usize = LANES / 2;
const PREFETCH_WORDS: usize = 16 * LANES;

const _: () = assert!(Quantization::GROUP * 127 * 32767 <= i32::MAX as usize, "a group's sum fits its lane");

/// Adding this leaves a number's nearest integer in its low bits.
pub const ROUNDING: f32 = 12_582_912.0;

#[inline(always)]
pub fn round(value: f32) -> i16 {
    (value + ROUNDING).to_bits() as i16
}

/// Rounds to whole numbers of at most `limit`, and returns what they count. That is no number if any value is none.
#[inline(always)]
pub fn quantize(values: &[f32], limit: f32, out: &mut [i16]) -> f32 {
    // Large enough to divide by.
    const LEAST: f32 = 1e-30;
    let largest = f32::from_bits(values.iter().fold(LEAST.to_bits(), |best, value| best.max(value.abs().to_bits())));
    let factor = limit / largest;
    for (out, value) in out.iter_mut().zip(values) {
        *out = round(value * factor);
    }
    largest / limit
}

pub struct Int8<S>(std::marker::PhantomData<S>);

impl<S: Simd> Arithmetic for Int8<S> {
    type Simd = S;

    #[inline(always)]
    fn input_words(pairs: usize) -> usize {
        pairs + pairs.div_ceil(GROUP_PAIRS)
    }

    #[inline(always)]
    fn panel_words(pairs: usize) -> usize {
        pairs * LINE_WORDS + pairs.div_ceil(GROUP_PAIRS) * LANES
    }

    /// For each group, the rows' scales, and then each pair of every row.
    #[inline(always)]
    unsafe fn pack_row(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
        let mut rounded = [0; Quantization::GROUP];
        for (values, out) in values.chunks(Quantization::GROUP).zip(out.chunks_mut(rows * (1 + GROUP_PAIRS))) {
            out[row] = quantize(values, i16::MAX.into(), &mut rounded).to_bits();
            for (line, pair) in out.chunks_exact_mut(rows).skip(1).zip(rounded.as_chunks::<2>().0) {
                line[row] = bytemuck::cast(*pair);
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_tile<const ROWS: usize, const PANELS: usize>(tile: Tile) {
        for first in (0..tile.pairs).step_by(GROUP_PAIRS) {
            let (input, scales) =
                (tile.input.add(ROWS * Self::input_words(first)), tile.weights.add(Self::panel_words(first)));
            let (mut sums, mut weights) = ([[S::splat(0.0); PANELS]; ROWS], [S::splat(0.0); PANELS]);
            for pair in 0..GROUP_PAIRS.min(tile.pairs - first) {
                for panel in 0..PANELS {
                    let line = scales.add(panel * tile.panel_stride + LANES + pair * LINE_WORDS);
                    prefetch::<true, _>(line.wrapping_add(PREFETCH_WORDS));
                    weights[panel] = S::load_bytes(line.cast());
                }
                for row in 0..ROWS {
                    let input = input.add((1 + pair) * ROWS + row).read();
                    for panel in 0..PANELS {
                        sums[row][panel] = S::dot_integers(weights[panel], input, sums[row][panel]);
                    }
                }
            }
            let (earlier, out) = tile.rows(first);
            add_scaled::<S, ROWS, PANELS>(&sums, input, scales, tile.panel_stride, earlier, out);
        }
    }
}

/// Puts integer sums in `out`, times the scales of their inputs and of their weights, and added to any earlier ones.
#[inline(always)]
pub unsafe fn add_scaled<S: Simd, const ROWS: usize, const PANELS: usize>(
    sums: &[[S::Vector; PANELS]; ROWS],
    input_scales: *const u32,
    weight_scales: *const u32,
    panel_stride: usize,
    earlier: Option<Rows>,
    out: Rows,
) {
    static ZEROS: [f32; GROUP_PANELS * LANES] = [0.0; _];
    let earlier = earlier.unwrap_or(Rows { first: ZEROS.as_ptr().cast_mut(), stride: 0 });
    let mut of_weights = [S::splat(0.0); PANELS];
    for panel in 0..PANELS {
        of_weights[panel] = S::load(weight_scales.add(panel * panel_stride).cast());
    }
    for row in 0..ROWS {
        let of_input = S::splat(input_scales.add(row).cast::<f32>().read());
        for panel in 0..PANELS {
            let scale = S::multiply_add(of_weights[panel], of_input, S::splat(-0.0));
            let earlier = S::load(earlier.row(row).add(panel * LANES));
            let sum = S::multiply_add(S::from_integers(sums[row][panel]), scale, earlier);
            S::store(out.row(row).add(panel * LANES), sum);
        }
    }
}
