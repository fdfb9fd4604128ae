//! How fast a model runs and how large its requests are, lately.

use std::time::Duration;

use rouse_api::rpc::Rates;
use rouse_backend::Batch;

/// The weight that older samples keep at each new one.
const MEMORY: f32 = 0.98;

#[derive(Clone, Copy, Default)]
pub struct Ratio {
    above: f32,
    below: f32,
}

impl Ratio {
    pub fn add(&mut self, above: f32, below: f32) {
        (self.above, self.below) = (self.above * MEMORY + above, self.below * MEMORY + below);
    }

    /// As if there had also been `weight` of samples with the value `prior`.
    pub fn beside(self, prior: f32, weight: f32) -> f32 {
        (self.above + prior * weight) / (self.below + weight)
    }

    pub fn get(&self) -> Option<f32> {
        (self.below > 0.0).then(|| self.above / self.below)
    }
}

#[derive(Default)]
pub struct Meter {
    prefill: Ratio,
    step: Ratio,
    prompt: Ratio,
    output: Ratio,
}

impl Meter {
    /// `tokens` are those that it gave.
    pub fn step(&mut self, batch: &Batch, tokens: usize, took: Duration) {
        if batch.only_decodes() {
            self.step.add(took.as_secs_f32(), (tokens as f32 / batch.spans().len() as f32).max(1.0));
        } else {
            self.prefill.add(batch.tokens().len() as f32, took.as_secs_f32());
        }
    }

    /// Of a request whose steps cannot be seen.
    pub fn whole_request(&mut self, computed: usize, first_token: Duration, output: usize, rest: Duration) {
        self.prefill.add(computed as f32, first_token.as_secs_f32());
        self.step.add(rest.as_secs_f32(), output.saturating_sub(1) as f32);
        self.request(computed, output);
    }

    pub fn request(&mut self, computed_prompt_tokens: usize, output_tokens: usize) {
        self.prompt.add(computed_prompt_tokens as f32, 1.0);
        self.output.add(output_tokens as f32, 1.0);
    }

    pub fn rates(&self) -> Option<Rates> {
        Some(Rates {
            prefill_tokens_per_second: self.prefill.get().or(self.step.get().map(f32::recip))?,
            step_seconds: self.step.get().unwrap_or_default(),
            prompt_tokens: self.prompt.get()?,
            output_tokens: self.output.get()?,
        })
    }
}
