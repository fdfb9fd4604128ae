//! What a decoder takes of memory in vLLM, estimated from its config. Unlike [`crate::Config`] it reads any
//! architecture, as far as that names its sizes as others do.

mod attention;
mod plan;
mod shape;
mod storage;

use serde_json::Value;

use crate::checkpoint::CONFIG;
use crate::error::parse_json;
use crate::{Error, TensorIndex};
pub use plan::{GPU_SHARE, Shards, VllmPlan};
use shape::Shape;
use storage::Storage;

/// Those that the native engine lacks, and whose estimates have been checked against their publishers' counts.
const CHECKED: [&str; 4] =
    ["DeepseekV3ForCausalLM", "DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM", "Qwen3_5ForConditionalGeneration"];
/// In the names of tensors that vLLM leaves off the device, when it serves text without a draft head.
const UNLOADED: [&str; 6] = ["mtp.", "visual.", "vision", "audio_tower.", "aligner.", "engram.embed"];

/// Bytes, of which each GPU holds either a share or a copy.
#[derive(Clone, Copy, Default)]
struct Split {
    shared: f64,
    copied: f64,
}

impl Split {
    fn on_each(self, gpus: u32) -> f64 {
        self.shared / f64::from(gpus) + self.copied
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Footprint {
    pub vocab_size: usize,
    pub max_context: u32,
    /// Whether the estimate is known to hold for its architecture.
    pub is_checked: bool,
    shape: Box<Shape>,
    storage: Storage,
    /// Of the tensors that are loaded, by their headers.
    stored_bytes: Option<u64>,
}

impl Footprint {
    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        let config: Value = parse_json(CONFIG, json)?;
        let shape = Shape::read(&config)?;
        Ok(Self {
            vocab_size: shape.vocab_size as usize,
            max_context: shape.max_position_embeddings as u32,
            is_checked: config["architectures"][0].as_str().is_some_and(|name| CHECKED.contains(&name)),
            storage: Storage::read(&config),
            shape: shape.into(),
            stored_bytes: None,
        })
    }

    /// The headers know better than any count from the config.
    pub(crate) fn weigh(&mut self, index: &TensorIndex) {
        let layer = |name: &str| name.split_once("layers.")?.1.split('.').next()?.parse::<u32>().ok();
        let is_loaded = |name: &&str| {
            !UNLOADED.iter().any(|part| name.contains(part))
                && layer(name).is_none_or(|layer| f64::from(layer) < self.shape.num_hidden_layers)
        };
        self.stored_bytes = Some(index.names().into_iter().filter(is_loaded).map(|it| index.served_bytes(it)).sum());
    }

    /// Of the experts of all layers, with these widths.
    fn expert_bytes(&self, hidden: f64, width: f64) -> f64 {
        self.shape.expert_layers() * self.shape.experts() * 3.0 * hidden * width * self.storage.expert_bytes
    }

    fn weights(&self) -> Split {
        let (shape, hidden) = (&self.shape, self.shape.hidden_size);
        let mut all = attention::weights(shape, self.storage.bytes);
        let dense = (shape.num_hidden_layers - shape.expert_layers()) * shape.dense_width();
        all.shared += 3.0 * hidden * (dense + shape.expert_layers() * shape.shared_width()) * self.storage.bytes;
        all.shared += self.expert_bytes(hidden, shape.expert_width());
        all.shared += 2.0 * shape.vocab_size * hidden * if shape.tie_word_embeddings == Some(true) { 1.0 } else { 2.0 };
        // Routers and norms.
        all.copied += 2.0 * hidden * (shape.expert_layers() * shape.experts() + 2.0 * shape.num_hidden_layers);
        if let Some(stored) = self.stored_bytes {
            all.shared = (stored as f64 - all.copied).max(0.0);
        }
        all
    }

    /// On each of that many GPUs.
    pub fn weights_bytes(&self, gpus: u32) -> u64 {
        let (hidden, width, count) = (self.shape.hidden_size, self.shape.expert_width(), f64::from(gpus));
        // The kernels for 4-bit experts take whole tiles.
        let tiled = |size: f64, tile: f64| if self.storage.has_tiles { (size / tile).ceil() * tile } else { size };
        let padding = self.expert_bytes(tiled(hidden, 256.0), tiled(width / count, 128.0))
            - self.expert_bytes(hidden, width / count);
        (self.weights().on_each(gpus) + padding) as u64
    }

    /// Whether that is more than the checkpoint holds.
    pub fn is_padded(&self) -> bool {
        self.weights_bytes(1) > self.weights().on_each(1) as u64
    }

    /// Tables that stay in host memory while it serves, at a byte a value and a scale for 32.
    pub fn host_bytes(&self) -> u64 {
        let rows: f64 = self.shape.engram_num_embeddings.iter().flatten().sum();
        (rows * self.shape.engram_head_dim.unwrap_or_default() * 33.0 / 32.0) as u64
    }

    /// Whether its heads can be dealt out to that many GPUs.
    pub fn splits_over(&self, gpus: u32) -> bool {
        let (heads, kv_heads, gpus) =
            (self.shape.num_attention_heads as u32, self.shape.kv_heads() as u32, gpus.max(1));
        heads.is_multiple_of(gpus) && (kv_heads.is_multiple_of(gpus) || gpus.is_multiple_of(kv_heads))
    }
}
