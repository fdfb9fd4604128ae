//! The decoder of gpt-oss, Granite, Llama, Mistral and Qwen, written once over the back-end trait.

use std::ops::RangeInclusive;

use rouse_backend::{
    Allocation, AttentionShape, Backend, Batch, Norm, Precision, Result, Sample, SampleSpec, Sight, StepLimits,
};
use rouse_checkpoint::{Config, DecoderLayout, VectorId};

use crate::mlp::Mlps;
use crate::weights::{Adapted, Weights};

/// What a decoder has room for.
#[derive(Clone)]
pub struct Sizes {
    pub step_tokens: usize,
    pub max_batch: usize,
    pub max_context: usize,
    pub blocks: RangeInclusive<usize>,
}

pub struct Decoder<B: Backend> {
    pub config: Config,
    layout: DecoderLayout,
    weights: Weights<B>,
    kv: B::Kv,
    step: B::Step,
    residual: B::Buffer,
    normed: B::Buffer,
    branch: B::Buffer,
    qkv: B::Buffer,
    attended: B::Buffer,
    mlps: Mlps<B>,
    logits: B::Buffer,
}

pub fn attention_shape(config: &Config) -> AttentionShape {
    AttentionShape {
        layers: config.block_layers(),
        tables: config.freed_window.map_or(1, |_| 2),
        heads: config.heads,
        kv_heads: config.kv_heads,
        head_dim: config.head_dim,
        scale: config.attention_scale,
        rope_frequencies: config.rope_frequencies.clone(),
    }
}

impl<B: Backend> Decoder<B> {
    pub fn new(
        backend: &B,
        addresses: &B::Addresses,
        config: Config,
        weights: Weights<B>,
        Sizes { step_tokens, max_batch, max_context, blocks }: Sizes,
    ) -> Result<Self> {
        let shape = attention_shape(&config);
        let limits = StepLimits {
            rows: step_tokens,
            sequences: max_batch,
            context: max_context,
            widest_input: config.widest_input(),
            vocabulary: config.vocab_size,
            has_experts: config.experts.is_some(),
        };
        let buffer = |width| backend.buffer(addresses, [step_tokens, width], Precision::Half);
        Ok(Self {
            kv: backend.kv(addresses, &shape, blocks)?,
            step: backend.step(addresses, &shape, limits)?,
            residual: backend.buffer(addresses, [step_tokens, config.hidden], Precision::Full)?,
            normed: buffer(config.hidden)?,
            branch: buffer(config.hidden)?,
            qkv: buffer(config.qkv_width())?,
            attended: buffer(config.heads * config.head_dim)?,
            mlps: Mlps::new(backend, addresses, &config, step_tokens)?,
            logits: backend.buffer(addresses, [max_batch, config.vocab_size], Precision::Full)?,
            layout: DecoderLayout::of(&config).expect("an encoder is served by an embedder"),
            config,
            weights,
        })
    }

    pub fn kv_mut(&mut self) -> &mut B::Kv {
        &mut self.kv
    }

    pub fn measured_bytes(&self) -> u64 {
        let Self { residual, normed, branch, qkv, attended, logits, .. } = self;
        let buffers = [residual, normed, branch, qkv, attended, logits];
        let rest = [
            self.weights.measured_bytes(),
            self.kv.measured_bytes(),
            self.step.measured_bytes(),
            self.mlps.measured_bytes(),
        ];
        buffers.map(Allocation::measured_bytes).into_iter().chain(rest).sum()
    }

    /// Stores the batch's KV, and leaves on the device what [`Self::sample`] needs. `adapters` has that of each span, or is
    /// empty.
    pub fn forward(&mut self, backend: &B, batch: &Batch, adapters: &[Option<&B::Adapter>]) -> Result<()> {
        let Self { config, weights, kv, step, residual, normed, branch, qkv, attended, mlps, .. } = self;
        let layout = &self.layout;
        let norm = |id: VectorId| Norm { weight: &weights[id], epsilon: config.norm_epsilon };
        let adapted = Adapted { weights, adapters };
        let project = |step: &mut B::Step, input: &B::Buffer, with, out: &mut B::Buffer| {
            adapted.project(backend, step, input, with, out)
        };
        let scale = config.residual_scale;

        backend.stage_adapted(step, batch, adapters)?;
        backend.pass(step, |step| {
            backend.embed(step, &weights[layout.embedding], config.embedding_scale, residual)?;
            for (index, layer) in layout.layers.iter().enumerate() {
                backend.add_norm(
                    residual,
                    (index > 0).then_some((branch, scale)),
                    norm(layer.attention_norm),
                    normed,
                )?;
                project(step, normed, layer.qkv, qkv)?;
                let (sinks, is_last) = (layer.sinks.map(|id| &weights[id]), index + 1 == layout.layers.len());
                let sight = Sight { layer: config.kv_layer(index), window: config.windows[index], sinks, is_last };
                backend.rope_and_store(step, qkv, layer.qk_norm.map(|(q, k)| [norm(q), norm(k)]), kv, sight.layer)?;
                backend.attend(step, qkv, kv, sight, attended)?;
                if is_last {
                    // All KV is stored, so nothing more is needed of the other rows.
                    backend.keep_sampled(step, attended)?;
                    backend.keep_sampled(step, residual)?;
                }
                project(step, attended, layer.output, branch)?;

                backend.add_norm(residual, Some((branch, scale)), norm(layer.mlp_norm), normed)?;
                mlps.run(backend, step, &adapted, &layer.mlp, normed, branch)?;
            }
            backend.add_norm(residual, Some((branch, scale)), norm(layout.final_norm), normed)?;
            if B::LOGITS_FOLLOW_MASKS {
                Ok(())
            } else {
                weights.project(backend, step, normed, layout.head, &mut self.logits)
            }
        })
    }

    pub fn sample(&mut self, backend: &B, specs: &[SampleSpec<'_>]) -> Result<()> {
        if B::LOGITS_FOLLOW_MASKS {
            let head = &self.weights[self.layout.head.matrix];
            backend.project_allowed(&mut self.step, &self.normed, head, specs, &mut self.logits)?;
        }
        backend.sample(&mut self.step, &mut self.logits, self.config.logit_scale, specs)
    }

    pub fn picks(&mut self, backend: &B) -> Result<Vec<Option<Sample>>> {
        backend.picks(&mut self.step)
    }
}
