//! The part that each weight plays in a BERT encoder.

use super::{Layout, MatrixId, Projection, VectorId};
use crate::Config;
use crate::config::Tables;

#[derive(Clone, Copy, Debug)]
pub struct LayerNormLayout {
    pub weight: VectorId,
    pub bias: VectorId,
}

/// Each norm follows its branch.
#[derive(Debug)]
pub struct EncoderLayer {
    pub qkv: Projection,
    pub output: Projection,
    pub attention_norm: LayerNormLayout,
    pub up: Projection,
    pub down: Projection,
    pub mlp_norm: LayerNormLayout,
}

#[derive(Debug)]
pub struct EncoderLayout {
    pub words: MatrixId,
    pub positions: MatrixId,
    pub token_types: MatrixId,
    pub first_norm: LayerNormLayout,
    pub layers: Vec<EncoderLayer>,
}

impl EncoderLayout {
    /// `None` for a decoder.
    pub fn of(config: &Config) -> Option<Self> {
        config.encoder.map(|tables| Layout::default().encoder(config, tables))
    }
}

impl Layout {
    pub(super) fn encoder(&mut self, config: &Config, tables: Tables) -> EncoderLayout {
        let mut table = |name, rows| self.projection("embeddings.", &[(name, rows)], config.hidden, false).matrix;
        EncoderLayout {
            words: table("word_embeddings", config.vocab_size),
            positions: table("position_embeddings", tables.positions),
            token_types: table("token_type_embeddings", tables.token_types),
            first_norm: self.layer_norm("embeddings.", config.hidden),
            layers: (0..config.layers()).map(|index| self.encoder_layer(config, index)).collect(),
        }
    }

    fn layer_norm(&mut self, prefix: &str, width: usize) -> LayerNormLayout {
        let weight = self.norm(prefix, "LayerNorm", width);
        LayerNormLayout { weight, bias: self.vector(format!("{prefix}LayerNorm.bias"), width) }
    }

    fn encoder_layer(&mut self, config: &Config, index: usize) -> EncoderLayer {
        let &Config { hidden, intermediate, head_dim, .. } = config;
        let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
        let [own, attended, inner, output] = ["attention.self", "attention.output", "intermediate", "output"]
            .map(|module| format!("encoder.layer.{index}.{module}."));
        EncoderLayer {
            qkv: self.projection(&own, &[("query", queries), ("key", keys), ("value", keys)], hidden, true),
            output: self.projection(&attended, &[("dense", hidden)], queries, true),
            attention_norm: self.layer_norm(&attended, hidden),
            up: self.projection(&inner, &[("dense", intermediate)], hidden, true),
            down: self.projection(&output, &[("dense", hidden)], intermediate, true),
            mlp_norm: self.layer_norm(&output, hidden),
        }
    }
}
