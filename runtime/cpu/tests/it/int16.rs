//! Int16 stands in for BF16 unasked, so it must be the more exact of the two on values like a model's, and safe with any.

use rand::SeedableRng;
use rouse_backend::{Format, MatrixShape};

use super::projection::{in_bf16, project};
use super::*;

/// Those of every kernel set.
fn products(input: &[Vec<f32>], weights: &[Vec<f32>]) -> Vec<Vec<f32>> {
    Kernels::available().map(|it| project(&cpu(it, 2), input, weights, Format::Int16, None).concat()).collect()
}

fn exact(input: &[Vec<f32>], weights: &[Vec<f32>]) -> Vec<f64> {
    input.iter().flat_map(|row| weights.iter().map(|weights| dot(row, weights))).collect()
}

fn to_bf16(rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
    rows.iter().map(|row| row.iter().map(|value| bf16::from_f32(*value).to_f32()).collect()).collect()
}

/// Nearly normal, with each row of another size, and one value in 300 so many times larger.
fn with_outliers(rng: &mut StdRng, rows: usize, width: usize, outlier: f32) -> Vec<Vec<f32>> {
    let row = |_| {
        let size = 2f32.powf(rng.random_range(-8.0..8.0));
        let value = |_| {
            let normal: f32 = (0..4).map(|_| rng.random_range(-1.0..1.0)).sum();
            normal * size * if rng.random_ratio(1, 300) { outlier } else { 1.0 }
        };
        (0..width).map(value).collect()
    };
    (0..rows).map(row).collect()
}

#[test]
fn it_errs_less_than_a_fifth_as_much_as_inputs_rounded_to_bf16() {
    let mut rng = StdRng::seed_from_u64(3);
    for (of_weights, of_inputs) in [(1.0, 1.0), (1.0, 1000.0), (10.0, 100.0)] {
        let weights = to_bf16(&with_outliers(&mut rng, 40, 2304, of_weights));
        let input = with_outliers(&mut rng, 20, 2304, of_inputs);
        let sizes = input.iter().flat_map(|row| weights.iter().map(|weights| dot(row, row) * dot(weights, weights)));
        let wanted: Vec<_> = exact(&input, &weights).into_iter().zip(sizes).collect();
        let error = |got: Vec<f64>| {
            got.iter().zip(&wanted).map(|(got, (want, size))| (got - want).powi(2) / size).sum::<f64>().sqrt()
        };
        let of_bf16 = error(exact(&to_bf16(&input), &weights));
        for got in products(&input, &weights) {
            let ours = error(got.into_iter().map(f64::from).collect());
            assert!(5.0 * ours < of_bf16, "{of_weights} {of_inputs}: {ours} {of_bf16}");
        }
    }
}

#[test]
fn a_row_times_itself_does_not_overflow_however_its_length_is_spread() {
    // Just below a power of two, a length leaves the least room.
    for size in [255.0 / 256.0, -1.0, 255.0 * 2f32.powi(40), 2f32.powi(-40)] {
        let row = |filled: usize| (0..1280).map(|at| if at % 256 < filled { size } else { 0.0 }).collect();
        // So many that Winograd's tiles take them, which add a weight to the input of its neighbour.
        let rows: Vec<Vec<f32>> = [1, 2, 3, 4, 15, 16, 63, 64, 255, 256].repeat(4).into_iter().map(row).collect();
        for (got, want) in products(&rows, &rows).concat().into_iter().zip(exact(&rows, &rows).into_iter().cycle()) {
            assert!((f64::from(got) / want - 1.0).abs() < 2e-4, "{size}: {got} {want}");
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_its_own_outputs_and_no_others() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut rows = vec![vec![0.5; 1100]; 40];
        rows[1][700] = bad;
        for (at, got) in products(&rows, &rows).into_iter().flat_map(|all| all.into_iter().enumerate()) {
            let is_spoilt = at / 40 == 1 || at % 40 == 1;
            assert!(if is_spoilt { !got.is_finite() } else { (got - 275.0).abs() < 0.1 }, "{at}: {got}");
        }
    }
}

#[test]
fn a_panel_packs_alike_whole_and_in_pieces() {
    let rows = with_outliers(&mut StdRng::seed_from_u64(4), 16, 1030, 10.0);
    for shape in [Format::Int16, Format::SplitInt16].map(|format| MatrixShape { rows: 16, columns: 1030, format }) {
        let mut panel = vec![0; shape.packed_bytes::<Cpu>()];
        for piece in [5..16, 0..1, 1..5] {
            Cpu::pack(shape, &mut panel, piece.start, &in_bf16(&rows[piece]));
        }
        assert_eq!(panel, shape.pack::<Cpu>(&in_bf16(&rows)));
    }
}
