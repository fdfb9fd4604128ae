//! The sizes in a decoder's config, under the names that publishers give them.

use serde::Deserialize;
use serde_json::Value;

use crate::Error;
use crate::checkpoint::CONFIG;
use crate::config::{MAX_DIMENSION, MAX_HEADS, MAX_LAYERS, bounded};

/// Floats, since they only go into estimates, which then cannot overflow.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Shape {
    pub vocab_size: f64,
    pub hidden_size: f64,
    pub num_hidden_layers: f64,
    pub num_attention_heads: f64,
    pub max_position_embeddings: f64,
    num_key_value_heads: Option<f64>,
    head_dim: Option<f64>,
    intermediate_size: Option<f64>,
    pub tie_word_embeddings: Option<bool>,
    pub attn_output_gate: Option<bool>,
    pub layer_types: Option<Vec<String>>,
    pub sliding_window: Option<f64>,

    n_routed_experts: Option<f64>,
    num_local_experts: Option<f64>,
    num_experts: Option<f64>,
    moe_intermediate_size: Option<f64>,
    n_shared_experts: Option<f64>,
    shared_expert_intermediate_size: Option<f64>,
    shared_intermediate_size: Option<f64>,
    first_k_dense_replace: Option<f64>,
    mlp_only_layers: Option<Vec<usize>>,

    // Latent attention.
    pub q_lora_rank: Option<f64>,
    pub kv_lora_rank: Option<f64>,
    pub qk_nope_head_dim: Option<f64>,
    pub qk_rope_head_dim: Option<f64>,
    pub v_head_dim: Option<f64>,

    // Compressed attention.
    pub o_lora_rank: Option<f64>,
    pub o_groups: Option<f64>,
    pub compress_ratios: Option<Vec<f64>>,
    pub kv_source_layer_ids: Option<Vec<usize>>,
    pub index_n_heads: Option<f64>,
    pub index_head_dim: Option<f64>,
    pub engram_num_embeddings: Option<Vec<f64>>,
    pub engram_head_dim: Option<f64>,

    // Recurrent layers: gated delta rules, and Mamba.
    pub linear_num_key_heads: Option<f64>,
    pub linear_key_head_dim: Option<f64>,
    pub linear_num_value_heads: Option<f64>,
    pub linear_value_head_dim: Option<f64>,
    pub mamba_expand: Option<f64>,
    pub mamba_d_state: Option<f64>,
}

impl Shape {
    /// A model that also sees or hears keeps its decoder's under `text_config`.
    pub fn read(config: &Value) -> Result<Self, Error> {
        let mut fields = config.as_object().cloned().unwrap_or_default();
        fields.extend(config["text_config"].as_object().cloned().unwrap_or_default());
        let shape = Self::deserialize(Value::Object(fields)).map_err(|cause| Error::Unsupported {
            what: format!("a {CONFIG} from which no decoder's sizes can be read ({cause})"),
            remedy: "give it the fields that `transformers` saves for Llama",
        })?;
        bounded("vocab_size", shape.vocab_size as usize, MAX_DIMENSION)?;
        bounded("hidden_size", shape.hidden_size as usize, MAX_DIMENSION)?;
        bounded("num_hidden_layers", shape.num_hidden_layers as usize, MAX_LAYERS)?;
        bounded("num_attention_heads", shape.num_attention_heads as usize, MAX_HEADS)?;
        bounded("num_key_value_heads", shape.kv_heads() as usize, MAX_HEADS)?;
        bounded("max_position_embeddings", shape.max_position_embeddings as usize, 1 << 24)?;
        Ok(shape)
    }

    pub fn kv_heads(&self) -> f64 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> f64 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn experts(&self) -> f64 {
        self.n_routed_experts.or(self.num_local_experts).or(self.num_experts).unwrap_or_default()
    }

    pub fn expert_layers(&self) -> f64 {
        let dense =
            self.first_k_dense_replace.unwrap_or_default() + self.mlp_only_layers.iter().flatten().count() as f64;
        if self.experts() > 0.0 { (self.num_hidden_layers - dense).max(0.0) } else { 0.0 }
    }

    pub fn expert_width(&self) -> f64 {
        self.moe_intermediate_size.or(self.intermediate_size).unwrap_or_default()
    }

    pub fn dense_width(&self) -> f64 {
        self.shared_intermediate_size.or(self.intermediate_size).unwrap_or_default()
    }

    /// Of the experts that every token meets.
    pub fn shared_width(&self) -> f64 {
        let counted = self.n_shared_experts.map(|count| count * self.expert_width());
        counted.or(self.shared_expert_intermediate_size).or(self.shared_intermediate_size).unwrap_or_default()
    }
}
