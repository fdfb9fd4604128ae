//! Rows of input as whole numbers, with their sums of `xy`.

use super::{HEAD_WORDS, SPAN_WORDS};
use crate::kernels::int8::ROUNDING;
use crate::kernels::int16::{LARGEST_ADDEND, SPAN, SPAN_PAIRS, input_factor};
use crate::kernels::simd::{LANES, Vnni};

/// A factor takes a long chain of steps, so several are found side by side.
const SPANS_AT_ONCE: usize = 8;

/// All ones for the first pair of each trio in so many pairs.
const fn firsts(pairs: usize) -> [u32; SPAN_PAIRS] {
    let (mut mask, mut pair) = ([0; SPAN_PAIRS], 0);
    while pair + 3 <= pairs {
        (mask[pair], pair) = (u32::MAX, pair + 3);
    }
    mask
}

/// Of the first values.
#[inline(always)]
unsafe fn fixed_line<S: Vnni>(values: &[f32], factor: f32) -> S::Vector {
    let (low, high) = values[..2 * LANES].split_at(LANES);
    let low = S::multiply_add(S::load(low.as_ptr()), S::splat(factor), S::splat(ROUNDING));
    S::low_halves(low, S::multiply_add(S::load(high.as_ptr()), S::splat(factor), S::splat(ROUNDING)))
}

/// It reads nothing that it has written, since a store may wait for another core to give up its line.
#[inline(always)]
unsafe fn pack_span<S: Vnni>(
    values: &[f32; SPAN],
    factor: f32,
    firsts: &[u32; SPAN_PAIRS],
    [row, rows]: [usize; 2],
    out: &mut [u32],
) {
    let (head, all) = out.split_at_mut(HEAD_WORDS * rows);
    let own = &mut all.as_chunks_mut::<SPAN_PAIRS>().0[row];
    let (mut current, mut sums, mut lanes) = (fixed_line::<S>(values, factor), S::splat(0.0), [0u32; LANES]);
    for pair in (0..SPAN_PAIRS).step_by(LANES) {
        let after =
            if pair + LANES < SPAN_PAIRS { fixed_line::<S>(&values[2 * (pair + LANES)..], factor) } else { current };
        S::store(own[pair..].as_mut_ptr().cast(), current);
        if S::TRADES {
            sums =
                S::dot(S::mask(current, S::load(firsts[pair..].as_ptr().cast())), S::next_lanes(current, after), sums);
        }
        current = after;
    }
    S::store(lanes.as_mut_ptr().cast(), sums);
    (head[row], head[rows + row]) = (factor.recip().to_bits(), lanes.into_iter().fold(0, u32::wrapping_sub));
}

#[inline(always)]
pub unsafe fn pack_row<S: Vnni>(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
    let ((whole, rest), mut spans) = (values.as_chunks::<SPAN>(), out.chunks_mut(rows * SPAN_WORDS));
    // Whole spans have code of their own, without loops.
    for some in whole.chunks(SPANS_AT_ONCE) {
        let mut factors = [0.0; SPANS_AT_ONCE];
        for (factor, values) in factors.iter_mut().zip(some) {
            *factor = input_factor::<S>(values, LARGEST_ADDEND);
        }
        for ((values, factor), out) in some.iter().zip(factors).zip(&mut spans) {
            pack_span::<S>(values, factor, &const { firsts(SPAN_PAIRS) }, [row, rows], out);
        }
    }
    if !rest.is_empty() {
        let out = spans.next().expect("a tile has room for its rows");
        let (factor, mut padded) = (input_factor::<S>(rest, LARGEST_ADDEND), [0.0; SPAN]);
        padded[..rest.len()].copy_from_slice(rest);
        pack_span::<S>(&padded, factor, &firsts(rest.len() / 2), [row, rows], out);
    }
}
