//! From a request's settings to the rules for one pick.

use std::collections::BTreeMap;

use rouse_api::rpc::Sampling;
use rouse_backend::{Adjustment, SampleSpec};

/// For the token after `prompt` and the parts of `output`, without a mask.
pub fn spec(sampling: &Sampling, prompt: &[u32], output: [&[u32]; 2]) -> SampleSpec<'static> {
    SampleSpec {
        adjustments: adjustments(sampling, prompt, output),
        temperature: sampling.temperature,
        min_p: sampling.min_p,
        top_k: sampling.top_k as usize,
        top_p: sampling.top_p,
        draw: draw(sampling.seed, prompt.len() + output[0].len() + output[1].len()),
        ..SampleSpec::GREEDY
    }
}

/// Repetition counts the prompt too; presence and frequency count only the output.
fn adjustments(sampling: &Sampling, prompt: &[u32], output: [&[u32]; 2]) -> Vec<Adjustment> {
    let Sampling { presence_penalty, frequency_penalty, repetition_penalty, .. } = *sampling;
    let neutral = |token: u32| Adjustment { token, penalty: 1.0, bias: 0.0 };
    let mut all = BTreeMap::new();
    if presence_penalty != 0.0 || frequency_penalty != 0.0 {
        for &token in output.into_iter().flatten() {
            all.entry(token).or_insert(Adjustment { bias: -presence_penalty, ..neutral(token) }).bias -=
                frequency_penalty;
        }
    }
    if repetition_penalty != 1.0 {
        for &token in prompt.iter().chain(output.into_iter().flatten()) {
            all.entry(token).or_insert(neutral(token)).penalty = repetition_penalty;
        }
    }
    for (&token, bias) in &sampling.logit_bias {
        all.entry(token).or_insert(neutral(token)).bias += bias;
    }
    all.into_values().collect()
}

/// A uniform number in `[0, 1)` that depends on nothing but its arguments, so a stream can go on
/// from any position on any worker.
fn draw(seed: u64, position: usize) -> f64 {
    let hash = blake3::hash([seed, position as u64].map(u64::to_le_bytes).as_flattened());
    let bits = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
    (bits >> 11) as f64 / (1u64 << 53) as f64
}
