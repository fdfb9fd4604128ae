//! Loops that do nothing but read, or nothing but multiply, to show the most that a machine can.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::hint::black_box;

use super::simd::{LANES, Simd, prefetch};

/// Several streams keep more reads on their way than one.
const STREAMS: usize = 4;
const PREFETCH_LINES: usize = 16;
const MAX_CHAINS: usize = 16;

/// # Safety
/// The CPU must have `S`'s features.
#[inline(always)]
pub unsafe fn read<S: Simd>(values: &[f32]) -> f32 {
    let (lines, mut sums, mut out) = (values.len() / LANES / STREAMS, [S::splat(0.0); STREAMS], [0.0; LANES]);
    for line in 0..lines {
        for stream in 0..STREAMS {
            let at = values.as_ptr().add((stream * lines + line) * LANES);
            prefetch::<true, _>(at.wrapping_add(PREFETCH_LINES * LANES));
            sums[stream] = S::multiply_add(S::load(at), S::splat(1.0), sums[stream]);
        }
    }
    S::store(out.as_mut_ptr(), black_box(sums)[0]);
    out[0]
}

/// Returns the operations that it has done, with the instruction that BF16 projections use.
///
/// # Safety
/// As for [`read`].
#[inline(always)]
pub unsafe fn churn<S: Simd>(rounds: usize) -> usize {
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
