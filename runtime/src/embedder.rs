//! One serving embedding model on the engine's thread. A step takes as many whole texts as fit, in order of arrival.

use std::collections::VecDeque;
use std::time::Instant;

use rouse_api::rpc::{Allowance, Pooling, Usage};
use rouse_backend::{BLOCK_TOKENS, Backend, Batch, Packing, Result, Token};
use rouse_checkpoint::MemoryPlan;
use tonic::Status;

use crate::encoder::Encoder;
use crate::load::{Image, Packed, Uploaded};
use crate::meter::Meter;
use crate::replica::Keepsake;
use crate::sequence::Sequence;
use crate::serving::{Serving, failure};
use crate::share::Claim;

pub struct Embedder<B: Backend> {
    encoder: Encoder<B>,
    /// Those that a step can fill.
    blocks: Vec<u32>,
    waiting: VecDeque<Sequence>,
    meter: Meter,
    planned_bytes: u64,
    measured_bytes: u64,
}

/// Of length 1, or `None` if the states are no numbers.
fn pool(states: &[f32], width: usize, pooling: Pooling) -> Option<Vec<f32>> {
    let mut sum = vec![0.0; width];
    for state in states.chunks_exact(width).take(if pooling == Pooling::First { 1 } else { usize::MAX }) {
        sum.iter_mut().zip(state).for_each(|(sum, value)| *sum += value);
    }
    let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt();
    length.is_normal().then(|| sum.into_iter().map(|value| value / length).collect())
}

impl<B: Backend> Embedder<B> {
    pub fn new(
        backend: &B,
        model: &Packed,
        uploaded: &Uploaded<B>,
        plan: &MemoryPlan,
        allowance: &Allowance,
    ) -> Result<Self> {
        let packing = Packing { host: &model.weights, store: &uploaded.store };
        let weights = Image::all(backend, &model.configs).remove(0).weights(backend, &packing)?;
        let encoder = Encoder::new(backend, &uploaded.addresses, &model.configs.target, weights, plan.step_tokens)?;
        Ok(Self {
            blocks: (0..(plan.step_tokens / BLOCK_TOKENS) as u32).collect(),
            waiting: VecDeque::new(),
            meter: Meter::default(),
            planned_bytes: allowance.device_bytes,
            measured_bytes: encoder.measured_bytes(),
            encoder,
        })
    }

    /// Its spans are those of the first who wait.
    fn next_batch(&mut self) -> Batch {
        self.waiting.retain_mut(|text| !text.has_ended());
        let trial = self.waiting.iter().position(Sequence::is_on_trial);
        trial.into_iter().for_each(|index| self.waiting.swap(0, index));
        let (mut batch, mut free) = (Batch::default(), &self.blocks[..]);
        for text in self.waiting.iter().take(trial.map_or(usize::MAX, |_| 1)) {
            let Some(own) = free.split_off(..text.tokens.len().div_ceil(BLOCK_TOKENS)) else { break };
            batch.push(text.tokens.iter().copied().map(Token::Known), 0, own, 0);
        }
        batch
    }
}

impl<B: Backend> Serving<B> for Embedder<B> {
    fn submit(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    /// No text waits for memory.
    fn set_draining(&mut self, _: bool) {}

    fn requests(&self) -> usize {
        self.waiting.len()
    }

    fn has_trial(&self) -> bool {
        self.waiting.iter().any(Sequence::is_on_trial)
    }

    /// It has no use for more than its plan.
    fn claim(&self) -> Claim {
        Claim { block_bytes: 1, ..Claim::default() }
    }

    fn resize(&mut self, _: &B, _: usize, _: bool) {}

    fn step(&mut self, backend: &B) -> bool {
        let (began, batch) = (Instant::now(), self.next_batch());
        if batch.tokens().is_empty() {
            return false;
        }
        let states = self.encoder.forward(backend, &batch);
        self.meter.step(&batch, 0, began.elapsed());
        for (span, text) in batch.spans().iter().zip(self.waiting.drain(..batch.spans().len())) {
            self.meter.request(span.rows.len(), 1);
            match &states {
                Ok(states) => {
                    let width = states.len() / batch.tokens().len();
                    let embedding = pool(&states[span.rows.start * width..span.rows.end * width], width, text.pooling);
                    let damaged = "the model's embedding is not numbers; check that its weights are intact";
                    text.end_with(embedding.ok_or_else(|| Status::internal(damaged)));
                }
                Err(error) => failure(backend, error).into_iter().for_each(|status| text.fail(status)),
            }
        }
        true
    }

    fn measure(&mut self) {
        self.measured_bytes = self.encoder.measured_bytes();
    }

    fn usage(&self) -> Usage {
        Usage {
            measured_bytes: self.measured_bytes,
            needed_bytes: self.planned_bytes,
            requests: self.requests() as u32,
            rates: self.meter.rates(),
            ..Usage::default()
        }
    }

    fn park(self: Box<Self>, _: &B) -> Keepsake {
        Keepsake::default()
    }
}
