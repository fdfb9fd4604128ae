//! AVX2 with FMA and F16C: sixteen lanes are two registers.

use std::arch::x86_64::*;

use half::f16;

use super::{EXP2_SERIES, Integers, LANES, LEAST_EXPONENT, Simd};
use crate::kernels::int8::ROUNDING;

pub struct Avx2;

impl Simd for Avx2 {
    type Vector = [__m256; 2];

    const REGISTERS: usize = 6;
    // It takes all but one of the 16 registers, and a task's queries are whole tiles.
    const ATTENTION_ROWS: usize = 6;
    // With more, Zen 3 reads a tenth slower.
    const STREAMED_LINES: usize = 24;

    #[inline(always)]
    unsafe fn splat(value: f32) -> [__m256; 2] {
        [_mm256_set1_ps(value); 2]
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> [__m256; 2] {
        [_mm256_loadu_ps(from), _mm256_loadu_ps(from.add(8))]
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> [__m256; 2] {
        [_mm256_cvtph_ps(_mm_loadu_si128(from.cast())), _mm256_cvtph_ps(_mm_loadu_si128(from.add(8).cast()))]
    }

    #[inline(always)]
    unsafe fn load_even(from: *const u32) -> [__m256; 2] {
        let low = _mm256_slli_epi32::<16>(_mm256_loadu_si256(from.cast()));
        let high = _mm256_slli_epi32::<16>(_mm256_loadu_si256(from.add(8).cast()));
        [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
    }

    #[inline(always)]
    unsafe fn load_odd(from: *const u32) -> [__m256; 2] {
        let mask = _mm256_castsi256_ps(_mm256_set1_epi32(-1 << 16));
        let [low, high] = Self::load(from.cast());
        [_mm256_and_ps(low, mask), _mm256_and_ps(high, mask)]
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, [low, high]: [__m256; 2]) {
        _mm256_storeu_ps(to, low);
        _mm256_storeu_ps(to.add(8), high);
    }

    #[inline(always)]
    unsafe fn multiply_add(a: [__m256; 2], b: [__m256; 2], sum: [__m256; 2]) -> [__m256; 2] {
        [_mm256_fmadd_ps(a[0], b[0], sum[0]), _mm256_fmadd_ps(a[1], b[1], sum[1])]
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const i8) -> [__m256; 2] {
        let low = _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast()));
        let high = _mm256_cvtepi8_epi16(_mm_loadu_si128(from.add(16).cast()));
        [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
    }

    #[inline(always)]
    unsafe fn dot_integers(weights: [__m256; 2], input: u32, sum: [__m256; 2]) -> [__m256; 2] {
        dot_integers(weights, input, sum)
    }

    #[inline(always)]
    unsafe fn from_integers([low, high]: [__m256; 2]) -> [__m256; 2] {
        [_mm256_cvtepi32_ps(_mm256_castps_si256(low)), _mm256_cvtepi32_ps(_mm256_castps_si256(high))]
    }
}

/// Applies an intrinsic to both registers of its operands, which it takes as `floats` or as `words`.
macro_rules! both {
    (floats $intrinsic:expr, $($operand:expr),*) => { [$intrinsic($($operand[0]),*), $intrinsic($($operand[1]),*)] };
    (words $intrinsic:expr, $($operand:expr),*) => {[
        _mm256_castsi256_ps($intrinsic($(_mm256_castps_si256($operand[0])),*)),
        _mm256_castsi256_ps($intrinsic($(_mm256_castps_si256($operand[1])),*)),
    ]};
}

/// Folds the lanes with an intrinsic, as [`both`] takes it.
macro_rules! fold {
    ($kind:ident $intrinsic:expr, $vector:expr) => {{
        let [low, high] = $vector;
        let [all, _] = both!($kind $intrinsic, [low; 2], [high; 2]);
        let [all, _] = both!($kind $intrinsic, [all; 2], [_mm256_permute2f128_ps::<1>(all, all); 2]);
        let [all, _] = both!($kind $intrinsic, [all; 2], [_mm256_permute_ps::<0b01_00_11_10>(all); 2]);
        _mm256_cvtss_f32(both!($kind $intrinsic, [all; 2], [_mm256_movehdup_ps(all); 2])[0])
    }};
}

impl Integers for Avx2 {
    #[inline(always)]
    unsafe fn splat_word(word: u32) -> [__m256; 2] {
        Self::splat(f32::from_bits(word))
    }

    #[inline(always)]
    unsafe fn dot(a: [__m256; 2], b: [__m256; 2], sum: [__m256; 2]) -> [__m256; 2] {
        let products = both!(words _mm256_madd_epi16, a, b);
        both!(words _mm256_add_epi32, sum, products)
    }

    #[inline(always)]
    unsafe fn dot_duo(weights: [[__m256; 2]; 2], inputs: *const u32, sum: [__m256; 2]) -> [__m256; 2] {
        dot_duo(weights, [inputs.read(), inputs.add(1).read()], sum)
    }

    #[inline(always)]
    unsafe fn low_halves(a: [__m256; 2], b: [__m256; 2]) -> [__m256; 2] {
        let low = Self::splat_word(u16::MAX.into());
        let (a, b) = (both!(floats _mm256_and_ps, a, low), both!(floats _mm256_and_ps, b, low));
        let packed = both!(words _mm256_packus_epi32, [a[0], b[0]], [a[1], b[1]]);
        both!(words _mm256_permute4x64_epi64::<0b11_01_10_00>, packed)
    }

    #[inline(always)]
    unsafe fn add_halves(a: [__m256; 2], b: [__m256; 2]) -> [__m256; 2] {
        both!(words _mm256_add_epi16, a, b)
    }

    #[inline(always)]
    unsafe fn subtract_words(from: [__m256; 2], part: [__m256; 2]) -> [__m256; 2] {
        both!(words _mm256_sub_epi32, from, part)
    }

    #[inline(always)]
    unsafe fn keep(vector: [__m256; 2], lanes: u16) -> [__m256; 2] {
        let bits = Self::load(std::array::from_fn::<u32, LANES, _>(|lane| 1 << lane).as_ptr().cast());
        let own = both!(floats _mm256_and_ps, Self::splat_word(lanes.into()), bits);
        let kept = both!(words _mm256_cmpeq_epi32, own, bits);
        both!(floats _mm256_and_ps, vector, kept)
    }

    #[inline(always)]
    unsafe fn add(a: [__m256; 2], b: [__m256; 2]) -> [__m256; 2] {
        both!(floats _mm256_add_ps, a, b)
    }

    #[inline(always)]
    unsafe fn multiply(a: [__m256; 2], b: [__m256; 2]) -> [__m256; 2] {
        both!(floats _mm256_mul_ps, a, b)
    }

    #[inline(always)]
    unsafe fn larger(a: [__m256; 2], b: [__m256; 2]) -> [__m256; 2] {
        let sign = Self::splat(-0.0);
        let (a, b) = (both!(floats _mm256_andnot_ps, sign, a), both!(floats _mm256_andnot_ps, sign, b));
        both!(words _mm256_max_epu32, a, b)
    }

    #[inline(always)]
    unsafe fn largest_lane(vector: [__m256; 2]) -> f32 {
        fold!(words _mm256_max_epu32, vector)
    }

    #[inline(always)]
    unsafe fn sum_lanes(vector: [__m256; 2]) -> f32 {
        fold!(floats _mm256_add_ps, vector)
    }

    #[inline(always)]
    unsafe fn rough_exp2(x: [__m256; 2]) -> [__m256; 2] {
        // In this order, what is no number stays so. The largest power has the bits of infinity.
        let x = both!(floats _mm256_max_ps, Self::splat(LEAST_EXPONENT), x);
        let x = both!(floats _mm256_min_ps, Self::splat(f32::MAX_EXP as f32), x);
        let whole = both!(floats _mm256_floor_ps, x);
        let (fraction, mut series) = (both!(floats _mm256_sub_ps, x, whole), Self::splat(EXP2_SERIES[0]));
        for coefficient in &EXP2_SERIES[1..] {
            series = Self::multiply_add(series, fraction, Self::splat(*coefficient));
        }
        let exponent = Self::add(whole, Self::splat(ROUNDING + (f32::MAX_EXP - 1) as f32));
        Self::multiply(series, both!(words _mm256_slli_epi32::<{ f32::MANTISSA_DIGITS as i32 - 1 }>, exponent))
    }
}

/// In assembly, in the order that Zen 3 spreads best over its units.
#[inline]
#[target_feature(enable = "avx2")]
fn dot_duo([a, b]: [[__m256; 2]; 2], [x, y]: [u32; 2], [mut low, mut high]: [__m256; 2]) -> [__m256; 2] {
    // SAFETY: it touches only its operands, and the function has the instructions' feature.
    unsafe {
        std::arch::asm!(
            "vpaddw {left}, {y}, {a_low}",
            "vpaddw {y}, {y}, {a_high}",
            "vpaddw {right}, {x}, {b_low}",
            "vpaddw {x}, {x}, {b_high}",
            "vpmaddwd {left}, {left}, {right}",
            "vpmaddwd {y}, {y}, {x}",
            "vpaddd {low}, {low}, {left}",
            "vpaddd {high}, {high}, {y}",
            a_low = in(ymm_reg) a[0],
            a_high = in(ymm_reg) a[1],
            b_low = in(ymm_reg) b[0],
            b_high = in(ymm_reg) b[1],
            y = inout(ymm_reg) _mm256_set1_ps(f32::from_bits(y)) => _,
            x = inout(ymm_reg) _mm256_set1_ps(f32::from_bits(x)) => _,
            left = out(ymm_reg) _,
            right = out(ymm_reg) _,
            low = inout(ymm_reg) low,
            high = inout(ymm_reg) high,
            options(nostack, preserves_flags),
        );
    }
    [low, high]
}

/// In assembly, since the compiler regroups integer sums and loads ahead until they no longer fit in the registers.
#[inline]
#[target_feature(enable = "avx2")]
fn dot_integers(weights: [__m256; 2], input: u32, [mut low, mut high]: [__m256; 2]) -> [__m256; 2] {
    // SAFETY: it touches only its operands, and the function has the instructions' feature.
    unsafe {
        std::arch::asm!(
            "vpmaddwd {product}, {input}, {first}",
            "vpmaddwd {input}, {input}, {second}",
            "vpaddd {low}, {low}, {product}",
            "vpaddd {high}, {high}, {input}",
            first = in(ymm_reg) weights[0],
            second = in(ymm_reg) weights[1],
            input = inout(ymm_reg) _mm256_set1_ps(f32::from_bits(input)) => _,
            product = out(ymm_reg) _,
            low = inout(ymm_reg) low,
            high = inout(ymm_reg) high,
            options(nostack, preserves_flags),
        );
    }
    [low, high]
}
