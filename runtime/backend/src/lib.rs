//! What a device must do to run a model.
//!
//! Each method is one operation on a whole batch, and all values stay on the device. A step goes up
//! once, in [`Backend::stage`], and only token ids come back, from [`Backend::sample`]. Everything
//! between may merely be queued, so the host is free to fill masks meanwhile.

mod batch;
mod sampling;

pub use batch::{Batch, Span};
pub use bytes::Bytes;
pub use half::bf16;
pub use sampling::{Adjustment, Logprobs, Sample, SampleSpec};

/// Tokens in one block of KV.
pub const BLOCK_TOKENS: usize = 16;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

pub type Result<T> = std::result::Result<T, DeviceError>;

#[derive(Clone, Debug)]
pub struct AttentionShape {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Radians per position, for each pair of dimensions `(i, i + head_dim / 2)`.
    pub rope_frequencies: Vec<f32>,
}

/// An RMS norm.
pub struct Norm<'a, B: Backend> {
    pub weight: &'a B::Vector,
    pub epsilon: f32,
}

/// How many tokens the scheduler should put in a step.
#[derive(Clone, Copy, Debug)]
pub struct StepBudget {
    /// When only prompts are being read.
    pub prefill: usize,
    /// When streams are waiting for their next token.
    pub mixed: usize,
}

/// Something that lies in a device's memory.
pub trait Allocation: Send {
    /// The memory that it takes now, as the system reports it.
    fn measured_bytes(&self) -> u64;
}

pub trait Backend: Sized + Send + Sync + 'static {
    /// Weights, in whatever order the device reads fastest.
    type Matrix: Allocation;
    type Vector: Send;
    /// Activations, a row per token. The operation that writes a buffer sets its number of rows.
    type Buffer: Allocation;
    /// Paged keys and values of every layer.
    type Kv: Allocation;
    /// The staged batch, and scratch space for it.
    type Step: Allocation;

    /// Names the order that [`Self::pack`] writes. It must change whenever that does, since packed
    /// weights are kept on disk.
    const PACKING: &'static str;
    /// A packed matrix is a run of panels of this many rows, the last filled up with zeros.
    const PANEL_ROWS: usize;

    fn budget(&self) -> StepBudget;

    // Packing, allocating and loading may happen on any thread, while other models run.

    /// Stores whole rows of little-endian BF16 values in a panel, from its row `first_row` on.
    fn pack(panel: &mut [u8], first_row: usize, rows: &[u8]);
    /// Brings packed weights, which are aligned to 64 bytes, from host memory onto the device.
    fn matrix(&self, packed: Bytes, rows: usize, columns: usize) -> Result<Self::Matrix>;
    fn vector(&self, values: &[f32]) -> Result<Self::Vector>;
    fn buffer(&self, max_rows: usize, width: usize) -> Result<Self::Buffer>;
    /// Addresses for this many blocks. A block takes memory once it is written.
    fn kv(&self, shape: &AttentionShape, blocks: usize) -> Result<Self::Kv>;
    /// `widest_input` is the most columns of any matrix that the step will use.
    fn step(&self, shape: &AttentionShape, max_rows: usize, widest_input: usize) -> Result<Self::Step>;

    // The rest is called by the engine's thread alone, in order.

    /// Gives back the memory of all blocks but the first `blocks`.
    fn trim_kv(&self, kv: &mut Self::Kv, blocks: usize) -> Result<()>;
    /// A block's content in host memory, from where [`Self::write_block`] can put it in any block.
    fn read_block(&self, kv: &Self::Kv, block: u32) -> Result<Vec<u8>>;
    fn write_block(&self, kv: &mut Self::Kv, block: u32, content: &[u8]) -> Result<()>;

    fn stage(&self, step: &mut Self::Step, batch: &Batch) -> Result<()>;

    /// `out = scale * table[token]`.
    fn embed(&self, step: &Self::Step, table: &Self::Matrix, scale: f32, out: &mut Self::Buffer) -> Result<()>;

    /// `residual += scale * branch`, then `out = norm(residual)`.
    fn add_norm(
        &self,
        residual: &mut Self::Buffer,
        branch: Option<(&Self::Buffer, f32)>,
        norm: Norm<'_, Self>,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// `out = input * matrixᵀ + bias`.
    fn project(
        &self,
        step: &mut Self::Step,
        input: &Self::Buffer,
        matrix: &Self::Matrix,
        bias: Option<&Self::Vector>,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// Norms each query and key head, rotates them in place, and stores the keys and values.
    fn rope_and_store(
        &self,
        step: &Self::Step,
        qkv: &mut Self::Buffer,
        qk_norm: Option<[Norm<'_, Self>; 2]>,
        kv: &mut Self::Kv,
        layer: usize,
    ) -> Result<()>;

    /// Causal attention of each row over the last `window` positions of its sequence.
    fn attend(
        &self,
        step: &Self::Step,
        qkv: &Self::Buffer,
        kv: &Self::Kv,
        layer: usize,
        window: Option<usize>,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// `out = silu(gate) * up`, where a row of `gate_up` is the gate and then the up values.
    fn gate(&self, gate_up: &Self::Buffer, out: &mut Self::Buffer) -> Result<()>;

    /// Copies the last row of each span that samples.
    fn gather(&self, step: &Self::Step, input: &Self::Buffer, out: &mut Self::Buffer) -> Result<()>;

    /// Picks a token from each row of `scale * logits`, which it may overwrite. A row gives `None`
    /// if no allowed token has a finite logit. This is the one call that waits for the device.
    fn sample(&self, logits: &mut Self::Buffer, scale: f32, specs: &[SampleSpec<'_>]) -> Result<Vec<Option<Sample>>>;
}
