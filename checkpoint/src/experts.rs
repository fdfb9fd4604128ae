//! What `config.json` says of a mixture of experts: MLPs of which a router gives each token a few.

use rouse_api::Format;
use serde::Deserialize;

use crate::Error;
use crate::checkpoint::CONFIG;
use crate::config::{MAX_DIMENSION, bounded};

/// Of all layers together. The largest real models have about a third as many.
const MAX_EXPERTS: usize = 1 << 16;
/// A step's buffers have a row for each token and expert that it meets, and a GPU's grid has at most 65,535 rows.
const MAX_ACTIVE: usize = 16;
/// A layer's experts are packed as one matrix, and no two may share a panel of it.
const PANEL_ROWS: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    /// In a layer, and for a token.
    pub count: usize,
    pub active: usize,
    /// The inner width of each.
    pub intermediate: usize,
    /// Whether the weights of a token's experts add up to 1. If not, those of all experts do.
    pub normalises: bool,
    /// If there is one, the gate is gpt-oss's: its inputs alternate, and are cut off at this.
    pub limit: Option<f32>,
    /// Per layer, whether it has them in place of one MLP.
    pub(crate) layers: Vec<bool>,
    pub(crate) storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Storage {
    /// As in Granite: a layer's experts share tensors of three dimensions.
    Stacked,
    /// As in Qwen3: each has its own.
    Apart,
    /// As in gpt-oss: stacked, in blocks of MXFP4, and with biases.
    Blocks,
}

#[derive(Deserialize)]
pub(crate) struct RawExperts {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_local_experts: Option<usize>,
    num_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<usize>,
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
    swiglu_limit: Option<f32>,
}

impl RawExperts {
    pub fn count(&self) -> usize {
        self.num_experts.or(self.num_local_experts).unwrap_or(0)
    }

    /// The number of layers has been checked. `None` if no layer has experts.
    pub fn check(&self, storage: Storage) -> Result<Option<Experts>, Error> {
        let count = bounded("num_experts", self.count(), MAX_EXPERTS / self.num_hidden_layers)?;
        let active = bounded("num_experts_per_tok", self.num_experts_per_tok.unwrap_or(0), count.min(MAX_ACTIVE))?;
        let (width, normalises, step, dense) = match storage {
            Storage::Stacked | Storage::Blocks => (self.intermediate_size, true, 1, &[][..]),
            Storage::Apart => (
                self.moe_intermediate_size.unwrap_or(0),
                self.norm_topk_prob == Some(true),
                self.decoder_sparse_step.unwrap_or(1),
                self.mlp_only_layers.as_deref().unwrap_or_default(),
            ),
        };
        let intermediate = bounded("moe_intermediate_size", width, MAX_DIMENSION)?;
        if step == 0 {
            return Err(Error::damaged(CONFIG, "`decoder_sparse_step` is 0"));
        }
        if !self.hidden_size.is_multiple_of(PANEL_ROWS) || !(2 * intermediate).is_multiple_of(PANEL_ROWS) {
            return Err(Error::Unsupported {
                what: format!("an expert that is {} wide outside and {intermediate} inside", self.hidden_size),
                remedy: "the native engine needs multiples of 16 and of 8, so set `engine: vllm`",
            });
        }
        let limit = (storage == Storage::Blocks).then(|| self.swiglu_limit.unwrap_or(7.0));
        let is_in_blocks = [self.hidden_size, intermediate].iter().all(|it| it.is_multiple_of(Format::Mxfp4.group()));
        if limit.is_some_and(|limit| limit <= 0.0 || !is_in_blocks) {
            return Err(Error::damaged(CONFIG, "`swiglu_limit` is not above 0, or a width is no multiple of 32"));
        }
        let has_experts = |layer: usize| (layer + 1).is_multiple_of(step) && !dense.contains(&layer);
        let layers: Vec<bool> = (0..self.num_hidden_layers).map(has_experts).collect();
        Ok(layers.contains(&true).then_some(Experts {
            count,
            active,
            intermediate,
            normalises,
            limit,
            layers,
            storage,
        }))
    }
}
