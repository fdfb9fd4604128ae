//! Which tensors a model loads, and how they are fused. The worker loads by this list and the
//! memory plan sums it, so the two cannot disagree.

mod decoder;
mod encoder;
mod experts;
mod gpt_oss;

pub use decoder::{DecoderLayout, MlpLayout};
pub use encoder::{EncoderLayout, LayerNormLayout};

use rouse_api::Format;

use crate::Config;

/// A tensor, as the checkpoint has it.
#[derive(Debug)]
pub struct Part {
    pub name: String,
    /// A vector's length or a matrix's rows and columns, perhaps after the number of those that it stacks.
    pub shape: Vec<usize>,
    /// `None` for a vector. BF16 stands for F16 and F32 too.
    pub format: Option<Format>,
}

impl Part {
    /// 1 for a vector.
    pub fn columns(&self) -> usize {
        self.format.and(self.shape.last().copied()).unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().product::<usize>() / self.columns()
    }
}

/// Tensors that are stacked, row after row, into one matrix or vector.
#[derive(Debug)]
pub struct Weight {
    pub parts: Vec<Part>,
}

impl Weight {
    pub fn rows(&self) -> usize {
        self.parts.iter().map(Part::rows).sum()
    }

    pub fn columns(&self) -> usize {
        self.parts[0].columns()
    }

    /// Of a matrix, once it is loaded. `usual` stands in for BF16, but not among experts, whose routers magnify any rounding.
    pub fn format(&self, config: &Config, usual: Format) -> Format {
        match config.quantization.applied_to(self.parts[0].format.unwrap_or(Format::Bf16)) {
            Format::Bf16 if config.experts.is_none() => usual,
            format => format,
        }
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

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.matrices.iter().chain(&self.vectors).flat_map(|weight| &weight.parts)
    }

    fn projection(&mut self, prefix: &str, modules: &[(&str, usize)], columns: usize, bias: bool) -> Projection {
        let parts = |kind: &str, columns: &[usize]| {
            let part = |&(module, rows): &(&str, usize)| Part {
                name: format!("{prefix}{module}.{kind}"),
                shape: [&[rows], columns].concat(),
                format: columns.first().map(|_| Format::Bf16),
            };
            modules.iter().map(part).collect()
        };
        self.matrices.push(Weight { parts: parts("weight", &[columns]) });
        Projection {
            matrix: MatrixId(self.matrices.len() - 1),
            bias: bias.then(|| self.fused_vector(parts("bias", &[]))),
        }
    }

    /// The same, of one that a checkpoint in FP8 has in that.
    fn inner_projection(
        &mut self,
        config: &Config,
        prefix: &str,
        modules: &[(&str, usize)],
        columns: usize,
        bias: bool,
    ) -> Projection {
        let projection = self.projection(prefix, modules, columns, bias);
        let parts = self.matrices[projection.matrix.0].parts.iter_mut();
        parts.filter(|_| config.stored == Format::Fp8).for_each(|part| part.format = Some(Format::Fp8));
        projection
    }

    fn norm(&mut self, prefix: &str, module: &str, width: usize) -> VectorId {
        self.vector(format!("{prefix}{module}.weight"), width)
    }

    fn vector(&mut self, name: String, width: usize) -> VectorId {
        self.fused_vector(vec![Part { name, shape: vec![width], format: None }])
    }

    fn fused_vector(&mut self, parts: Vec<Part>) -> VectorId {
        self.vectors.push(Weight { parts });
        VectorId(self.vectors.len() - 1)
    }
}
