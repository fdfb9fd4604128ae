//! Which tensors a model loads, and how they are fused. The worker loads by this list and the
//! memory plan sums it, so the two cannot disagree.

mod decoder;
mod encoder;

pub use decoder::DecoderLayout;
pub use encoder::{EncoderLayout, LayerNormLayout};

use crate::Config;

/// Tensors that are stacked, row after row, into one matrix or vector.
#[derive(Debug)]
pub struct Weight {
    /// Each tensor's name and rows.
    pub parts: Vec<(String, usize)>,
    /// 1 for a vector.
    pub columns: usize,
}

impl Weight {
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|(_, rows)| rows).sum()
    }
}

/// An index into [`Layout::matrices`].
#[derive(Clone, Copy, Debug)]
pub struct MatrixId(pub usize);

/// An index into [`Layout::vectors`].
#[derive(Clone, Copy, Debug)]
pub struct VectorId(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub matrix: MatrixId,
    pub bias: Option<VectorId>,
}

#[derive(Debug, Default)]
pub struct Layout {
    pub matrices: Vec<Weight>,
    pub vectors: Vec<Weight>,
}

impl Layout {
    pub fn of(config: &Config) -> Self {
        let mut layout = Self::default();
        match config.encoder {
            Some(tables) => drop(layout.encoder(config, tables)),
            None => drop(layout.decoder(config)),
        }
        layout
    }

    fn projection(&mut self, prefix: &str, modules: &[(&str, usize)], columns: usize, bias: bool) -> Projection {
        let parts =
            |kind: &str| modules.iter().map(|(module, rows)| (format!("{prefix}{module}.{kind}"), *rows)).collect();
        self.matrices.push(Weight { parts: parts("weight"), columns });
        Projection { matrix: MatrixId(self.matrices.len() - 1), bias: bias.then(|| self.vector(parts("bias"))) }
    }

    fn norm(&mut self, prefix: &str, module: &str, width: usize) -> VectorId {
        self.vector(vec![(format!("{prefix}{module}.weight"), width)])
    }

    fn vector(&mut self, parts: Vec<(String, usize)>) -> VectorId {
        self.vectors.push(Weight { parts, columns: 1 });
        VectorId(self.vectors.len() - 1)
    }
}
