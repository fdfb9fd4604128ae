use rand::SeedableRng;
use rouse_backend::{Batch, Sight, Token};

use super::*;

const TOKENS: usize = 101;
const BLOCKS: [u32; 7] = [5, 0, 8, 3, 2, 7, 1];

/// Runs a sequence in chunks, over scattered blocks that another has left full of NaN.
fn attend(cpu: &Cpu, shape: &AttentionShape, qkv: &[Vec<f32>], window: Option<usize>, chunk: usize) -> Vec<Vec<f32>> {
    let (mut kv, mut step) = (cpu.kv(&(), shape, 9..=9).unwrap(), step(cpu, shape, 112, 2));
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
    run(&vec![vec![f32::NAN; qkv[0].len()]; 112], 0);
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
    let weight = |other: usize| (dot(part(position, head), part(other, key_head)) * f64::from(shape.scale)).exp();
    let weights: Vec<(usize, f64)> = seen.map(|other| (other, weight(other))).collect();
    let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
    let mix = |i: usize| {
        weights
            .iter()
            .map(|(other, weight)| weight * f64::from(part(*other, key_head + shape.kv_heads)[i]))
            .sum::<f64>()
    };
    (0..shape.head_dim).map(|i| mix(i) / total).collect()
}

#[test]
fn attention_is_right_and_has_the_same_bits_however_the_sequence_is_chunked() {
    let mut rng = StdRng::seed_from_u64(2);
    for (shape, window) in
        [(shape(8, 2, 64), None), (shape(7, 1, 128), Some(37)), (shape(2, 2, 112), Some(1)), (shape(26, 1, 16), None)]
    {
        let qkv = random_rows(&mut rng, TOKENS, (shape.heads + 2 * shape.kv_heads) * shape.head_dim);
        let want = |position| {
            (0..shape.heads).flat_map(|head| reference(&shape, &qkv, window, position, head)).collect::<Vec<_>>()
        };
        let want: Vec<f64> = (0..TOKENS).flat_map(want).collect();
        for kernels in Kernels::available() {
            let whole = attend(&cpu(kernels, 2), &shape, &qkv, window, TOKENS);
            // The values are at most 1, and only their weights are rounded.
            let tolerance = if kernels.rounds_inputs() { 1.0 / 256.0 } else { 1e-5 };
            assert!(
                whole.concat().iter().zip(&want).all(|(got, want)| (f64::from(*got) - want).abs() < tolerance),
                "{} {shape:?}",
                kernels.name()
            );
            for chunk in [1, 5, 16, 33] {
                assert_eq!(
                    attend(&cpu(kernels, 1), &shape, &qkv, window, chunk),
                    whole,
                    "{} chunks of {chunk}",
                    kernels.name()
                );
            }
        }
    }
}

#[test]
fn the_last_layer_attends_only_for_the_rows_that_are_sampled() {
    let (cpu, shape) = (cpu(Kernels::available().next().unwrap(), 2), shape(8, 2, 64));
    let (mut kv, mut step) = (cpu.kv(&(), &shape, 9..=9).unwrap(), step(&cpu, &shape, 112, 3));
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
