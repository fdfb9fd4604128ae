//! Puts a trial's inputs on a device, each in an allocation of just its size.

use rand::Rng;
use rand::rngs::StdRng;
use rouse_backend::{
    AttentionShape, Backend, Bytes, Format, MatrixShape, Packing, Precision, Result, StepLimits, bf16,
};

use crate::weights::Weights;

pub const EPSILON: f32 = 1e-2;
pub const SMALLEST: StepLimits =
    StepLimits { rows: 1, sequences: 1, context: 16, widest_input: 8, vocabulary: 8, has_experts: false };

/// From -1 to 1, and held exactly by BF16 and F16.
pub fn values(rng: &mut StdRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-128..=128) as f32 / 128.0).collect()
}

pub fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn normed(values: &[f64], weight: &[f32]) -> Vec<f64> {
    let root = (dot(values, values) / values.len() as f64 + f64::from(EPSILON)).sqrt();
    values.iter().zip(weight).map(|(value, weight)| value / root * f64::from(*weight)).collect()
}

pub fn packed<B: Backend>(values: &[f32], columns: usize) -> (Bytes, MatrixShape) {
    let bytes: Vec<u8> = values.iter().flat_map(|value| bf16::from_f32(*value).to_le_bytes()).collect();
    let shape = MatrixShape { rows: values.len() / columns, columns, format: Format::Bf16 };
    (shape.pack::<B>(&bytes), shape)
}

pub struct Rig<'a, B: Backend> {
    pub backend: &'a B,
    pub addresses: B::Addresses,
}

impl<B: Backend> Rig<'_, B> {
    pub fn empty(&self, rows: usize, width: usize, precision: Precision) -> Result<B::Buffer> {
        self.backend.buffer(&self.addresses, [rows, width], precision)
    }

    pub fn filled(&self, values: &[f32], width: usize, precision: Precision) -> Result<B::Buffer> {
        let mut buffer = self.empty(values.len() / width, width, precision)?;
        self.backend.write_rows(&mut buffer, values).map(|()| buffer)
    }

    /// For a trial that has no attention.
    pub fn step(&self, limits: StepLimits) -> Result<B::Step> {
        let shape = AttentionShape {
            layers: 1,
            tables: 1,
            heads: 1,
            kv_heads: 1,
            head_dim: 16,
            scale: 1.0,
            rope_frequencies: vec![0.0; 8],
        };
        self.backend.step(&self.addresses, &shape, limits)
    }

    fn stored(&self, host: &Bytes) -> Result<B::Store> {
        let store = self.backend.store(&self.addresses, host.len())?;
        self.backend.upload_all(&store, host)?;
        self.backend.await_uploads(&store).map(|()| store)
    }

    pub fn matrix(&self, values: &[f32], columns: usize) -> Result<B::Matrix> {
        let (host, shape) = packed::<B>(values, columns);
        self.placed(&host, shape)
    }

    pub fn weights(&self, Weights { shape, given, .. }: &Weights) -> Result<B::Matrix> {
        self.placed(&shape.pack::<B>(given), *shape)
    }

    fn placed(&self, host: &Bytes, shape: MatrixShape) -> Result<B::Matrix> {
        self.backend.matrix(&Packing { host, store: &self.stored(host)? }, 0..host.len(), shape)
    }

    pub fn vector(&self, values: &[f32]) -> Result<B::Vector> {
        let host = &values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Ok(self.backend.vector(&Packing { host, store: &self.stored(host)? }, 0..host.len()))
    }
}
