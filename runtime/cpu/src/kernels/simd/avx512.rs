//! AVX-512, with or without its dot products for BF16 and for integers. Every CPU with the first has the second too.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::f16;

use super::{EXP2_SERIES, Integers, LANES, LEAST_EXPONENT, Simd, Vnni};
use crate::kernels::winograd::LOWER_BITS;

pub struct Avx512<const BF16: bool, const VNNI: bool = BF16>;

impl<const BF16: bool, const VNNI: bool> Simd for Avx512<BF16, VNNI> {
    type Vector = __m512;

    const REGISTERS: usize = 30;
    const BF16_INPUT: bool = BF16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> __m512 {
        _mm512_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> __m512 {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> __m512 {
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_even(from: *const u32) -> __m512 {
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_loadu_si512(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_odd(from: *const u32) -> __m512 {
        _mm512_castsi512_ps(_mm512_and_si512(_mm512_loadu_si512(from.cast()), _mm512_set1_epi32(-1 << 16)))
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, vector: __m512) {
        _mm512_storeu_ps(to, vector);
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m512, b: __m512, sum: __m512) -> __m512 {
        _mm512_fmadd_ps(a, b, sum)
    }

    #[inline(always)]
    unsafe fn round(values: [f32; LANES]) -> [u16; LANES] {
        assert!(BF16, "the set cannot round to BF16");
        transmute::<__m256bh, [u16; LANES]>(_mm512_cvtneps_pbh(Self::load(values.as_ptr())))
    }

    #[inline(always)]
    unsafe fn dot_pairs(weights: __m512, input: u32, sum: __m512) -> __m512 {
        assert!(BF16, "the set has no BF16 dot product");
        let input = _mm512_set1_epi32(input.cast_signed());
        _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(weights), transmute::<__m512i, __m512bh>(input))
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const i8) -> __m512 {
        _mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())))
    }

    #[inline(always)]
    unsafe fn dot_integers(weights: __m512, input: u32, sum: __m512) -> __m512 {
        let input = _mm512_set1_epi32(input.cast_signed());
        if VNNI {
            return dot(weights, _mm512_castsi512_ps(input), sum);
        }
        let products = _mm512_madd_epi16(_mm512_castps_si512(weights), input);
        _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), products))
    }

    #[inline(always)]
    unsafe fn from_integers(vector: __m512) -> __m512 {
        _mm512_cvtepi32_ps(_mm512_castps_si512(vector))
    }
}

impl<const BF16: bool> Integers for Avx512<BF16, true> {
    #[inline(always)]
    unsafe fn splat_word(word: u32) -> __m512 {
        _mm512_castsi512_ps(_mm512_set1_epi32(word.cast_signed()))
    }

    #[inline(always)]
    unsafe fn dot(a: __m512, b: __m512, sum: __m512) -> __m512 {
        dot(a, b, sum)
    }

    #[inline(always)]
    unsafe fn low_halves(a: __m512, b: __m512) -> __m512 {
        let evens = transmute::<[u16; 2 * LANES], __m512i>(std::array::from_fn(|half| 2 * half as u16));
        _mm512_castsi512_ps(_mm512_permutex2var_epi16(_mm512_castps_si512(a), evens, _mm512_castps_si512(b)))
    }

    #[inline(always)]
    unsafe fn add_halves(a: __m512, b: __m512) -> __m512 {
        _mm512_castsi512_ps(_mm512_add_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b)))
    }

    #[inline(always)]
    unsafe fn subtract_words(from: __m512, part: __m512) -> __m512 {
        _mm512_castsi512_ps(_mm512_sub_epi32(_mm512_castps_si512(from), _mm512_castps_si512(part)))
    }

    #[inline(always)]
    unsafe fn keep(vector: __m512, lanes: u16) -> __m512 {
        _mm512_maskz_mov_ps(lanes, vector)
    }

    #[inline(always)]
    unsafe fn add(a: __m512, b: __m512) -> __m512 {
        _mm512_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn multiply(a: __m512, b: __m512) -> __m512 {
        _mm512_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn larger(a: __m512, b: __m512) -> __m512 {
        let (a, b) = (_mm512_castps_si512(_mm512_abs_ps(a)), _mm512_castps_si512(_mm512_abs_ps(b)));
        _mm512_castsi512_ps(_mm512_max_epu32(a, b))
    }

    #[inline(always)]
    unsafe fn largest_lane(vector: __m512) -> f32 {
        f32::from_bits(_mm512_reduce_max_epu32(_mm512_castps_si512(vector)))
    }

    #[inline(always)]
    unsafe fn sum_lanes(vector: __m512) -> f32 {
        _mm512_reduce_add_ps(vector)
    }

    #[inline(always)]
    unsafe fn round_both(a: __m512, b: __m512) -> __m512 {
        assert!(BF16, "the set cannot round to BF16");
        transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(b, a))
    }

    #[inline(always)]
    unsafe fn rough_exp2(x: __m512) -> __m512 {
        // In this order, what is no number stays so.
        let x = _mm512_max_ps(Self::splat(LEAST_EXPONENT), x);
        let fraction = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
        let mut series = Self::splat(EXP2_SERIES[0]);
        for coefficient in &EXP2_SERIES[1..] {
            series = Self::multiply_add(series, fraction, Self::splat(*coefficient));
        }
        _mm512_scalef_ps(series, x)
    }
}

impl<const BF16: bool> Vnni for Avx512<BF16, true> {
    #[inline(always)]
    unsafe fn next_lanes(vector: __m512, after: __m512) -> __m512 {
        _mm512_castsi512_ps(_mm512_alignr_epi32::<1>(_mm512_castps_si512(after), _mm512_castps_si512(vector)))
    }

    #[inline(always)]
    unsafe fn mask(vector: __m512, bits: __m512) -> __m512 {
        _mm512_and_ps(vector, bits)
    }

    #[inline(always)]
    unsafe fn join(upper: __m512, lower: __m512) -> __m512 {
        Self::add_halves(_mm512_castsi512_ps(_mm512_slli_epi16::<LOWER_BITS>(_mm512_castps_si512(upper))), lower)
    }
}

/// In assembly, so that a tile's products stay in their order. Moved about, they need more registers than there are. The
/// compiler would also split some into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: it touches only its operands, and the function has the instruction's feature.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {sum}, {a}, {b}",
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            sum = inout(zmm_reg) sum,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}
