//! The arithmetic of Int16 weights, for CPUs that multiply 16-bit integers faster than floats.
//!
//! Weights and inputs are scaled by the Euclidean length of each span of columns, and not by its largest value. No sum of
//! products exceeds the product of two lengths, so a span adds up exactly in 32 bits, while its values keep about 12 bits
//! each. BF16 has 8, so most weights are held exactly.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use rouse_backend::Format;

use super::gemm::{Arithmetic, GROUP_PANELS, Tile};
use super::int8::{add_scaled, round};
use super::simd::{LANES, Simd, prefetch};

/// Pairs of columns that share the weights' scales, that share an input's scale, and that a turn of the loop takes.
pub const GROUP_PAIRS: usize = Format::Int16.group() / 2;
pub const SPAN_PAIRS: usize = 128;
pub const RUN_PAIRS: usize = Format::INT16_RUN / 2;
pub const SPAN: usize = 2 * SPAN_PAIRS;
/// The greatest lengths of a span, and more than rounding can add to either.
const WEIGHTS_LENGTH: f32 = 32_768.0;
const INPUT_LENGTH: f32 = 65_000.0;
const SLACK: f32 = (SPAN.isqrt() + 1) as f32;
/// No weight is larger, so that one and an input of this size have a sum in 16 bits.
pub const LARGEST_ADDEND: i16 = i16::MAX / 2;
/// Large enough to divide by, and so that the squares which vanish beside its own do not matter.
const LEAST_LENGTH: f32 = 1e-15;
const LEAST_INPUT: f32 = 1e-20;

const _: () =
    assert!((WEIGHTS_LENGTH + SLACK) * (INPUT_LENGTH + SLACK) < i32::MAX as f32, "a span's sum fits its lane");
const _: () = assert!(RUN_PAIRS == GROUP_PANELS, "a run fetches as many lines as it reads");

/// Of a span, whose values are multiplied by `factor` first.
#[inline(always)]
unsafe fn length<S: Simd>(values: &[f32], factor: f32) -> f32 {
    let (lines, rest) = values.as_chunks::<LANES>();
    let (mut sums, mut lanes) = (S::splat(0.0), [0.0; LANES]);
    for line in lines {
        let line = if factor == 1.0 { S::load(line.as_ptr()) } else { S::load(line.map(|it| it * factor).as_ptr()) };
        sums = S::multiply_add(line, line, sums);
    }
    S::store(lanes.as_mut_ptr(), sums);
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|lane| lanes[lane] += lanes[lane + half]);
    }
    rest.iter().fold(lanes[0], |sum, it| sum + (it * factor) * (it * factor)).sqrt()
}

/// The bits of the largest size, where what is no number counts as the largest of all.
#[inline(always)]
fn largest(least: f32, values: impl Iterator<Item = f32>) -> u32 {
    values.fold(least.to_bits(), |best, value| best.max(value.abs().to_bits()))
}

/// Turns a row's group of BF16 values into whole numbers, with zeros after them, and returns what they count. That is a
/// power of two, or no number if their squares have no sum.
#[inline(always)]
pub unsafe fn fix_weights<S: Simd>(given: &[[u8; 2]], out: &mut [i16]) -> f32 {
    let mut values = [0.0; 2 * GROUP_PAIRS];
    let widen = |bytes: &[u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    values.iter_mut().zip(given).for_each(|(to, from)| *to = widen(from));
    let size = given.iter().fold(0, |size, bytes| size.max(i16::from_le_bytes(*bytes) & i16::MAX));
    let mut longest = largest(LEAST_LENGTH, [2.0 * widen(&size.to_le_bytes())].into_iter());
    for span in values[..out.len()].chunks(SPAN) {
        longest = longest.max(length::<S>(span, 1.0).abs().to_bits());
    }
    let power_below = f32::from_bits(longest & f32::INFINITY.to_bits());
    let factor = WEIGHTS_LENGTH / 2.0 / power_below;
    out.iter_mut().zip(&values).for_each(|(out, value)| *out = round(value * factor));
    if power_below.is_finite() { factor.recip() } else { f32::NAN }
}

/// What turns a span of input into whole numbers of at most `limit`. Its inverse is not finite if any value is not.
#[inline(always)]
pub unsafe fn input_factor<S: Simd>(values: &[f32], limit: i16) -> f32 {
    let size = f32::from_bits(largest(LEAST_INPUT, values.iter().copied()));
    // With a usual size the squares have a sum as they are, and need not wait for it.
    match (LEAST_LENGTH..LEAST_LENGTH.recip()).contains(&size) {
        true => (INPUT_LENGTH / length::<S>(values, 1.0)).min(f32::from(limit) / size),
        false => (INPUT_LENGTH / length::<S>(values, size.recip())).min(limit.into()) / size,
    }
}

/// The sum of each pair's product with its neighbour, negated.
#[inline(always)]
fn duo_start(rounded: &[i16; SPAN]) -> u32 {
    // Whole duos are shifted, so that the compiler multiplies their halves where they lie.
    let mut seconds = [0u64; SPAN / 4];
    seconds
        .iter_mut()
        .zip(rounded.as_chunks::<4>().0)
        .for_each(|(out, duo)| *out = bytemuck::cast::<_, u64>(*duo) >> 32);
    let products =
        rounded.iter().zip(bytemuck::cast_slice::<_, i16>(&seconds)).map(|(x, y)| i32::from(*x) * i32::from(*y));
    products.fold(0, i32::wrapping_add).wrapping_neg().cast_unsigned()
}

/// A row has `HEAD` words before a span. With two, its input also suits [duos](super::duos).
pub struct Int16<S, const HEAD: usize = 1>(std::marker::PhantomData<S>);

impl<S: Simd, const HEAD: usize> Arithmetic for Int16<S, HEAD> {
    type Simd = S;

    const STREAMS_LONE_ROW: bool = true;
    const FETCHES_IN_STREAMS: bool = true;

    #[inline(always)]
    fn input_words(pairs: usize) -> usize {
        pairs.next_multiple_of(RUN_PAIRS) + HEAD * pairs.div_ceil(SPAN_PAIRS)
    }

    #[inline(always)]
    fn panel_words(pairs: usize) -> usize {
        (pairs.next_multiple_of(RUN_PAIRS) + pairs.div_ceil(GROUP_PAIRS)) * LANES
    }

    /// For each span, the rows' scales, any other words of their heads, and then each run of every row.
    #[inline(always)]
    unsafe fn pack_row(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
        for (values, out) in values.chunks(SPAN).zip(out.chunks_mut(rows * (HEAD + SPAN_PAIRS))) {
            let (factor, mut rounded) =
                (input_factor::<S>(values, if HEAD > 1 { LARGEST_ADDEND } else { i16::MAX }), [0; SPAN]);
            rounded.iter_mut().zip(values).for_each(|(out, value)| *out = round(value * factor));
            out[row] = factor.recip().to_bits();
            if HEAD > 1 {
                out[rows + row] = duo_start(&rounded);
            }
            let lines = out[HEAD * rows..].as_chunks_mut::<RUN_PAIRS>().0.chunks_exact_mut(rows);
            for (line, run) in lines.zip(rounded.as_chunks::<{ 2 * RUN_PAIRS }>().0) {
                line[row] = bytemuck::cast(*run);
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_tile<const ROWS: usize, const PANELS: usize>(tile: Tile) {
        let (streams, mut upcoming) = (ROWS == 1 && tile.is_alone, tile.upcoming);
        for first in (0..tile.pairs).step_by(SPAN_PAIRS) {
            let input = tile.input.add(ROWS * Self::input_words(first));
            let scales = tile.weights.add(Self::panel_words(first - first % GROUP_PAIRS));
            let lines = scales.add((1 + first % GROUP_PAIRS) * LANES);
            let (mut sums, mut weights) = ([[S::splat(0.0); PANELS]; ROWS], [S::splat(0.0); PANELS]);
            for run in 0..SPAN_PAIRS.min(tile.pairs - first).div_ceil(RUN_PAIRS) {
                let inputs = input.add(HEAD * ROWS + run * ROWS * RUN_PAIRS);
                // At their end, a lone row's streams go on with the upcoming panels.
                let ahead = run * RUN_PAIRS + S::STREAMED_LINES / PANELS;
                let fetched = match (first + ahead).checked_sub(tile.pairs) {
                    Some(past) => tile.upcoming.cast::<u32>().wrapping_add(past * LANES),
                    None => lines.wrapping_add(ahead * LANES),
                };
                if !streams {
                    for _ in 0..PANELS {
                        for panel in 0..GROUP_PANELS {
                            prefetch::<false, _>(upcoming.wrapping_add(4 * panel * tile.panel_stride));
                        }
                        upcoming = upcoming.wrapping_add(tile.upcoming_step);
                    }
                }
                for within in 0..RUN_PAIRS {
                    let pair = run * RUN_PAIRS + within;
                    for panel in 0..PANELS {
                        let line = lines.add(panel * tile.panel_stride + pair * LANES);
                        if streams {
                            prefetch::<true, _>(fetched.wrapping_add(panel * tile.panel_stride + within * LANES));
                        }
                        weights[panel] = S::load(line.cast());
                    }
                    for row in 0..ROWS {
                        let input = inputs.add(row * RUN_PAIRS + within).read();
                        for panel in 0..PANELS {
                            sums[row][panel] = S::dot_integers(weights[panel], input, sums[row][panel]);
                        }
                    }
                }
            }
            let (earlier, out) = tile.rows(first);
            add_scaled::<S, ROWS, PANELS>(&sums, input, scales, tile.panel_stride, earlier, out);
        }
    }
}
