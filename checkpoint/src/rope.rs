//! The frequencies of rotary position embeddings.

use std::f64::consts::TAU;

use serde::Deserialize;

use crate::Error;
use crate::checkpoint::CONFIG;

/// `rope_scaling`, or `rope_parameters` as `transformers` 5 writes it.
#[derive(Default, Deserialize)]
pub(crate) struct RopeParameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

impl RopeParameters {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default")
    }

    /// YaRN lengthens queries and keys alike, which is the same as multiplying their scores by this.
    pub fn score_scale(&self) -> f32 {
        let length = |weight: f64| 1.0 + 0.1 * weight * self.factor.unwrap_or(1.0).max(1.0).ln();
        let given = self.mscale.zip(self.mscale_all_dim).filter(|(own, all)| own * all != 0.0);
        let usual = given.map_or(length(1.0), |(own, all)| length(own) / length(all));
        if self.kind() == "yarn" { self.attention_factor.unwrap_or(usual).powi(2) as f32 } else { 1.0 }
    }

    /// Radians per position, for each pair of a head's dimensions.
    pub fn frequencies(&self, theta: Option<f64>, head_dim: usize) -> Result<Vec<f32>, Error> {
        let theta = self.rope_theta.or(theta).unwrap_or(10_000.0);
        let base = (0..head_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64));
        let need = |value: Option<f64>, name: &str| {
            value.filter(|v| *v > 0.0).ok_or_else(|| Error::damaged(CONFIG, format!("its rope scaling lacks `{name}`")))
        };
        match self.kind() {
            "default" => Ok(base.map(|frequency| frequency as f32).collect()),
            "linear" => {
                let factor = need(self.factor, "factor")?;
                Ok(base.map(|frequency| (frequency / factor) as f32).collect())
            }
            "llama3" => {
                let factor = need(self.factor, "factor")?;
                let low = need(self.low_freq_factor, "low_freq_factor")?;
                let high = need(self.high_freq_factor, "high_freq_factor")?;
                let context = need(self.original_max_position_embeddings, "original_max_position_embeddings")?;
                // Pairs that turn often within the original context stay, slow ones are stretched
                // by the factor, and those between are blended.
                let scale = |frequency: f64| {
                    let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    (frequency * (kept + (1.0 - kept) / factor)) as f32
                };
                Ok(base.map(scale).collect())
            }
            "yarn" => {
                let factor = need(self.factor, "factor")?;
                let context = need(self.original_max_position_embeddings, "original_max_position_embeddings")?;
                // As above, but blended by the pairs' numbers, between those that turn so many times.
                let pair_of = |turns: f64| head_dim as f64 * (context / (turns * TAU)).ln() / (2.0 * theta.ln());
                let (low, high) = (pair_of(self.beta_fast.unwrap_or(32.0)), pair_of(self.beta_slow.unwrap_or(1.0)));
                let (low, high) = if self.truncate == Some(false) { (low, high) } else { (low.floor(), high.ceil()) };
                let (low, high) = (low.max(0.0), high.min(head_dim as f64 - 1.0));
                let scale = |(pair, frequency): (usize, f64)| {
                    let stretched = ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
                    (frequency * (1.0 - stretched + stretched / factor)) as f32
                };
                Ok(base.enumerate().map(scale).collect())
            }
            other => Err(Error::Unsupported {
                what: format!("rope scaling of type `{other}`"),
                remedy: crate::config::VLLM_REMEDY,
            }),
        }
    }
}
