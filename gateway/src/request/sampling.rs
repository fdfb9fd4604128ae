//! The sampling fields, over the checkpoint's own defaults.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use rouse_api::rpc::{Description, Sampling};
use serde::de::DeserializeOwned;
use serde_json::Number;

use super::Body;
use crate::error::ApiError;

const MAX_BIAS: f32 = 100.0;

impl Body {
    pub(super) fn number<T: DeserializeOwned + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ApiError> {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => Err(ApiError::invalid(
                name,
                format!("is {value}; use a value from {} to {}", range.start(), range.end()),
            )),
            value => Ok(value),
        }
    }

    pub(super) fn sampling(&mut self, model: &Description) -> Result<Sampling, ApiError> {
        let defaults = model.sampling.clone().unwrap_or_else(Sampling::neutral);
        let seed = self.take::<Number>("seed")?.map(|seed| {
            seed.as_u64()
                .or(seed.as_i64().map(i64::cast_unsigned))
                .ok_or_else(|| ApiError::invalid("seed", "must be a whole number of 64 bits"))
        });
        let bias = |(token, bias): (String, f32)| match token.parse::<u32>() {
            Ok(token) if token < model.vocab_size && bias.abs() <= MAX_BIAS => Ok((token, bias)),
            _ => Err(ApiError::invalid(
                "logit_bias",
                format!("must map token ids below {} to numbers from -{MAX_BIAS} to {MAX_BIAS}", model.vocab_size),
            )),
        };
        Ok(Sampling {
            temperature: self.number("temperature", 0.0..=2.0)?.unwrap_or(defaults.temperature),
            // vLLM's clients write -1 for no limit.
            top_k: self.number("top_k", -1..=i32::MAX)?.map_or(defaults.top_k, |count| count.max(0).cast_unsigned()),
            top_p: self.number("top_p", 0.0..=1.0)?.unwrap_or(defaults.top_p),
            min_p: self.number("min_p", 0.0..=1.0)?.unwrap_or(defaults.min_p),
            seed: seed.transpose()?.unwrap_or_else(rand::random),
            presence_penalty: self.number("presence_penalty", -2.0..=2.0)?.unwrap_or_default(),
            frequency_penalty: self.number("frequency_penalty", -2.0..=2.0)?.unwrap_or_default(),
            repetition_penalty: self.number("repetition_penalty", 0.01..=100.0)?.unwrap_or(defaults.repetition_penalty),
            logit_bias: self
                .take::<BTreeMap<String, f32>>("logit_bias")?
                .into_iter()
                .flatten()
                .map(bias)
                .collect::<Result<_, _>>()?,
        })
    }
}
