//! Sixteen F32 lanes, on every instruction set.
// The implementations are nothing but intrinsics, under the one contract that the trait states.
#![allow(unsafe_op_in_unsafe_fn)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
use half::f16;
pub use portable::Portable;

pub const LANES: usize = 16;
/// A series for `2^x` from 0 to 1, with the highest power first.
const EXP2_SERIES: [f32; 4] = [0.077_067_04, 0.227_645, 0.695_116_8, 1.0];
const LEAST_EXPONENT: f32 = (f32::MIN_EXP - 1) as f32;

/// Every function needs the implementation's CPU features, and a pointer needs [`LANES`] values.
pub trait Simd {
    type Vector: Copy;

    /// Vectors that a kernel can keep in registers, beside one broadcast value.
    const REGISTERS: usize;
    /// The most queries in a tile of attention, up to 6.
    const ATTENTION_ROWS: usize = if Self::REGISTERS > 6 { 6 } else { Self::REGISTERS - 1 };
    /// Whether a multiplication and an addition are one instruction.
    const FUSES: bool = true;
    /// The cache lines that a lone row asks for ahead of their use, in all its panels together.
    const STREAMED_LINES: usize = 64;
    /// Whether projections round their input to BF16 and use [`Self::dot_pairs`], as attention then does for its values.
    const BF16_INPUT: bool = false;

    unsafe fn splat(value: f32) -> Self::Vector;
    unsafe fn load(from: *const f32) -> Self::Vector;
    unsafe fn load_f16(from: *const f16) -> Self::Vector;
    /// The BF16 value in the low half of each word.
    unsafe fn load_even(from: *const u32) -> Self::Vector;
    /// The BF16 value in the high half of each word.
    unsafe fn load_odd(from: *const u32) -> Self::Vector;
    unsafe fn store(to: *mut f32, vector: Self::Vector);
    /// `sum + a * b`.
    unsafe fn multiply_add(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    // In these three a lane holds one 32-bit integer, or two of 16 bits.

    /// Widens two bytes for each lane.
    unsafe fn load_bytes(from: *const i8) -> Self::Vector;
    /// Adds to each lane the dot product of its pair in `weights` with the pair `input`.
    unsafe fn dot_integers(weights: Self::Vector, input: u32, sum: Self::Vector) -> Self::Vector;
    unsafe fn from_integers(vector: Self::Vector) -> Self::Vector;

    /// To the nearest BF16, ties to even.
    #[inline(always)]
    unsafe fn round(values: [f32; LANES]) -> [u16; LANES] {
        values.map(f32::to_bits).map(|bits| (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }

    /// Adds to each lane the dot product of its BF16 pair in `weights` with the pair `input`, odd
    /// halves first, as `VDPBF16PS` does.
    #[inline(always)]
    unsafe fn dot_pairs(weights: Self::Vector, input: u32, sum: Self::Vector) -> Self::Vector {
        let words = (&raw const weights).cast();
        let sum = Self::multiply_add(Self::load_odd(words), Self::splat(f32::from_bits(input & 0xffff_0000)), sum);
        Self::multiply_add(Self::load_even(words), Self::splat(f32::from_bits(input << 16)), sum)
    }
}

/// More for lanes that hold one 32-bit integer or two of 16 bits, under the same contract. All sums wrap round.
pub trait Integers: Simd {
    unsafe fn splat_word(word: u32) -> Self::Vector;
    /// Adds to each lane the dot product of its pairs in `a` and `b`.
    unsafe fn dot(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// Adds the dot product of `a + y` and `b + x`, where `x` and `y` are the two pairs at `inputs`.
    #[inline(always)]
    unsafe fn dot_duo([a, b]: [Self::Vector; 2], inputs: *const u32, sum: Self::Vector) -> Self::Vector {
        let (x, y) = (Self::splat_word(inputs.read()), Self::splat_word(inputs.add(1).read()));
        Self::dot(Self::add_halves(a, y), Self::add_halves(b, x), sum)
    }
    /// The low half of each lane, first those of `a`.
    unsafe fn low_halves(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn add_halves(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn subtract_words(from: Self::Vector, part: Self::Vector) -> Self::Vector;
    /// The lanes whose bit is set, and zeros for the others.
    unsafe fn keep(vector: Self::Vector, lanes: u16) -> Self::Vector;

    // The rest take F32 lanes.

    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn multiply(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Of their sizes, where what is no number counts as the largest.
    unsafe fn larger(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Of sizes.
    unsafe fn largest_lane(vector: Self::Vector) -> f32;
    unsafe fn sum_lanes(vector: Self::Vector) -> f32;
    /// As [`Simd::round`], first those of `a`.
    #[inline(always)]
    unsafe fn round_both(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let mut lanes = [[0.0; LANES]; 2];
        Self::store(lanes[0].as_mut_ptr(), a);
        Self::store(lanes[1].as_mut_ptr(), b);
        Self::load(bytemuck::cast::<_, [f32; LANES]>([Self::round(lanes[0]), Self::round(lanes[1])]).as_ptr())
    }
    /// `2^x` to about one part in 10,000, but no less than the least normal number.
    unsafe fn rough_exp2(x: Self::Vector) -> Self::Vector;
}

/// More for a set with 32 registers, whose dot product is one instruction.
pub trait Vnni: Integers {
    /// Whether projections trade multiplications for additions, by [Winograd's product](super::winograd). Those without BF16
    /// have no adders to spare.
    const TRADES: bool = Self::BF16_INPUT;

    /// Each lane gets the one after it, and the last the first of `after`.
    unsafe fn next_lanes(vector: Self::Vector, after: Self::Vector) -> Self::Vector;
    unsafe fn mask(vector: Self::Vector, bits: Self::Vector) -> Self::Vector;
    /// [Joins](super::join) each two bytes, which have been widened.
    unsafe fn join(upper: Self::Vector, lower: Self::Vector) -> Self::Vector;
}

/// `sum + a * b`, for loops that the compiler vectorises.
#[inline(always)]
pub fn multiply_add<S: Simd>(a: f32, b: f32, sum: f32) -> f32 {
    if S::FUSES { a.mul_add(b, sum) } else { a * b + sum }
}

/// Hints that a line will soon be read, into the first cache or only the second. Any address is fine.
#[inline(always)]
pub fn prefetch<const FIRST_LEVEL: bool, T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has the instruction.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if FIRST_LEVEL {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Hints that a line will soon be written, so that other cores give it up. Any address is fine.
#[inline(always)]
pub fn prefetch_to_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and an x86-64 CPU without the instruction passes over it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Runs `$body` with the constant `$name` set to the run-time value `$count`, which is at most the
/// constant `$limit`. Larger counts generate no code.
macro_rules! with_constant {
    ($name:ident = $count:expr, up to $limit:expr, in [$($value:literal)*], $body:expr) => {
        match $count {
            $($value if const { $value <= $limit } => {
                const $name: usize = $value;
                $body
            })*
            count => unreachable!("a tile of {count} rows"),
        }
    };
}
pub(super) use with_constant;

/// A loop whose body is too long for the compiler to unroll, which would leave the sums in memory.
macro_rules! unrolled {
    ($name:ident < $count:expr, in [$($value:literal)*], $body:expr) => {
        $(if $value < $count {
            let $name: usize = $value;
            $body
        })*
    };
}
pub(super) use unrolled;

/// How many vectors wide a tile of `rows` rows can be: each needs a sum per row, and an operand.
pub const fn tile_width<S: Simd>(rows: usize) -> usize {
    match S::REGISTERS / (rows + 1) {
        4.. => 4,
        2.. => 2,
        _ => 1,
    }
}

/// The most rows that a tile can have, up to `wanted`.
pub const fn tile_height<S: Simd>(wanted: usize) -> usize {
    if S::REGISTERS > wanted { wanted } else { S::REGISTERS - 1 }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    /// # Safety
    /// The CPU must have `S`'s features.
    #[inline(always)]
    unsafe fn check_rough_exp2<S: Integers>() {
        let power = |x: f32| {
            let mut lanes = [0.0; LANES];
            S::store(lanes.as_mut_ptr(), S::rough_exp2(S::splat(x)));
            lanes[3]
        };
        for x in (-12_600..12_700).map(|hundredths| hundredths as f32 / 100.0) {
            assert!((f64::from(power(x)) / f64::from(x).exp2() - 1.0).abs() < 1e-4, "{x}");
        }
        assert_eq!([0.0, -127.0, f32::NEG_INFINITY].map(power), [1.0, f32::MIN_POSITIVE, f32::MIN_POSITIVE]);
        assert!([129.0, f32::INFINITY].map(power) == [f32::INFINITY; 2] && power(f32::NAN).is_nan());
    }

    #[test]
    fn the_rough_power_of_two_is_finer_than_bf16_and_shows_an_overflow() {
        // SAFETY: the portable set needs no features.
        unsafe { check_rough_exp2::<Portable<true>>() };
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the function needs nothing else.
            unsafe { check_rough_exp2::<Avx2>() };
        }
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512dq") {
            // SAFETY: the function needs nothing else.
            unsafe { check_rough_exp2::<Avx512<true>>() };
        }
    }

    /// The bits of each operation on these operands.
    ///
    /// # Safety
    /// The CPU must have `S`'s features.
    #[inline(always)]
    unsafe fn results<S: Integers>(words: &[[u32; LANES]; 3]) -> Vec<[u32; LANES]> {
        let ([a, b, c], mut all) = (words.each_ref().map(|it| S::load(it.as_ptr().cast())), Vec::new());
        for vector in [
            S::dot(a, b, c),
            S::dot_duo([a, b], words[2].as_ptr(), c),
            S::low_halves(a, b),
            S::add_halves(a, b),
            S::subtract_words(a, b),
            S::keep(a, words[1][0] as u16),
            S::larger(a, b),
            S::splat(S::largest_lane(S::larger(a, b))),
            S::splat(S::sum_lanes(S::load(words[0].map(|word| f32::from(word as i16)).as_ptr()))),
        ] {
            let mut lanes = [0; LANES];
            S::store(lanes.as_mut_ptr().cast(), vector);
            all.push(lanes);
        }
        all
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn integers_have_the_same_bits_in_every_set() {
        let mut rng = rand::rngs::StdRng::seed_from_u64(1);
        for words in (0..200).map(|_| rng.random()).chain([[[0x8000_8000; LANES]; 3]]) {
            // SAFETY: each set's features are detected first.
            unsafe {
                let want = results::<Portable<false>>(&words);
                assert!(!is_x86_feature_detected!("avx2") || results::<Avx2>(&words) == want);
                assert!(!is_x86_feature_detected!("avx512vnni") || results::<Avx512<false, true>>(&words) == want);
            }
        }
    }
}
