//! Every kernel set that this CPU can run, against plain F64 arithmetic.

mod attention;
mod int16;
mod logits;
mod projection;
mod sampling;

use rand::Rng;
use rand::rngs::StdRng;
use rouse_backend::{AttentionShape, Backend, Precision, StepLimits, bf16};
use rouse_cpu::{Cpu, Kernels};

fn cpu(kernels: Kernels, threads: usize) -> Cpu {
    Cpu::new(kernels, threads.try_into().unwrap()).unwrap()
}

fn shape(heads: usize, kv_heads: usize, head_dim: usize) -> AttentionShape {
    AttentionShape {
        layers: 2,
        tables: 1,
        heads,
        kv_heads,
        head_dim,
        scale: 0.5,
        rope_frequencies: vec![0.0; head_dim / 2],
    }
}

/// Values that BF16 and F16 both hold exactly.
fn random_rows(rng: &mut StdRng, rows: usize, width: usize) -> Vec<Vec<f32>> {
    let mut value = || bf16::from_f32(rng.random_range(-128..=128) as f32 / 128.0).to_f32();
    (0..rows).map(|_| (0..width).map(|_| value()).collect()).collect()
}

fn step(cpu: &Cpu, shape: &AttentionShape, rows: usize, widest_input: usize) -> <Cpu as Backend>::Step {
    cpu.step(
        &(),
        shape,
        StepLimits { rows, sequences: rows, context: rows, widest_input, vocabulary: 4, has_experts: false },
    )
    .unwrap()
}

fn buffer(cpu: &Cpu, rows: usize, width: usize) -> <Cpu as Backend>::Buffer {
    cpu.buffer(&(), [rows, width], Precision::Full).unwrap()
}

fn upload(cpu: &Cpu, rows: &[Vec<f32>]) -> <Cpu as Backend>::Buffer {
    let mut buffer = buffer(cpu, rows.len(), rows[0].len());
    cpu.write_rows(&mut buffer, &rows.concat()).unwrap();
    buffer
}

fn download(cpu: &Cpu, buffer: &<Cpu as Backend>::Buffer, width: usize) -> Vec<Vec<f32>> {
    cpu.read_rows(buffer).unwrap().chunks(width).map(<[f32]>::to_vec).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}
