//! A model's weights on the device, in the order of its layout's lists.

use std::ops::Index;

use rouse_backend::{Allocation, Backend, Result};
use rouse_checkpoint::{MatrixId, Projection, VectorId};

pub struct Weights<B: Backend> {
    pub matrices: Vec<B::Matrix>,
    pub vectors: Vec<B::Vector>,
}

impl<B: Backend> Weights<B> {
    pub fn project(
        &self,
        backend: &B,
        step: &mut B::Step,
        input: &B::Buffer,
        with: Projection,
        out: &mut B::Buffer,
    ) -> Result<()> {
        backend.project(step, input, &self[with.matrix], with.bias.map(|id| &self[id]), out)
    }

    pub fn measured_bytes(&self) -> u64 {
        self.matrices.iter().map(Allocation::measured_bytes).sum()
    }
}

/// A model's weights, and the adapter of each span of a step.
pub struct Adapted<'a, B: Backend> {
    pub weights: &'a Weights<B>,
    pub adapters: &'a [Option<&'a B::Adapter>],
}

impl<B: Backend> Adapted<'_, B> {
    pub fn has_adapter(&self) -> bool {
        self.adapters.iter().any(Option::is_some)
    }

    pub fn project(
        &self,
        backend: &B,
        step: &mut B::Step,
        input: &B::Buffer,
        with: Projection,
        out: &mut B::Buffer,
    ) -> Result<()> {
        self.weights.project(backend, step, input, with, out)?;
        match self.has_adapter() {
            true => backend.adapt(step, self.adapters, with.matrix.0, input, out),
            false => Ok(()),
        }
    }
}

impl<B: Backend> Index<MatrixId> for Weights<B> {
    type Output = B::Matrix;

    fn index(&self, id: MatrixId) -> &B::Matrix {
        &self.matrices[id.0]
    }
}

impl<B: Backend> Index<VectorId> for Weights<B> {
    type Output = B::Vector;

    fn index(&self, id: VectorId) -> &B::Vector {
        &self.vectors[id.0]
    }
}
