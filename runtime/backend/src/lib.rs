//! What a device must do to run a model.
//!
//! Each method is one operation on a whole batch, and all values stay on the device. A step goes up
//! once, in [`Backend::stage`], and only token ids come back, from [`Backend::picks`]. Everything
//! between may merely be queued, so the host is free to fill masks and to stage the next step.

mod adapter;
mod batch;
mod experts;
mod sampling;

use std::ops::{Range, RangeInclusive};

pub use adapter::{LowRank, MAX_RANK, MAX_UPS, PackedAdapter, Placed, Up};
pub use batch::{Batch, Span, Token};
pub use bytes::Bytes;
pub use experts::{ExpertInput, Mixture};
pub use half::bf16;
pub use rouse_api::rpc::{DeviceReport, Quantization};
pub use rouse_api::{Device, Format};
pub use sampling::{Adjustment, Logprobs, MAX_ALTERNATIVES, Sample, SampleSpec};

/// Tokens in one block of KV.
pub const BLOCK_TOKENS: usize = 16;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

pub type Result<T> = std::result::Result<T, DeviceError>;

#[derive(Clone, Debug)]
pub struct AttentionShape {
    /// In a block.
    pub layers: usize,
    /// The block tables that each sequence has: 1 or 2. Layers are counted through those of the first, and on.
    pub tables: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Radians per position, for each pair of dimensions `(i, i + head_dim / 2)`.
    pub rope_frequencies: Vec<f32>,
}

#[derive(Clone, Copy, Debug)]
pub struct MatrixShape {
    pub rows: usize,
    pub columns: usize,
    pub format: Format,
}

impl MatrixShape {
    pub fn panel_bytes<B: Backend>(&self) -> usize {
        B::PANEL_ROWS * self.format.row_bytes(self.columns)
    }

    pub fn packed_bytes<B: Backend>(&self) -> usize {
        self.rows.div_ceil(B::PANEL_ROWS) * self.panel_bytes::<B>()
    }

    /// A whole matrix, from rows as [`Backend::pack`] takes them.
    pub fn pack<B: Backend>(self, values: &[u8]) -> Bytes {
        let mut packed = vec![0; self.packed_bytes::<B>()];
        let panels = packed
            .chunks_mut(self.panel_bytes::<B>())
            .zip(values.chunks(B::PANEL_ROWS * self.format.given_bytes(self.columns)));
        panels.for_each(|(panel, rows)| B::pack(self, panel, 0, rows));
        packed.into()
    }
}

/// An RMS norm.
pub struct Norm<'a, B: Backend> {
    pub weight: &'a B::Vector,
    pub epsilon: f32,
}

/// A norm that takes away the mean first, and adds a bias last.
pub struct LayerNorm<'a, B: Backend> {
    pub weight: &'a B::Vector,
    pub bias: &'a B::Vector,
    pub epsilon: f32,
}

/// What the queries of one layer attend to.
pub struct Sight<'a, B: Backend> {
    pub layer: usize,
    /// The last so many positions of their sequence, or all.
    pub window: Option<usize>,
    /// For each head, one more score, whose value is nothing.
    pub sinks: Option<&'a B::Vector>,
    /// Whether the output may be left out for rows that are not sampled.
    pub is_last: bool,
}

/// How many tokens the scheduler should put in a step.
#[derive(Clone, Copy, Debug)]
pub struct StepBudget {
    /// When only prompts are being read.
    pub prefill: usize,
    /// When streams are waiting for their next token.
    pub mixed: usize,
    /// About as many rows as take as long to compute as the weights take to read.
    pub free_rows: usize,
    /// Whether to stage a step before the last one's picks have come back.
    pub looks_ahead: bool,
}

/// The most that a device does in a second.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Bytes that it reads or writes.
    pub memory: f64,
    /// Bytes from pinned memory, if it copies weights.
    pub upload: Option<f64>,
    /// Operations of BF16 projections.
    pub products: f64,
}

/// The most that any step of a model has.
#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    pub rows: usize,
    /// Bounds the rows that are sampled, too.
    pub sequences: usize,
    /// Tokens in a sequence.
    pub context: usize,
    /// Values that a row brings to a projection, for all of its experts together.
    pub widest_input: usize,
    pub vocabulary: usize,
    /// A router turns a small error in any earlier layer into a choice of other experts.
    pub has_experts: bool,
}

/// What a buffer's values may be rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// F32, for the residual stream and the logits.
    Full,
    /// BF16, for all else.
    Half,
}

/// A model's packed weights, on the host and wherever the device has put them.
pub struct Packing<'a, B: Backend> {
    pub host: &'a Bytes,
    pub store: &'a B::Store,
}

/// Something that lies in a device's memory.
pub trait Allocation: Send {
    /// The memory that it takes now, as the system reports it.
    fn measured_bytes(&self) -> u64;
}

pub trait Backend: Sized + Send + Sync + 'static {
    /// Where one model's allocations lie. It takes none of the device's memory, and outlasts parking: a model
    /// that allocates the same things in the same order again gets the same addresses.
    type Addresses: Default + Send + Sync;
    /// The device's copy of a model's packed weights. Its memory goes back with the last matrix or vector.
    type Store: Send + Sync;
    /// Weights, in whatever order the device reads fastest.
    type Matrix: Allocation;
    type Vector: Send;
    /// Activations, a row per token. The operation that writes a buffer sets its number of rows.
    type Buffer: Allocation;
    /// Paged keys and values of every layer.
    type Kv: Allocation;
    /// The staged batch, and scratch space for it.
    type Step: Allocation;
    /// The experts that each row meets in one layer, with their weights.
    type Routes: Allocation;
    type Adapter: Allocation;

    /// Chooses the memory plan.
    const DEVICE: Device;
    /// Whether it computes on a copy of the weights, so that the host's is of no use while a model serves.
    const COPIES_WEIGHTS: bool;
    /// Whether logits wait for the masks, to be computed by [`Self::project_allowed`] and not in the pass.
    const LOGITS_FOLLOW_MASKS: bool;
    /// Names the order that [`Self::pack`] writes. It must change whenever that does, since packed
    /// weights are kept on disk.
    const PACKING: &'static str;
    /// A packed matrix is a run of panels of this many rows, the last filled up with zeros.
    const PANEL_ROWS: usize;

    fn report(&self) -> DeviceReport;
    fn budget(&self) -> StepBudget;
    /// How it holds the matrices that a model without experts has in BF16.
    fn usual_format(&self) -> Format {
        Format::Bf16
    }

    /// The same for the matrix that gives the logits.
    fn logits_format(&self) -> Format {
        self.usual_format()
    }
    /// Why the device can no longer be used by this process, once an operation has found that.
    fn fault(&self) -> Option<DeviceError>;

    // Packing, allocating and loading may happen on any thread, while other models run.

    /// Stores whole rows in a panel, from its row `first_row` on. They are little-endian, as [`Format::given_bytes`] says.
    fn pack(shape: MatrixShape, panel: &mut [u8], first_row: usize, rows: &[u8]);
    /// Copies packed weights to the host memory that [`Self::upload_all`] reads fastest.
    fn pin(&self, packed: &Bytes) -> Result<Bytes>;
    fn store(&self, addresses: &Self::Addresses, bytes: usize) -> Result<Self::Store>;
    /// Starts to fill a part of the store. Of two uploads to one place, the later stands.
    fn upload(&self, store: &Self::Store, offset: usize, bytes: &[u8]) -> Result<()>;
    fn upload_all(&self, store: &Self::Store, packed: &Bytes) -> Result<()>;
    /// No step may use the store before this.
    fn await_uploads(&self, store: &Self::Store) -> Result<()>;
    /// The matrices lie end to end, from the start of the weights.
    fn matrix(&self, weights: &Packing<'_, Self>, range: Range<usize>, shape: MatrixShape) -> Result<Self::Matrix>;
    /// Little-endian F32 values, aligned to 64 bytes.
    fn vector(&self, weights: &Packing<'_, Self>, range: Range<usize>) -> Self::Vector;
    /// `shape` is the most rows, and their width.
    fn buffer(&self, addresses: &Self::Addresses, shape: [usize; 2], precision: Precision) -> Result<Self::Buffer>;
    /// It starts with the fewest of `blocks`, and has addresses for the most.
    fn kv(
        &self,
        addresses: &Self::Addresses,
        shape: &AttentionShape,
        blocks: RangeInclusive<usize>,
    ) -> Result<Self::Kv>;
    fn step(&self, addresses: &Self::Addresses, shape: &AttentionShape, limits: StepLimits) -> Result<Self::Step>;
    fn routes(&self, addresses: &Self::Addresses, mixture: Mixture, rows: usize) -> Result<Self::Routes>;

    // The rest is called by the engine's thread alone, in order.

    /// Takes or gives back memory, so that the first `blocks` can be used. If it fails, those that could before
    /// still can.
    fn resize_kv(&self, kv: &mut Self::Kv, blocks: usize) -> Result<()>;
    /// Where memory is supplied at its first use, takes a little more of the KV's floor, so that no step waits for it.
    /// Returns whether any was missing.
    fn warm_kv(&self, _: &mut Self::Kv) -> bool {
        false
    }
    fn copy_block(&self, kv: &mut Self::Kv, from: u32, to: u32) -> Result<()>;
    /// A block's content in host memory, from where [`Self::write_block`] can put it in any block.
    fn read_block(&self, kv: &Self::Kv, block: u32) -> Result<Vec<u8>>;
    fn write_block(&self, kv: &mut Self::Kv, block: u32, content: &[u8]) -> Result<()>;

    fn adapter(&self, packed: &PackedAdapter) -> Result<Self::Adapter>;

    /// Whole rows, end to end. These two wait for the device.
    fn write_rows(&self, buffer: &mut Self::Buffer, values: &[f32]) -> Result<()>;
    fn read_rows(&self, buffer: &Self::Buffer) -> Result<Vec<f32>>;

    /// A device may add rows of its own after the batch's, which touch no KV.
    fn stage(&self, step: &mut Self::Step, batch: &Batch) -> Result<()>;

    /// The same, with the adapter of each span.
    fn stage_adapted(&self, step: &mut Self::Step, batch: &Batch, _: &[Option<&Self::Adapter>]) -> Result<()> {
        self.stage(step, batch)
    }

    /// Runs the staged step's operations, which are always the same ones on the same buffers. So the device may
    /// repeat what it recorded of an earlier pass, without calling them.
    fn pass(&self, step: &mut Self::Step, operations: impl FnMut(&mut Self::Step) -> Result<()>) -> Result<()>;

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

    /// Adds to the output of the base's matrix `site` what the staged adapters make of its input. The rows are all of the
    /// step's, or the sampled ones.
    fn adapt(
        &self,
        step: &mut Self::Step,
        adapters: &[Option<&Self::Adapter>],
        site: usize,
        input: &Self::Buffer,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// As [`Self::project`], but a logit that its row's pick cannot depend on may get any value that keeps the pick.
    fn project_allowed(
        &self,
        step: &mut Self::Step,
        input: &Self::Buffer,
        matrix: &Self::Matrix,
        _: &[SampleSpec<'_>],
        out: &mut Self::Buffer,
    ) -> Result<()> {
        self.project(step, input, matrix, None, out)
    }

    /// Norms each query and key head, rotates them in place, and stores the keys and values.
    fn rope_and_store(
        &self,
        step: &Self::Step,
        qkv: &mut Self::Buffer,
        qk_norm: Option<[Norm<'_, Self>; 2]>,
        kv: &mut Self::Kv,
        layer: usize,
    ) -> Result<()>;

    /// Causal attention.
    fn attend(
        &self,
        step: &Self::Step,
        qkv: &Self::Buffer,
        kv: &Self::Kv,
        sight: Sight<'_, Self>,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// `out = silu(gate) * up`, where a row of `gate_up` is the gate and then the up values.
    fn gate(&self, gate_up: &Self::Buffer, out: &mut Self::Buffer) -> Result<()>;

    /// [`Self::project`] without a bias and then [`Self::gate`], but `gate_up` may be left as it was.
    fn project_gated(
        &self,
        step: &mut Self::Step,
        input: &Self::Buffer,
        matrix: &Self::Matrix,
        gate_up: &mut Self::Buffer,
        out: &mut Self::Buffer,
    ) -> Result<()> {
        self.project(step, input, matrix, None, gate_up)?;
        self.gate(gate_up, out)
    }

    /// `out = gate * sigmoid(1.702 * gate) * (up + 1)`, where the values of `gate_up` alternate. Each is first cut off above
    /// `limit`, and `up` below its negative too.
    fn gate_limited(&self, gate_up: &Self::Buffer, limit: f32, out: &mut Self::Buffer) -> Result<()>;

    /// Chooses each row's experts by its scores.
    fn route(&self, scores: &Self::Buffer, routes: &mut Self::Routes) -> Result<()>;

    /// Projects each row by its expert's part of the matrix, which is whole panels, and of the bias. `out` is grouped.
    fn project_experts(
        &self,
        step: &mut Self::Step,
        routes: &Self::Routes,
        input: ExpertInput<'_, Self>,
        matrix: &Self::Matrix,
        bias: Option<&Self::Vector>,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// Each token's weighted sum of its grouped rows.
    fn mix(&self, routes: &Self::Routes, grouped: &Self::Buffer, out: &mut Self::Buffer) -> Result<()>;

    /// `out += positions[position] + token_types[0]`.
    fn add_positions(
        &self,
        step: &Self::Step,
        positions: &Self::Matrix,
        token_types: &Self::Matrix,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// `residual = norm(residual + branch)`, and `out` is a copy of it.
    fn add_layer_norm(
        &self,
        residual: &mut Self::Buffer,
        branch: Option<&Self::Buffer>,
        norm: LayerNorm<'_, Self>,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// In place, and by the error function rather than by tanh.
    fn gelu(&self, values: &mut Self::Buffer) -> Result<()>;

    /// Drops the rows that are not sampled, and closes the gaps.
    fn keep_sampled(&self, step: &Self::Step, buffer: &mut Self::Buffer) -> Result<()>;

    /// Picks a token from each row of `scale * logits`, which it may overwrite.
    fn sample(
        &self,
        step: &mut Self::Step,
        logits: &mut Self::Buffer,
        scale: f32,
        specs: &[SampleSpec<'_>],
    ) -> Result<()>;

    /// Waits for the last sampling, but not for a step that was staged since. A row gives `None` if no
    /// allowed token has a finite logit.
    fn picks(&self, step: &mut Self::Step) -> Result<Vec<Option<Sample>>>;
}
