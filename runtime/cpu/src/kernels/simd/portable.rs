//! Plain arrays, which the compiler turns into NEON on Arm and SSE2 on x86-64.

use std::array::from_fn;

use half::f16;

use super::{EXP2_SERIES, Integers, LANES, LEAST_EXPONENT, Simd, Vnni};
use crate::kernels::winograd::LOWER_BITS;

/// With `BF16` or `VNNI`, it takes the path of that dot product and emulates its instruction.
pub struct Portable<const BF16: bool, const VNNI: bool = BF16>;

const IS_ARM: bool = cfg!(target_arch = "aarch64");

/// Exact for finite values, and without branches so that it vectorises.
#[inline(always)]
fn widen(value: f16) -> f32 {
    const EXPONENT_SHIFT: f32 = f32::from_bits((127 + 127 - 15) << 23);
    let bits = u32::from(value.to_bits());
    f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * EXPONENT_SHIFT
}

impl<const BF16: bool, const VNNI: bool> Simd for Portable<BF16, VNNI> {
    type Vector = [f32; LANES];

    // The emulation has the tile shapes of the set that it stands for.
    const REGISTERS: usize = match (VNNI, IS_ARM) {
        (true, _) => 30,
        (_, true) => 7,
        _ => 3,
    };
    // Without hardware for it, a fused multiply-add is a slow library call.
    const FUSES: bool = IS_ARM;
    const BF16_INPUT: bool = BF16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> [f32; LANES] {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> [f32; LANES] {
        from.cast::<[f32; LANES]>().read()
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> [f32; LANES] {
        from_fn(|lane| widen(from.add(lane).read()))
    }

    #[inline(always)]
    unsafe fn load_even(from: *const u32) -> [f32; LANES] {
        from_fn(|lane| f32::from_bits(from.add(lane).read() << 16))
    }

    #[inline(always)]
    unsafe fn load_odd(from: *const u32) -> [f32; LANES] {
        from_fn(|lane| f32::from_bits(from.add(lane).read() & 0xffff_0000))
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, vector: [f32; LANES]) {
        to.cast::<[f32; LANES]>().write(vector);
    }

    #[inline(always)]
    unsafe fn multiply_add(a: [f32; LANES], b: [f32; LANES], sum: [f32; LANES]) -> [f32; LANES] {
        from_fn(|lane| super::multiply_add::<Self>(a[lane], b[lane], sum[lane]))
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const i8) -> [f32; LANES] {
        bytemuck::cast(from.cast::<[i8; 2 * LANES]>().read().map(i16::from))
    }

    #[inline(always)]
    unsafe fn dot_integers(weights: [f32; LANES], input: u32, sum: [f32; LANES]) -> [f32; LANES] {
        Self::dot(weights, Self::splat_word(input), sum)
    }

    #[inline(always)]
    unsafe fn from_integers(vector: [f32; LANES]) -> [f32; LANES] {
        vector.map(|lane| lane.to_bits().cast_signed() as f32)
    }
}

impl<const BF16: bool, const VNNI: bool> Integers for Portable<BF16, VNNI> {
    #[inline(always)]
    unsafe fn splat_word(word: u32) -> [f32; LANES] {
        bytemuck::cast([word; LANES])
    }

    #[inline(always)]
    unsafe fn dot(a: [f32; LANES], b: [f32; LANES], sum: [f32; LANES]) -> [f32; LANES] {
        let ([a, b], sum): ([[[i16; 2]; LANES]; 2], [i32; LANES]) = (bytemuck::cast([a, b]), bytemuck::cast(sum));
        let term = |lane: usize, half: usize| i32::from(a[lane][half]) * i32::from(b[lane][half]);
        bytemuck::cast(from_fn::<_, LANES, _>(|lane| sum[lane].wrapping_add(term(lane, 0)).wrapping_add(term(lane, 1))))
    }

    #[inline(always)]
    unsafe fn low_halves(a: [f32; LANES], b: [f32; LANES]) -> [f32; LANES] {
        bytemuck::cast([a, b].map(|lanes| lanes.map(|lane| lane.to_bits() as u16)))
    }

    #[inline(always)]
    unsafe fn add_halves(a: [f32; LANES], b: [f32; LANES]) -> [f32; LANES] {
        let [a, b]: [[i16; 2 * LANES]; 2] = bytemuck::cast([a, b]);
        bytemuck::cast(from_fn::<_, { 2 * LANES }, _>(|half| a[half].wrapping_add(b[half])))
    }

    #[inline(always)]
    unsafe fn subtract_words(from: [f32; LANES], part: [f32; LANES]) -> [f32; LANES] {
        from_fn(|lane| f32::from_bits(from[lane].to_bits().wrapping_sub(part[lane].to_bits())))
    }

    #[inline(always)]
    unsafe fn keep(vector: [f32; LANES], lanes: u16) -> [f32; LANES] {
        from_fn(|lane| if lanes >> lane & 1 == 1 { vector[lane] } else { 0.0 })
    }

    #[inline(always)]
    unsafe fn add(a: [f32; LANES], b: [f32; LANES]) -> [f32; LANES] {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    unsafe fn multiply(a: [f32; LANES], b: [f32; LANES]) -> [f32; LANES] {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    unsafe fn larger(a: [f32; LANES], b: [f32; LANES]) -> [f32; LANES] {
        from_fn(|lane| f32::from_bits(a[lane].abs().to_bits().max(b[lane].abs().to_bits())))
    }

    #[inline(always)]
    unsafe fn largest_lane(vector: [f32; LANES]) -> f32 {
        f32::from_bits(vector.map(f32::to_bits).into_iter().fold(0, u32::max))
    }

    #[inline(always)]
    unsafe fn sum_lanes(vector: [f32; LANES]) -> f32 {
        vector.into_iter().sum()
    }

    #[inline(always)]
    unsafe fn rough_exp2(x: [f32; LANES]) -> [f32; LANES] {
        x.map(|x| x.clamp(LEAST_EXPONENT, f32::MAX)).map(|x| {
            EXP2_SERIES.into_iter().fold(0.0, |series, coefficient| series * (x - x.floor()) + coefficient)
                * x.floor().exp2()
        })
    }
}

impl<const BF16: bool> Vnni for Portable<BF16, true> {
    #[inline(always)]
    unsafe fn next_lanes(vector: [f32; LANES], after: [f32; LANES]) -> [f32; LANES] {
        from_fn(|lane| *vector.get(lane + 1).unwrap_or(&after[0]))
    }

    #[inline(always)]
    unsafe fn mask(vector: [f32; LANES], bits: [f32; LANES]) -> [f32; LANES] {
        from_fn(|lane| f32::from_bits(vector[lane].to_bits() & bits[lane].to_bits()))
    }

    #[inline(always)]
    unsafe fn join(upper: [f32; LANES], lower: [f32; LANES]) -> [f32; LANES] {
        Self::add_halves(bytemuck::cast(bytemuck::cast::<_, [i16; 2 * LANES]>(upper).map(|it| it << LOWER_BITS)), lower)
    }
}
