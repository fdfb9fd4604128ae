//! Loops that do nothing but read, or nothing but multiply, to show the most that a machine can.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::hint::black_box;

use rouse_backend::Format;

use super::simd::{LANES, Simd, prefetch, tile_height};

const MAX_CHAINS: usize = 16;

/// Reads `values` as this many streams at once, and asks for the line so far `ahead` in each, unless that is 0.
pub fn read(values: &[f32], streams: usize, ahead: usize) {
    let lines = values.len() / LANES / streams;
    for line in 0..lines {
        for stream in 0..streams {
            let at = (stream * lines + line) * LANES;
            if ahead > 0 {
                prefetch::<true, _>(values.as_ptr().wrapping_add(at + ahead * LANES));
            }
            // One value brings its whole line.
            black_box(values[at]);
        }
    }
}

/// Returns the operations that it has done, with the instructions that projections in this format use.
///
/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn churn<S: Simd>(format: Format, rounds: usize) -> usize {
    if format == Format::Int16 { churn_integers::<S>(rounds) } else { churn_floats::<S>(rounds) }
}

/// A set that computes in Int16 has its product in assembly, so no compiler multiplies only once.
#[inline(always)]
unsafe fn churn_integers<S: Simd>(rounds: usize) -> usize {
    let chains = const { tile_height::<S>(MAX_CHAINS) };
    let (weights, input, mut sums) = (S::splat(black_box(0.5)), black_box(0x0003_0005), [S::splat(0.0); MAX_CHAINS]);
    for _ in 0..rounds {
        for chain in 0..chains {
            sums[chain] = S::dot_integers(weights, input, sums[chain]);
        }
    }
    black_box(sums);
    rounds * chains * LANES * 4
}

#[inline(always)]
unsafe fn churn_floats<S: Simd>(rounds: usize) -> usize {
    let chains = const { if S::REGISTERS < MAX_CHAINS { S::REGISTERS } else { MAX_CHAINS } };
    let (factor, mut sums) = (S::splat(black_box(0.5)), [S::splat(0.0); MAX_CHAINS]);
    for chain in 0..chains {
        sums[chain] = S::splat(black_box(1.0));
    }
    for _ in 0..rounds {
        for chain in 0..chains {
            sums[chain] = if S::BF16_INPUT {
                S::dot_pairs(factor, 0x3f00_3f00, sums[chain])
            } else {
                S::multiply_add(sums[chain], factor, factor)
            };
        }
    }
    black_box(sums);
    rounds * chains * LANES * if S::BF16_INPUT { 4 } else { 2 }
}
