//! Operations on one row, in plain Rust that the compiler vectorises for each kernel set. A sum
//! keeps one total per lane, so its order depends only on each value's index.

use std::array::from_fn;

use super::int8::ROUNDING;
use super::simd::{LANES, Simd, multiply_add, prefetch, prefetch_to_write};

/// Values and their scale.
pub type Branch<'a> = Option<(&'a [f32], f32)>;

/// `e^x` to about two units in the last place; exactly 0 below -87, and capped at `e^88`.
#[inline(always)]
fn exp<S: Simd>(x: f32) -> f32 {
    // ln 2 in two parts, the first so short that its product with the integer is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let clamped = x.clamp(-87.0, 88.0);
    let shifted = multiply_add::<S>(clamped, std::f32::consts::LOG2_E, ROUNDING);
    let whole = shifted - ROUNDING;
    let rest = multiply_add::<S>(whole, -LN_2_LOW, multiply_add::<S>(whole, -LN_2_HIGH, clamped));
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = multiply_add::<S>(series, rest, coefficient);
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let mut lanes = [start; LANES];
    let (vectors, rest) = values.as_chunks::<LANES>();
    for vector in vectors {
        for lane in 0..LANES {
            lanes[lane] = fold(lanes[lane], vector[lane]);
        }
    }
    for (lane, value) in lanes.iter_mut().zip(rest) {
        *lane = fold(*lane, *value);
    }
    lanes
}

/// By halves, which is four operations on vectors in place of fifteen in a row.
#[inline(always)]
pub fn reduce(lanes: [f32; LANES], fold: impl Fn(f32, f32) -> f32) -> f32 {
    let half: [f32; 8] = from_fn(|lane| fold(lanes[lane], lanes[lane + 8]));
    let quarter: [f32; 4] = from_fn(|lane| fold(half[lane], half[lane + 4]));
    fold(fold(quarter[0], quarter[2]), fold(quarter[1], quarter[3]))
}

#[inline(always)]
fn sum_of_squares(values: &[f32]) -> f32 {
    reduce(fold_lanes(values, 0.0, |sum, value| sum + value * value), |sum, other| sum + other)
}

#[inline(always)]
pub fn add_scaled(sum: &mut [f32], values: &[f32], scale: f32) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += value * scale;
    }
}

#[inline(always)]
fn norm_scale(values: &[f32], epsilon: f32) -> f32 {
    (sum_of_squares(values) / values.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
pub fn norm(values: &mut [f32], weight: &[f32], epsilon: f32) {
    let scale = norm_scale(values, epsilon);
    for (value, weight) in values.iter_mut().zip(weight) {
        *value = *value * scale * weight;
    }
}

/// Adds the branch times its scale to `residual`, and puts the norm of that in `out`. Other cores have written or read these
/// rows, so it asks for the next of each while it goes through one.
#[inline(always)]
pub fn add_norm(residual: &mut [f32], branch: Branch<'_>, weight: &[f32], epsilon: f32, out: &mut [f32]) {
    let width = residual.len();
    for at in (width..2 * width).step_by(LANES) {
        branch.iter().for_each(|(values, _)| prefetch::<true, _>(values.as_ptr().wrapping_add(at)));
        prefetch::<true, _>(residual.as_ptr().wrapping_add(at));
        prefetch_to_write(out.as_ptr().wrapping_add(at));
    }
    branch.iter().for_each(|(values, scale)| add_scaled(residual, values, *scale));
    let scale = norm_scale(residual, epsilon);
    for (out, (value, weight)) in out.iter_mut().zip(residual.iter().zip(weight)) {
        *out = value * scale * weight;
    }
}

/// Turns each pair `(i, i + half)`. `rotation` holds the cosines and then the sines.
#[inline(always)]
pub fn rotate(head: &mut [f32], rotation: &[f32]) {
    let (first, second) = head.split_at_mut(rotation.len() / 2);
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}

#[inline(always)]
pub fn gate<S: Simd>(gate_up: &[f32], out: &mut [f32]) {
    let (gates, ups) = gate_up.split_at(out.len());
    for (out, (gate, up)) in out.iter_mut().zip(gates.iter().zip(ups)) {
        *out = gate / (1.0 + exp::<S>(-gate)) * up;
    }
}

#[inline(always)]
pub fn gate_limited<S: Simd>(gate_up: &[f32], limit: f32, out: &mut [f32]) {
    for (out, &[gate, up]) in out.iter_mut().zip(gate_up.as_chunks().0) {
        let (gate, up) = (gate.clamp(f32::MIN, limit), up.clamp(-limit, limit));
        *out = gate / (1.0 + exp::<S>(-1.702 * gate)) * (up + 1.0);
    }
}

/// Takes away the mean.
#[inline(always)]
pub fn centre(values: &mut [f32]) {
    let mean = fold_lanes(values, 0.0, |sum, value| sum + value).iter().sum::<f32>() / values.len() as f32;
    for value in values {
        *value -= mean;
    }
}

/// The normal distribution's tail is by formula 26.2.17 of Abramowitz and Stegun, which is off by less than 1e-7.
#[inline(always)]
pub fn gelu<S: Simd>(values: &mut [f32]) {
    const DENSITY_AT_0: f32 = 0.398_942_3;
    for value in values {
        let t = (1.0 + 0.231_641_9 * value.abs()).recip();
        let mut series = 0.0;
        for coefficient in [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
            series = (series + coefficient) * t;
        }
        let tail = DENSITY_AT_0 * exp::<S>(-0.5 * *value * *value) * series;
        *value *= if *value < 0.0 { tail } else { 1.0 - tail };
    }
}

/// The largest value, passing over NaN.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let larger = |best: f32, value: f32| if value > best { value } else { best };
    reduce(fold_lanes(values, f32::NEG_INFINITY, larger), larger)
}

/// Replaces each value by `e^(scale * (value - max))`, and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(values: &mut [f32], max: f32, scale: f32) -> f32 {
    for value in values.iter_mut() {
        *value = exp::<S>((*value - max) * scale);
    }
    fold_lanes(values, 0.0, |sum, value| sum + value).iter().sum()
}

#[cfg(test)]
mod tests {
    use super::super::simd::Portable;
    use super::{exp, gelu};

    #[test]
    fn gelu_weighs_a_value_by_the_normal_distribution() {
        let mut values = [-30.0, -2.0, -0.5, 0.0, 1.0, 3.0, 30.0];
        gelu::<Portable<false>>(&mut values);
        let wanted = [0.0, -0.045_500_26, -0.154_268_77, 0.0, 0.841_344_8, 2.995_950_2, 30.0];
        assert!(values.iter().zip(wanted).all(|(got, want)| (got - want).abs() < 1e-6), "{values:?}");
    }

    #[test]
    fn exp_is_accurate_over_its_range_and_zero_below_it() {
        #[cfg(target_arch = "x86_64")]
        check_exp(exp::<super::super::simd::Avx2>);
        check_exp(exp::<Portable<false>>);
    }

    fn check_exp(exp: fn(f32) -> f32) {
        for x in (-8700..=8800).map(|hundredths| hundredths as f32 / 100.0) {
            let want = f64::from(x).exp();
            assert!((f64::from(exp(x)) / want - 1.0).abs() < 4e-7, "{x}");
        }
        assert_eq!([exp(0.0), exp(-88.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    }
}
