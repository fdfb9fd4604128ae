use rand::SeedableRng;
use rouse_backend::Packing;

use super::*;

fn project(cpu: &Cpu, input: &[Vec<f32>], weights: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let columns = input[0].len();
    let bytes: Vec<u8> = weights.concat().into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
    let panel_bytes = Cpu::PANEL_ROWS * columns * 2;
    let mut packed = vec![0; bytes.len().next_multiple_of(panel_bytes)];
    packed.chunks_mut(panel_bytes).zip(bytes.chunks(panel_bytes)).for_each(|(panel, rows)| Cpu::pack(panel, 0, rows));
    let (range, host) = (0..packed.len(), &packed.into());
    let matrix = cpu.matrix(&Packing { host, store: &() }, range, [weights.len(), columns]).unwrap();
    let mut step = step(cpu, &shape(1, 1, 16), input.len(), columns);
    let mut out = buffer(cpu, input.len(), weights.len());
    cpu.project(&mut step, &upload(cpu, input), &matrix, None, &mut out).unwrap();
    download(cpu, &out, weights.len())
}

#[test]
fn a_row_is_right_and_has_the_same_bits_in_any_batch_on_any_number_of_threads() {
    let mut rng = StdRng::seed_from_u64(1);
    // Past the edges of a panel, a group of panels, and a block of columns.
    for (outputs, columns) in [(1, 2), (115, 1030), (1100, 34)] {
        let weights = random_rows(&mut rng, outputs, columns);
        // Thirds, so that sums are inexact and a change of order would show.
        let input: Vec<Vec<f32>> = random_rows(&mut rng, 131, columns)
            .iter()
            .map(|row| row.iter().map(|v| v * v * v / 3.0).collect())
            .collect();
        for kernels in Kernels::available() {
            let whole = project(&cpu(kernels, 3), &input, &weights);
            for (row, got) in input.iter().zip(&whole) {
                let round =
                    |value: &f32| if kernels.rounds_inputs() { bf16::from_f32(*value).to_f32() } else { *value };
                let row: Vec<f32> = row.iter().map(round).collect();
                for (weights, got) in weights.iter().zip(got) {
                    assert!(
                        (dot(&row, weights) - f64::from(*got)).abs() < 5e-5,
                        "{} {outputs}x{columns}",
                        kernels.name()
                    );
                }
            }
            for rows in 1..=14 {
                assert_eq!(
                    project(&cpu(kernels, 1), &input[7..7 + rows], &weights),
                    whole[7..7 + rows],
                    "{} {rows}",
                    kernels.name()
                );
            }
        }
    }
}
