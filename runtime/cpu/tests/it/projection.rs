use rand::SeedableRng;
use rouse_backend::{Batch, Format, MatrixShape, Packing, Quantization, SampleSpec, Token};

use super::*;

/// Each set with each that it has. Those with a dot product of pairs have split weights.
pub fn formats() -> impl Iterator<Item = (Kernels, Format)> {
    let all = [Format::Bf16, Format::Int16, Format::Int8, Format::SplitInt16];
    let all = Kernels::available().flat_map(move |kernels| all.map(|format| (kernels, format)));
    all.filter(|(kernels, format)| {
        kernels.rounds_inputs() || kernels.name().ends_with("vnni") || *format != Format::SplitInt16
    })
}

pub fn in_bf16(rows: &[Vec<f32>]) -> Vec<u8> {
    rows.iter().flatten().flat_map(|value| bf16::from_f32(*value).to_le_bytes()).collect()
}

pub fn matrix(cpu: &Cpu, weights: &[Vec<f32>], format: Format) -> <Cpu as Backend>::Matrix {
    let form = MatrixShape { rows: weights.len(), columns: weights[0].len(), format };
    // FP8 takes other values: the high bytes of these, which have no code for NaN, and a scale for each group.
    let in_fp8 = |row: &Vec<f32>| {
        let scales = row.chunks(format.group()).flat_map(|group| group[0].to_le_bytes());
        Vec::from_iter(row.iter().map(|value| value.to_be_bytes()[0]).chain(scales))
    };
    let given = if format == Format::Fp8 { weights.iter().flat_map(in_fp8).collect() } else { in_bf16(weights) };
    let host = &form.pack::<Cpu>(&given);
    cpu.matrix(&Packing { host, store: &() }, 0..host.len(), form).unwrap()
}

/// With `specs`, only what they allow.
pub fn project(
    cpu: &Cpu,
    input: &[Vec<f32>],
    weights: &[Vec<f32>],
    format: Format,
    specs: Option<&[SampleSpec]>,
) -> Vec<Vec<f32>> {
    let (matrix, mut step) = (matrix(cpu, weights, format), step(cpu, &shape(1, 1, 16), input.len(), input[0].len()));
    let (mut out, input) = (buffer(cpu, input.len(), weights.len()), upload(cpu, input));
    match specs {
        Some(specs) => cpu.project_allowed(&mut step, &input, &matrix, specs, &mut out).unwrap(),
        None => cpu.project(&mut step, &input, &matrix, None, &mut out).unwrap(),
    }
    download(cpu, &out, weights.len())
}

/// To the nearest of `steps` levels on either side of zero, in each group.
fn rounded(row: &[f32], steps: f32) -> Vec<f32> {
    let group = |values: &[f32]| {
        let largest = values.iter().fold(1e-30, |largest, value| value.abs().max(largest));
        values.iter().map(|value| (value * (steps / largest)).round_ties_even() * largest / steps).collect::<Vec<_>>()
    };
    row.chunks(Quantization::GROUP).flat_map(group).collect()
}

#[test]
fn a_row_is_right_and_has_the_same_bits_in_any_batch_on_any_number_of_threads() {
    let mut rng = StdRng::seed_from_u64(1);
    // Past the edges of a panel, a group of panels, and a block of columns.
    for (outputs, columns) in [(1, 2), (115, 1070), (1100, 34), (33, 2310)] {
        let weights = random_rows(&mut rng, outputs, columns);
        // Thirds, so that sums are inexact and a change of order would show.
        let input: Vec<Vec<f32>> = random_rows(&mut rng, 275, columns)
            .iter()
            .map(|row| row.iter().map(|v| v * v * v / 3.0).collect())
            .collect();
        for (kernels, format) in formats() {
            let name = format!("{} {format:?} {outputs}x{columns}", kernels.name());
            let whole = project(&cpu(kernels, 3), &input, &weights, format, None);
            let is_int8 = format == Format::Int8;
            let held: Vec<_> =
                weights.iter().map(|row| if is_int8 { rounded(row, 127.0) } else { row.clone() }).collect();
            for (row, got) in input.iter().zip(&whole).step_by(3) {
                let round =
                    |value: &f32| if kernels.rounds_inputs() { bf16::from_f32(*value).to_f32() } else { *value };
                let (row, tolerance) = match format {
                    Format::Int8 => (rounded(row, 32767.0), 5e-5),
                    Format::Int16 | Format::SplitInt16 => (row.clone(), 4e-4 * (dot(row, row) / 3.0).sqrt()),
                    _ => (row.iter().map(round).collect(), 5e-5),
                };
                for (weights, got) in held.iter().zip(got) {
                    assert!((dot(&row, weights) - f64::from(*got)).abs() <= tolerance, "{name}");
                }
            }
            // The last two end in a tile of two rows, and of one.
            for rows in (1..=21).chain([82, 91]) {
                let part = project(&cpu(kernels, 1), &input[7..7 + rows], &weights, format, None);
                assert_eq!(part, whole[7..7 + rows], "{name} {rows}");
            }
        }
    }
}

#[test]
fn a_gated_projection_has_the_bits_of_its_two_steps() {
    let mut rng = StdRng::seed_from_u64(5);
    // With a width that is not whole panels, one that is an odd number of them, and one that a task takes in pieces.
    for (rows, width, columns) in [(3, 20, 34), (1, 80, 300), (23, 112, 300), (275, 624, 34)] {
        let (weights, input) = (random_rows(&mut rng, 2 * width, columns), random_rows(&mut rng, rows, columns));
        let formats = [Format::Bf16, Format::Int16, Format::Int8, Format::Fp8];
        for (kernels, format) in Kernels::available().flat_map(|kernels| formats.map(|format| (kernels, format))) {
            let cpu = cpu(kernels, 2);
            let [mut apart, mut together, mut gate_up] = [1, 1, 2].map(|sides| buffer(&cpu, rows, sides * width));
            cpu.gate(&upload(&cpu, &project(&cpu, &input, &weights, format, None)), &mut apart).unwrap();
            let (mut step, matrix) = (step(&cpu, &shape(1, 1, 16), rows, columns), matrix(&cpu, &weights, format));
            cpu.project_gated(&mut step, &upload(&cpu, &input), &matrix, &mut gate_up, &mut together).unwrap();
            assert!(cpu.read_rows(&together).unwrap() == cpu.read_rows(&apart).unwrap(), "{} {rows}", kernels.name());
        }
    }
}

#[test]
fn integers_neither_overflow_nor_hide_what_is_no_number() {
    for (kernels, format) in Kernels::available().flat_map(|it| [(it, Format::Int8), (it, Format::Int16)]) {
        let (input, weights) = ([1e6, 0.0, f32::NAN].map(|it| vec![it; 256]), [-2.0, 0.0].map(|it| vec![it; 256]));
        let got = project(&cpu(kernels, 1), &input, &weights, format, None);
        let tolerance = if format == Format::Int8 { 1e-6 } else { 2e-4 };
        assert!((got[0][0] / -512e6 - 1.0).abs() < tolerance && got[0][1] == 0.0, "{got:?}");
        assert!(got[1] == [0.0; 2] && got[2][0].is_nan(), "{got:?}");
    }
}

#[test]
fn split_weights_give_the_bits_of_whole_ones_as_products_and_as_embeddings() {
    let mut rng = StdRng::seed_from_u64(7);
    let (mut weights, input) = (random_rows(&mut rng, 83, 1302), random_rows(&mut rng, 23, 1302));
    // The largest weights that there can be.
    weights[5..7].iter_mut().for_each(|row| row.fill(0.0));
    (weights[5][9], weights[6][1301]) = (255.0, -255.0);
    let mut batch = Batch::default();
    batch.push((0..83).map(Token::Known), 0, &[0; 6], 0);
    for (kernels, split) in formats().filter(|(_, format)| *format == Format::SplitInt16) {
        let cpu = cpu(kernels, 2);
        let [ours, whole] = [split, Format::Int16].map(|format| {
            let (mut step, mut rows) = (step(&cpu, &shape(1, 1, 16), 83, 2), buffer(&cpu, 83, 1302));
            cpu.stage(&mut step, &batch).unwrap();
            cpu.embed(&step, &matrix(&cpu, &weights, format), 3.0, &mut rows).unwrap();
            (project(&cpu, &input, &weights, format, None), cpu.read_rows(&rows).unwrap())
        });
        assert!(ours == whole, "{}", kernels.name());
    }
}
