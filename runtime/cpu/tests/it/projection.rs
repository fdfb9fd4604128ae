use rand::SeedableRng;
use rouse_backend::{MatrixShape, Packing, Quantization, SampleSpec};

use super::*;

/// With `specs`, only what they allow.
fn project(
    cpu: &Cpu,
    input: &[Vec<f32>],
    weights: &[Vec<f32>],
    quantization: Quantization,
    specs: Option<&[SampleSpec]>,
) -> Vec<Vec<f32>> {
    let form = MatrixShape {
        rows: weights.len(),
        columns: input[0].len(),
        format: quantization.applied_to(rouse_backend::Format::Bf16),
    };
    let bytes: Vec<u8> = weights.concat().into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
    let host = &form.pack::<Cpu>(&bytes);
    let matrix = cpu.matrix(&Packing { host, store: &() }, 0..host.len(), form).unwrap();
    let mut step = step(cpu, &shape(1, 1, 16), input.len(), form.columns);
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
    for (outputs, columns) in [(1, 2), (115, 1030), (1100, 34)] {
        let weights = random_rows(&mut rng, outputs, columns);
        // Thirds, so that sums are inexact and a change of order would show.
        let input: Vec<Vec<f32>> = random_rows(&mut rng, 275, columns)
            .iter()
            .map(|row| row.iter().map(|v| v * v * v / 3.0).collect())
            .collect();
        let forms = [Quantization::None, Quantization::Int8];
        for (kernels, quantization) in Kernels::available().flat_map(|kernels| forms.map(|form| (kernels, form))) {
            let name = format!("{} {quantization:?} {outputs}x{columns}", kernels.name());
            let whole = project(&cpu(kernels, 3), &input, &weights, quantization, None);
            let is_int8 = quantization == Quantization::Int8;
            let held: Vec<_> =
                weights.iter().map(|row| if is_int8 { rounded(row, 127.0) } else { row.clone() }).collect();
            for (row, got) in input.iter().zip(&whole).step_by(3) {
                let round =
                    |value: &f32| if kernels.rounds_inputs() { bf16::from_f32(*value).to_f32() } else { *value };
                let row = if is_int8 { rounded(row, 32767.0) } else { row.iter().map(round).collect() };
                for (weights, got) in held.iter().zip(got) {
                    assert!((dot(&row, weights) - f64::from(*got)).abs() < 5e-5, "{name}");
                }
            }
            for rows in 1..=14 {
                let part = project(&cpu(kernels, 1), &input[7..7 + rows], &weights, quantization, None);
                assert_eq!(part, whole[7..7 + rows], "{name} {rows}");
            }
        }
    }
}

#[test]
fn int8_neither_overflows_nor_hides_what_is_no_number() {
    for kernels in Kernels::available() {
        let (input, weights) = ([1e6, 0.0, f32::NAN].map(|it| vec![it; 256]), [-2.0, 0.0].map(|it| vec![it; 256]));
        let got = project(&cpu(kernels, 1), &input, &weights, Quantization::Int8, None);
        assert!((got[0][0] / -512e6 - 1.0).abs() < 1e-6 && got[0][1] == 0.0, "{got:?}");
        assert!(got[1] == [0.0; 2] && got[2][0].is_nan(), "{got:?}");
    }
}

#[test]
fn a_narrow_mask_gets_the_same_logits_and_few_others() {
    let mut rng = StdRng::seed_from_u64(2);
    let (weights, input) = (random_rows(&mut rng, 1001, 34), random_rows(&mut rng, 5, 34));
    let (mut narrow, wide) = ([0; 32], [0x0100_0100; 32]);
    [0, 31, 500, 1000].into_iter().for_each(|token| narrow[token / 32] |= 1 << (token % 32));
    let masked = |mask| SampleSpec { mask: Some(mask), ..SampleSpec::GREEDY };
    let with_logprobs = SampleSpec { logprobs: Some(0), ..masked(&narrow[..]) };
    let specs = [masked(&narrow), SampleSpec::GREEDY, masked(&wide), with_logprobs, masked(&narrow)];
    for quantization in [Quantization::None, Quantization::Int8] {
        let cpu = cpu("auto".parse().unwrap(), 2);
        let [all, some] = [None, Some(&specs[..])].map(|specs| project(&cpu, &input, &weights, quantization, specs));
        assert_eq!(all[1..4], some[1..4]);
        for row in [0, 4] {
            assert!([0, 31, 500, 1000].into_iter().all(|token| all[row][token] == some[row][token]));
        }
        assert!(some[4].iter().filter(|logit| **logit != 0.0).count() <= 64);
    }
}
