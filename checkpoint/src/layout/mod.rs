//! Which tensors a decoder loads, and how they are fused. The worker loads by this list and the
//! memory plan sums it, so the two cannot disagree.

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

#[derive(Debug)]
pub struct LayerLayout {
    pub attention_norm: VectorId,
    pub qkv: Projection,
    /// The norms of each query head and of each key head.
    pub qk_norm: Option<(VectorId, VectorId)>,
    pub output: Projection,
    pub mlp_norm: VectorId,
    /// Gate rows, then up rows.
    pub gate_up: Projection,
    pub down: Projection,
}

#[derive(Debug)]
pub struct Layout {
    pub matrices: Vec<Weight>,
    pub vectors: Vec<Weight>,
    pub embedding: MatrixId,
    pub layers: Vec<LayerLayout>,
    pub final_norm: VectorId,
    pub head: Projection,
}

#[derive(Default)]
struct Builder {
    matrices: Vec<Weight>,
    vectors: Vec<Weight>,
}

impl Builder {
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

    fn layer(&mut self, config: &Config, index: usize) -> LayerLayout {
        let &Config { hidden, intermediate, head_dim, .. } = config;
        let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
        let layer = &format!("model.layers.{index}.");
        let attention = &format!("{layer}self_attn.");
        let qkv = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        let (gate_up, down): (&[_], _) = if config.shared_mlp {
            (&[("shared_mlp.input_linear", 2 * intermediate)], "shared_mlp.output_linear")
        } else {
            (&[("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)], "mlp.down_proj")
        };
        LayerLayout {
            attention_norm: self.norm(layer, "input_layernorm", hidden),
            qkv: self.projection(attention, &qkv, hidden, config.qkv_bias),
            qk_norm: config
                .qk_norm
                .then(|| (self.norm(attention, "q_norm", head_dim), self.norm(attention, "k_norm", head_dim))),
            output: self.projection(attention, &[("o_proj", hidden)], queries, config.output_bias),
            mlp_norm: self.norm(layer, "post_attention_layernorm", hidden),
            gate_up: self.projection(layer, gate_up, hidden, config.mlp_bias),
            down: self.projection(layer, &[(down, hidden)], intermediate, config.mlp_bias),
        }
    }
}

impl Layout {
    pub fn of(config: &Config) -> Self {
        let mut builder = Builder::default();
        let mut table = |name| builder.projection("", &[(name, config.vocab_size)], config.hidden, false);
        let embedding = table("model.embed_tokens");
        let head = if config.tied_head { embedding } else { table("lm_head") };
        let layers = (0..config.layers()).map(|index| builder.layer(config, index)).collect();
        let final_norm = builder.norm("model.", "norm", config.hidden);
        let Builder { matrices, vectors } = builder;
        Self { matrices, vectors, embedding: embedding.matrix, layers, final_norm, head }
    }
}
