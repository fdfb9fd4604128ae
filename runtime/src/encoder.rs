//! BERT's encoder, written once over the back-end trait.

use rouse_backend::{Allocation, BLOCK_TOKENS, Backend, Batch, LayerNorm, Precision, Result, Sight, StepLimits};
use rouse_checkpoint::{Config, EncoderLayout, LayerNormLayout};

use crate::decoder::attention_shape;
use crate::weights::Weights;

pub struct Encoder<B: Backend> {
    epsilon: f32,
    layout: EncoderLayout,
    weights: Weights<B>,
    /// Of the layer that is being computed.
    kv: B::Kv,
    step: B::Step,
    /// The same rows, as attention is to see them.
    attending: B::Step,
    residual: B::Buffer,
    normed: B::Buffer,
    branch: B::Buffer,
    qkv: B::Buffer,
    attended: B::Buffer,
    inner: B::Buffer,
}

impl<B: Backend> Encoder<B> {
    /// A batch may have `rows` tokens, in the blocks that so many fill.
    pub fn new(
        backend: &B,
        addresses: &B::Addresses,
        config: &Config,
        weights: Weights<B>,
        rows: usize,
    ) -> Result<Self> {
        let (shape, blocks) = (attention_shape(config), rows / BLOCK_TOKENS);
        let (context, widest_input) = (config.max_context as usize, config.widest_input());
        let limits = StepLimits { rows, sequences: blocks, context, widest_input, vocabulary: 1, has_experts: false };
        let buffer = |width| backend.buffer(addresses, [rows, width], Precision::Half);
        Ok(Self {
            epsilon: config.norm_epsilon,
            layout: EncoderLayout::of(config).expect("only an encoder is served by an embedder"),
            weights,
            kv: backend.kv(addresses, &shape, blocks..=blocks)?,
            step: backend.step(addresses, &shape, limits)?,
            attending: backend.step(addresses, &shape, StepLimits { sequences: rows, widest_input: 1, ..limits })?,
            residual: backend.buffer(addresses, [rows, config.hidden], Precision::Full)?,
            normed: buffer(config.hidden)?,
            branch: buffer(config.hidden)?,
            qkv: buffer(config.qkv_width())?,
            attended: buffer(config.heads * config.head_dim)?,
            inner: buffer(config.intermediate)?,
        })
    }

    pub fn measured_bytes(&self) -> u64 {
        let buffers = [&self.residual, &self.normed, &self.branch, &self.qkv, &self.attended, &self.inner];
        let steps = [&self.step, &self.attending].map(Allocation::measured_bytes);
        let rest = [self.weights.measured_bytes(), self.kv.measured_bytes()];
        buffers.map(Allocation::measured_bytes).into_iter().chain(steps).chain(rest).sum()
    }

    /// The last state of each token, end to end. Every text must be whole.
    pub fn forward(&mut self, backend: &B, batch: &Batch) -> Result<Vec<f32>> {
        let Self { epsilon, layout, weights, kv, step, attending, residual, normed, branch, qkv, attended, inner } =
            self;
        let norm = |ids: LayerNormLayout| LayerNorm {
            weight: &weights[ids.weight],
            bias: &weights[ids.bias],
            epsilon: *epsilon,
        };
        backend.stage(step, batch)?;
        backend.stage(attending, &batch.seeing_all())?;
        backend.embed(step, &weights[layout.words], 1.0, residual)?;
        backend.add_positions(step, &weights[layout.positions], &weights[layout.token_types], residual)?;
        backend.add_layer_norm(residual, None, norm(layout.first_norm), normed)?;
        for layer in &layout.layers {
            weights.project(backend, step, normed, layer.qkv, qkv)?;
            // Its frequencies are 0, so nothing is rotated.
            backend.rope_and_store(step, qkv, None, kv, 0)?;
            backend.attend(
                attending,
                qkv,
                kv,
                Sight { layer: 0, window: None, sinks: None, is_last: false },
                attended,
            )?;
            weights.project(backend, step, attended, layer.output, branch)?;
            backend.add_layer_norm(residual, Some(branch), norm(layer.attention_norm), normed)?;

            weights.project(backend, step, normed, layer.up, inner)?;
            backend.gelu(inner)?;
            weights.project(backend, step, inner, layer.down, branch)?;
            backend.add_layer_norm(residual, Some(branch), norm(layer.mlp_norm), normed)?;
        }
        backend.read_rows(residual)
    }
}
