//! Keys and queries as 16-bit integers, whose products are twice as fast as those of F32. Each is scaled by its Euclidean
//! length, so that a score adds up exactly in 32 bits. No value is more than half of that, so that two have a sum in 16.
//!
//! A key has no more room than in F16. So its scale is a power of two, whose exponent lies in the low bits of its first two
//! values.

use crate::kernels::int8::{ROUNDING, round};
use crate::kernels::simd::{Integers, LANES};

/// The greatest length, which leaves room for rounding and for the exponent.
const LENGTH: f32 = 32_700.0;
/// Of the exponent, in the first value and in the second.
const FIRST_BITS: u32 = 3;
const SECOND_BITS: u32 = 2;
/// The exponent of a key that has a value which is no number.
const BROKEN: u32 = (1 << (FIRST_BITS + SECOND_BITS)) - 1;
/// What the exponent 0 stands for. The scales then reach as far as F16 does, at both ends.
const LEAST_POWER: i32 = -24;
const LEAST_SCALE: f32 = 1.0 / (1 << -LEAST_POWER) as f32;
const EXPONENT_SHIFT: u32 = f32::MANTISSA_DIGITS - 1;
/// Large enough to divide by.
const LEAST_QUERY: f32 = 1e-15;

#[derive(Clone, Copy, Default)]
pub struct Extent {
    squares: f32,
    largest: f32,
}

impl Extent {
    /// Of whole vectors, with their dot product with `other`.
    #[inline(always)]
    pub unsafe fn of<S: Integers>(values: &[f32], other: &[f32]) -> (Self, f32) {
        let [mut squares, mut sizes, mut products] = [S::splat(0.0); 3];
        for (values, other) in values.chunks_exact(LANES).zip(other.chunks_exact(LANES)) {
            let values = S::load(values.as_ptr());
            (squares, sizes) = (S::multiply_add(values, values, squares), S::larger(sizes, values));
            products = S::multiply_add(values, S::load(other.as_ptr()), products);
        }
        (Self { squares: S::sum_lanes(squares), largest: S::largest_lane(sizes) }, S::sum_lanes(products))
    }

    /// The length, or twice the largest value if that is more.
    #[inline(always)]
    fn get(self) -> f32 {
        f32::from_bits(self.squares.sqrt().abs().to_bits().max((2.0 * self.largest).to_bits()))
    }
}

#[inline(always)]
unsafe fn fixed<S: Integers>(vector: &[f32; LANES], factor: f32) -> [u32; LANES / 2] {
    let (whole, mut words) =
        (S::multiply_add(S::load(vector.as_ptr()), S::splat(factor), S::splat(ROUNDING)), [[0; _]; 2]);
    S::store(words.as_mut_ptr().cast(), S::low_halves(whole, whole));
    words[0]
}

/// Returns the exponent of the least scale that is `needed`.
#[inline(always)]
unsafe fn fix<S: Integers>(given: &[f32], needed: f32, out: &mut [i16]) -> u32 {
    let exponent = needed.to_bits().saturating_sub(LEAST_SCALE.to_bits()).div_ceil(1 << EXPONENT_SHIFT).min(BROKEN);
    let factor = scale(exponent).recip();
    for (out, vector) in out.as_chunks_mut::<LANES>().0.iter_mut().zip(given.as_chunks().0) {
        *out = bytemuck::cast(fixed::<S>(vector, factor));
    }
    exponent
}

/// Rounds the first two values again, to the nearest whose low bits spell `exponent`.
#[inline(always)]
fn hide(exponent: u32, key: &[f32], factor: f32, out: &mut [i16]) {
    let nearest = |value: f32, bits: u32, low: u32| {
        let (unit, low) = ((1 << bits) as f32, (low % (1 << bits)) as i16);
        round((value * factor - f32::from(low)) / unit) << bits | low
    };
    out[0] = nearest(key[0], FIRST_BITS, exponent);
    out[1] = nearest(key[1], SECOND_BITS, exponent >> FIRST_BITS);
}

#[inline(always)]
fn hidden(pair: u32) -> u32 {
    (pair % (1 << FIRST_BITS)) | (((pair >> 16) % (1 << SECOND_BITS)) << FIRST_BITS)
}

/// Its values must be within F16's range. Returns what it has multiplied them by.
#[inline(always)]
pub unsafe fn fix_key<S: Integers>(key: &[f32], out: &mut [i16]) -> f32 {
    let exponent = fix::<S>(key, Extent::of::<S>(key, key).0.get() / LENGTH, out);
    let factor = scale(exponent).recip();
    hide(exponent, key, factor, out);
    factor
}

/// The value is scaled by its largest part. Its exponent goes in the key's second pair, where weights are found.
#[inline(always)]
pub unsafe fn fix_key_and_value<S: Integers>([key, value]: [&[f32]; 2], [key_out, value_out]: [&mut [i16]; 2]) {
    let exponent = fix::<S>(value, Extent::of::<S>(value, value).0.largest / LENGTH, value_out);
    hide(exponent, &key[2..], fix_key::<S>(key, key_out), &mut key_out[2..]);
}

#[inline(always)]
fn scale(exponent: u32) -> f32 {
    if exponent == BROKEN { f32::NAN } else { f32::from_bits(LEAST_SCALE.to_bits() + (exponent << EXPONENT_SHIFT)) }
}

/// Of the keys whose first pairs these are.
#[inline(always)]
pub fn key_scales(pairs: [u32; LANES]) -> [f32; LANES] {
    let mut scales = [0.0; LANES];
    for (out, pair) in scales.iter_mut().zip(pairs) {
        *out = scale(hidden(pair));
    }
    scales
}

/// The logarithms of the values' scales, from the second pairs of their keys. Then their inverses, which are always numbers.
#[inline(always)]
pub fn value_scales(pairs: [u32; LANES]) -> [[f32; LANES]; 2] {
    let [mut logarithms, mut inverses] = [[0.0; LANES]; 2];
    for lane in 0..LANES {
        let exponent = hidden(pairs[lane]);
        logarithms[lane] = if exponent == BROKEN { f32::NAN } else { (exponent.cast_signed() + LEAST_POWER) as f32 };
        inverses[lane] = f32::from_bits(LEAST_SCALE.recip().to_bits() - (exponent << EXPONENT_SHIFT));
    }
    [logarithms, inverses]
}

/// What a query's integers count.
#[inline(always)]
pub fn query_unit(extent: Extent) -> f32 {
    (extent.get() + LEAST_QUERY) / LENGTH
}

/// Puts each pair of its values, times `factor`, as integers at `place` in a line of its own.
#[inline(always)]
pub unsafe fn fix_query<S: Integers, const WIDTH: usize>(
    query: &[f32],
    factor: f32,
    lines: &mut [[u32; WIDTH]],
    place: usize,
) {
    for (vector, lines) in query.as_chunks().0.iter().zip(lines.as_chunks_mut::<{ LANES / 2 }>().0) {
        lines.iter_mut().zip(fixed::<S>(vector, factor)).for_each(|(line, pair)| line[place] = pair);
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::kernels::simd::Portable;

    /// As the kernel has it, with the sum in 32 bits.
    fn score(query: &[f32], key: &[f32]) -> f64 {
        let (mut pairs, mut fixed) = (vec![[0]; query.len() / 2], vec![0; key.len()]);
        // SAFETY: the portable set needs no features.
        let factor = unsafe {
            fix_key::<Portable<true>>(key, &mut fixed);
            let unit = query_unit(Extent::of::<Portable<true>>(query, key).0);
            fix_query::<Portable<true>, 1>(query, unit.recip(), &mut pairs, 0);
            unit
        };
        let query = bytemuck::cast_slice::<_, i16>(pairs.as_flattened());
        assert!(query.iter().chain(&fixed).all(|value| value.abs() <= i16::MAX / 2));
        let products = query.iter().zip(&fixed).map(|(a, b)| i32::from(*a) * i32::from(*b));
        let sum = products.fold(0, |sum: i32, product| sum.checked_add(product).expect("the sum fits its lane"));
        f64::from(sum) * f64::from(factor) * f64::from(key_scales([bytemuck::cast([fixed[0], fixed[1]]); LANES])[0])
    }

    fn dot(a: &[f32], b: &[f32]) -> f64 {
        a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
    }

    #[test]
    fn a_score_is_right_for_keys_of_any_size_that_f16_has() {
        let mut rng = rand::rngs::StdRng::seed_from_u64(3);
        for (power, length) in (-12..=15).flat_map(|power| [16, 64, 256].map(|length| (power, length))) {
            let mut vector = |size: f32| Vec::from_iter((0..length).map(|_| size * rng.random_range(-1.0..1.0f32)));
            let (key, query) = (vector(2f32.powi(power)), vector(8.0));
            let mut lopsided = key.iter().map(|value| value / 1e3).collect::<Vec<_>>();
            lopsided[power.unsigned_abs() as usize % 3] = 2f32.powi(power) * (LENGTH - 2.0) / 32_768.0;
            // A vector with itself gives the largest sum. The exponent may cost a first value 4 parts in 8,175.
            for (query, key) in [(&query, &key), (&key, &key), (&query, &lopsided), (&lopsided, &lopsided)] {
                let lengths = (dot(query, query) * dot(key, key)).sqrt();
                assert!((score(query, key) - dot(query, key)).abs() < lengths / 1750.0, "{length} of 2^{power}");
            }
        }
    }

    #[test]
    fn zeros_score_nothing_and_what_is_no_number_stays_so() {
        let (zeros, ones, mut broken) = ([0.0; LANES], [1.0; LANES], [1.0; LANES]);
        broken[5] = f32::NAN;
        assert_eq!([score(&zeros, &ones), score(&ones, &zeros)], [0.0; 2]);
        assert!(score(&broken, &ones).is_nan() && score(&ones, &broken).is_nan());
    }
}
