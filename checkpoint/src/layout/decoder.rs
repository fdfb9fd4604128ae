//! The part that each weight plays in a decoder.

use super::{Layout, MatrixId, Projection, VectorId};
use crate::Config;

#[derive(Debug)]
pub struct LayerLayout {
    pub attention_norm: VectorId,
    pub qkv: Projection,
    /// The norms of each query head and of each key head.
    pub qk_norm: Option<(VectorId, VectorId)>,
    pub sinks: Option<VectorId>,
    pub output: Projection,
    pub mlp_norm: VectorId,
    pub mlp: MlpLayout,
}

#[derive(Debug)]
pub struct MlpLayout {
    /// If there is one, it scores experts, and the other two have those one after another.
    pub router: Option<Projection>,
    /// Gate rows, then up rows.
    pub gate_up: Projection,
    pub down: Projection,
}

#[derive(Debug)]
pub struct DecoderLayout {
    pub embedding: MatrixId,
    pub layers: Vec<LayerLayout>,
    pub final_norm: VectorId,
    pub head: Projection,
}

impl LayerLayout {
    /// The projections that an adapter may change: all but those of experts.
    pub fn adaptable(&self) -> impl Iterator<Item = Projection> {
        let mlp = self.mlp.router.is_none().then_some([self.mlp.gate_up, self.mlp.down]);
        [self.qkv, self.output].into_iter().chain(mlp.into_iter().flatten())
    }
}

impl DecoderLayout {
    /// `None` for an encoder.
    pub fn of(config: &Config) -> Option<Self> {
        (!config.is_encoder()).then(|| Layout::default().decoder(config))
    }
}

impl Layout {
    pub(super) fn decoder(&mut self, config: &Config) -> DecoderLayout {
        let mut table = |name| self.projection("", &[(name, config.vocab_size)], config.hidden, false);
        let embedding = table("model.embed_tokens");
        let head = if config.tied_head { embedding } else { table("lm_head") };
        let layers = (0..config.layers()).map(|index| self.layer(config, index)).collect();
        let final_norm = self.norm("model.", "norm", config.hidden);
        DecoderLayout { embedding: embedding.matrix, layers, final_norm, head }
    }

    fn layer(&mut self, config: &Config, index: usize) -> LayerLayout {
        let &Config { hidden, head_dim, .. } = config;
        let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
        let layer = &format!("model.layers.{index}.");
        let attention = &format!("{layer}self_attn.");
        let qkv = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        LayerLayout {
            attention_norm: self.norm(layer, "input_layernorm", hidden),
            qkv: self.inner_projection(config, attention, &qkv, hidden, config.qkv_bias),
            qk_norm: config
                .qk_norm
                .then(|| (self.norm(attention, "q_norm", head_dim), self.norm(attention, "k_norm", head_dim))),
            sinks: config.has_sinks.then(|| self.vector(format!("{attention}sinks"), config.heads)),
            output: self.inner_projection(config, attention, &[("o_proj", hidden)], queries, config.output_bias),
            mlp_norm: self.norm(layer, "post_attention_layernorm", hidden),
            mlp: match config.experts.as_ref().filter(|experts| experts.layers[index]) {
                Some(experts) => self.experts(layer, config, experts),
                None => self.mlp(layer, config),
            },
        }
    }

    fn mlp(&mut self, layer: &str, config @ &Config { hidden, intermediate, .. }: &Config) -> MlpLayout {
        let (gate_up, down): (&[_], _) = if config.shared_mlp {
            (&[("shared_mlp.input_linear", 2 * intermediate)], "shared_mlp.output_linear")
        } else {
            (&[("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)], "mlp.down_proj")
        };
        MlpLayout {
            router: None,
            gate_up: self.inner_projection(config, layer, gate_up, hidden, config.mlp_bias),
            down: self.inner_projection(config, layer, &[(down, hidden)], intermediate, config.mlp_bias),
        }
    }
}
