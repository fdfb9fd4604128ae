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
}

impl RopeParameters {
    /// Radians per position, for each pair of a head's dimensions.
    pub fn frequencies(&self, theta: Option<f64>, head_dim: usize) -> Result<Vec<f32>, Error> {
        let theta = self.rope_theta.or(theta).unwrap_or(10_000.0);
        let base = (0..head_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64));
        let need = |value: Option<f64>, name: &str| {
            value.filter(|v| *v > 0.0).ok_or_else(|| Error::damaged(CONFIG, format!("its rope scaling lacks `{name}`")))
        };
        match self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default") {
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
            other => Err(Error::Unsupported {
                what: format!("rope scaling of type `{other}`"),
                remedy: crate::config::VLLM_REMEDY,
            }),
        }
    }
}
