//! A model's files: where they are ([`Source`]), what they say ([`Config`], [`Vocabulary`],
//! [`TensorIndex`]) and what they will need ([`Layout`], [`MemoryPlan`], [`VllmPlan`]). A node keeps their packed
//! form in its [`Cache`].
//!
//! A [`Checkpoint`] pins exact files. Reading one that has changed since is an error, so weights of
//! two versions are never mixed.

mod adapter;
mod cache;
mod checkpoint;
mod config;
mod error;
mod experts;
mod footprint;
mod layout;
mod narrow;
mod plan;
mod progress;
mod push;
mod recipe;
mod rope;
mod sentences;
mod settings;
mod source;
mod store;
mod survey;
mod tensors;
mod tool_format;
mod vocabulary;

pub use adapter::{Adapter, Change, MAX_RANK, Site, Sites};
pub use cache::{Cache, Entry, Files};
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use error::Error;
pub use experts::Experts;
pub use footprint::{Footprint, GPU_SHARE, Shards, VllmPlan};
pub use layout::{
    DecoderLayout, EncoderLayout, LayerNormLayout, Layout, MatrixId, MlpLayout, Part, Projection, VectorId, Weight,
};
pub use plan::{BLOCK_TOKENS, HOT_PREFIX_TOKENS, MemoryPlan, Plans, reserved_bytes};
pub use progress::progress_bar;
pub use push::push;
pub use recipe::{Configs, Recipe};
pub use settings::Settings;
pub use source::Source;
pub use survey::Survey;
pub use tensors::{Scales, Tensor, TensorIndex};
pub use vocabulary::Vocabulary;
