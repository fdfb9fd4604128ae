use rand::SeedableRng;
use rouse_backend::{Batch, Sight, Token};

use super::*;

const TOKENS: usize = 165;
const BLOCKS: [u32; 11] = [5, 0, 8, 3, 12, 2, 7, 10, 1, 9, 4];

/// Runs a sequence in chunks, over scattered blocks that another has left full of NaN.
fn attend(cpu: &Cpu, shape: &AttentionShape, qkv: &[Vec<f32>], window: Option<usize>, chunk: usize) -> Vec<Vec<f32>> {
    let (mut kv, mut step) = (cpu.kv(&(), shape, 13..=13).unwrap(), step(cpu, shape, 176, 2));
    let width = shape.heads * shape.head_dim;
    let mut run = |rows: &[Vec<f32>], position: usize| {
        let mut batch = Batch::default();
        batch.push(vec![Token::Known(0); rows.len()], position, &BLOCKS, 0);
        let (mut input, mut out) = (upload(cpu, rows), buffer(cpu, rows.len(), width));
        cpu.stage(&mut step, &batch).unwrap();
        cpu.rope_and_store(&step, &mut input, None, &mut kv, 1).unwrap();
        cpu.attend(&step, &input, &kv, Sight { layer: 1, window, sinks: None, is_last: false }, &mut out).unwrap();
        download(cpu, &out, width)
    };
    run(&vec![vec![f32::NAN; qkv[0].len()]; 176], 0);
    qkv.chunks(chunk).enumerate().flat_map(|(index, rows)| run(rows, index * chunk)).collect()
}

fn reference(
    shape: &AttentionShape,
    qkv: &[Vec<f32>],
    window: Option<usize>,
    position: usize,
    head: usize,
) -> Vec<f64> {
    let part = |position: usize, index: usize| &qkv[position][index * shape.head_dim..][..shape.head_dim];
    let key_head = shape.heads + head / (shape.heads / shape.kv_heads);
    let seen = (position + 1).saturating_sub(window.unwrap_or(usize::MAX))..=position;
    let score = |other: usize| dot(part(position, head), part(other, key_head)) * f64::from(shape.scale);
    let largest = seen.clone().map(score).fold(f64::MIN, f64::max);
    let weights: Vec<(usize, f64)> = seen.map(|other| (other, (score(other) - largest).exp())).collect();
    let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
    let mix = |i: usize| {
        weights
            .iter()
            .map(|(other, weight)| weight * f64::from(part(*other, key_head + shape.kv_heads)[i]))
            .sum::<f64>()
    };
    (0..shape.head_dim).map(|i| mix(i) / total).collect()
}

fn assert_right_in_any_chunks(shape: &AttentionShape, qkv: &[Vec<f32>], window: Option<usize>) {
    let all = |qkv| {
        let row = |position| (0..shape.heads).flat_map(move |head| reference(shape, qkv, window, position, head));
        Vec::from_iter((0..TOKENS).flat_map(row))
    };
    let mut sizes = qkv.to_vec();
    for values in sizes.iter_mut().map(|row| &mut row[(shape.heads + shape.kv_heads) * shape.head_dim..]) {
        values.fill(values.iter().fold(0.0, |largest, value| value.abs().max(largest)));
    }
    let (want, sizes) = (all(qkv), all(&sizes));
    for kernels in Kernels::available() {
        let (whole, name) = (attend(&cpu(kernels, 2), shape, qkv, window, TOKENS), kernels.name());
        // In parts of the largest values, as they are weighted.
        let tolerance = match kernels.rounds_inputs() {
            true => 1.0 / 256.0,
            false if name.ends_with("vnni") || name == "avx2-int16" => 1.0 / 1024.0,
            false => 1e-5,
        };
        for ((got, want), size) in whole.concat().into_iter().zip(&want).zip(&sizes) {
            assert!((f64::from(got) - want).abs() <= tolerance * size, "{name} {shape:?}: {got} for {want}");
        }
        for chunk in [1, 5, 16, 33] {
            assert!(attend(&cpu(kernels, 1), shape, qkv, window, chunk) == whole, "{name}, chunks of {chunk}");
        }
    }
}

#[test]
fn attention_is_right_and_has_the_same_bits_however_the_sequence_is_chunked() {
    let mut rng = StdRng::seed_from_u64(2);
    for (shape, window) in
        [(shape(8, 2, 64), None), (shape(7, 1, 128), Some(37)), (shape(2, 2, 112), Some(1)), (shape(50, 1, 16), None)]
    {
        let qkv = random_rows(&mut rng, TOKENS, (shape.heads + 2 * shape.kv_heads) * shape.head_dim);
        assert_right_in_any_chunks(&shape, &qkv, window);
    }
}

#[test]
fn that_holds_for_scores_of_any_size_beside_that_of_a_tokens_own_key() {
    let (mut rng, shape) = (StdRng::seed_from_u64(8), shape(4, 1, 32));
    let mut qkv = random_rows(&mut rng, TOKENS, 6 * 32);
    for (position, row) in qkv.iter_mut().enumerate() {
        row[..5 * 32].fill(0.0);
        // A few keys stand out. The heads find them a little above the rest, far above, and far below, or have no query.
        row[4 * 32 + 9] = if position % 50 == 20 { 2.0 } else { 1.0 };
        (row[9], row[32 + 9], row[2 * 32 + 9]) = (2.0, if position % 3 == 0 { 300.0 } else { 1e12 }, -500.0);
    }
    [None, Some(30)].into_iter().for_each(|window| assert_right_in_any_chunks(&shape, &qkv, window));
}

#[test]
fn that_holds_for_values_of_any_size_that_f16_has() {
    let (mut rng, shape) = (StdRng::seed_from_u64(5), shape(4, 1, 32));
    let mut qkv = random_rows(&mut rng, TOKENS, 6 * 32);
    for (position, row) in qkv.iter_mut().enumerate() {
        let size = if position % 40 == 0 { 0.0 } else { 2f32.powi(position as i32 * 7 % 27 - 11) };
        row[5 * 32..].iter_mut().for_each(|value| *value *= size);
    }
    [None, Some(2)].into_iter().for_each(|window| assert_right_in_any_chunks(&shape, &qkv, window));
}

#[test]
fn equal_weights_on_the_largest_values_do_not_overflow() {
    let row = [[0.0; 16], [0.0; 16], std::array::from_fn(|index| if index % 2 == 0 { 255.0 } else { -255.0 })];
    assert_right_in_any_chunks(&shape(1, 1, 16), &vec![row.concat(); TOKENS], None);
}

#[test]
fn the_last_layer_attends_only_for_the_rows_that_are_sampled() {
    let (cpu, shape) = (cpu(Kernels::available().next().unwrap(), 2), shape(8, 2, 64));
    let (mut kv, mut step) = (cpu.kv(&(), &shape, 13..=13).unwrap(), step(&cpu, &shape, 176, 3));
    let mut batch = Batch::default();
    for (tokens, blocks, samples) in [(20, &BLOCKS[..2], 1), (9, &BLOCKS[2..3], 0), (11, &BLOCKS[3..4], 8)] {
        batch.push(vec![Token::Known(0); tokens], 0, blocks, samples);
    }
    let mut input = upload(&cpu, &random_rows(&mut StdRng::seed_from_u64(4), 40, 12 * 64));
    cpu.stage(&mut step, &batch).unwrap();
    cpu.rope_and_store(&step, &mut input, None, &mut kv, 1).unwrap();
    let [all, last] = [false, true].map(|is_last| {
        let mut out = buffer(&cpu, 40, 8 * 64);
        cpu.attend(&step, &input, &kv, Sight { layer: 1, window: None, sinks: None, is_last }, &mut out).unwrap();
        download(&cpu, &out, 8 * 64)
    });
    assert!((0..40).filter(|row| all[*row] == last[*row]).eq(batch.sampled_rows()));
}

#[test]
fn a_key_that_outweighs_all_others_gives_its_value_unchanged() {
    let (mut rng, shape) = (StdRng::seed_from_u64(9), shape(1, 1, 16));
    let mut qkv = random_rows(&mut rng, TOKENS, 3 * 16);
    for (position, row) in qkv.iter_mut().enumerate() {
        row[..2 * 16].fill(0.0);
        (row[5], row[16 + 5]) = (50.0 + position as f32 / 7.0, if position == 0 { 1.0 } else { 0.0 });
    }
    for kernels in Kernels::available() {
        for out in attend(&cpu(kernels, 2), &shape, &qkv, None, 33) {
            assert!(out.iter().zip(&qkv[0][32..]).all(|(got, want)| (got - want).abs() < 1e-6), "{}", kernels.name());
        }
    }
}
