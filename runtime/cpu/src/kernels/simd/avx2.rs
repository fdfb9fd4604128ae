//! AVX2 with FMA and F16C: sixteen lanes are two registers.

use std::arch::x86_64::*;

use half::f16;

use super::Simd;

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
