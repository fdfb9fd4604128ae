//! What a model needs of a device's memory, from its config alone.

use rouse_api::rpc::Allowance;

use crate::{Config, Error, Layout, Weight};

/// Tokens in one block of KV, which is the unit of allocation and of prefix sharing.
pub const BLOCK_TOKENS: usize = 16;
/// The most tokens in one forward pass, which sizes the workspace.
pub const STEP_TOKENS: usize = 512;
/// A model is given room for one context or this many tokens, whichever is less, or it is refused.
const KV_FLOOR_TOKENS: u64 = 8192;

const BF16_BYTES: u64 = 2;
const F32_BYTES: u64 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryPlan {
    pub weights_bytes: u64,
    pub workspace_bytes: u64,
    pub kv_bytes_per_token: u64,
    context: u32,
    max_batch: u32,
}

fn whole_blocks(tokens: u64) -> u64 {
    tokens.next_multiple_of(BLOCK_TOKENS as u64)
}

impl MemoryPlan {
    pub fn new(config: &Config, max_context: Option<u32>, max_batch: u32) -> Self {
        let layout = Layout::of(config);
        let elements = |weights: &[Weight]| weights.iter().map(|w| (w.rows() * w.columns) as u64).sum::<u64>();
        let queries = config.heads * config.head_dim;
        // The residual stream, its norm and a branch; QKV and attention; gate, up and their product;
        // and one more copy of the widest input, as a projection reads it.
        let widest_input = config.intermediate.max(config.hidden).max(queries);
        let per_token = 3 * config.hidden + config.qkv_width() + queries + 3 * config.intermediate + widest_input;
        let per_sequence = config.vocab_size + config.hidden;
        Self {
            weights_bytes: elements(&layout.matrices) * BF16_BYTES + elements(&layout.vectors) * F32_BYTES,
            workspace_bytes: (STEP_TOKENS * per_token + max_batch as usize * per_sequence) as u64 * F32_BYTES,
            kv_bytes_per_token: (config.layers() * 2 * config.kv_heads * config.head_dim) as u64 * BF16_BYTES,
            context: max_context.map_or(config.max_context, |wanted| wanted.min(config.max_context)),
            max_batch,
        }
    }

    /// The context that was asked for, as far as the checkpoint has it.
    pub fn context(&self) -> u32 {
        self.context
    }

    /// The least that the model can be served in.
    pub fn total_bytes(&self) -> u64 {
        let floor = whole_blocks(KV_FLOOR_TOKENS.min(self.context.into()));
        self.weights_bytes + self.workspace_bytes + floor * self.kv_bytes_per_token
    }

    /// Turns the memory beyond weights and workspace into KV. A context never exceeds the KV, so a
    /// request that is alone can always finish.
    pub fn fit(&self, available: u64) -> Result<Allowance, Error> {
        let room = available.saturating_sub(self.weights_bytes + self.workspace_bytes) / self.kv_bytes_per_token;
        let room = room - room % BLOCK_TOKENS as u64;
        if available < self.total_bytes() {
            return Err(Error::DoesNotFit {
                needed: self.total_bytes(),
                available,
                fitting_context: (room > 0).then_some(room),
            });
        }
        let kv_tokens = room.min(whole_blocks(self.context.into()) * u64::from(self.max_batch));
        Ok(Allowance { max_context: kv_tokens.min(self.context.into()) as u32, max_batch: self.max_batch, kv_tokens })
    }
}
