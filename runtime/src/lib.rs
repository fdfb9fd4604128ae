//! The worker: it holds models on one device and turns tokens into more tokens, or into embeddings. It knows no chat
//! format.
//!
//! One thread, the engine, owns every scheduler and all KV. Models are loaded and grammars
//! compiled elsewhere, and the results are sent to it.

mod adapters;
mod board;
mod decoder;
mod decoders;
mod door;
mod draft;
mod embedder;
mod encoder;
mod engine;
mod grammars;
mod guide;
#[allow(unsafe_code)]
mod heap;
mod held;
mod kv;
mod load;
mod meter;
mod mlp;
mod pins;
mod replica;
mod sampling;
mod scheduler;
mod sequel;
mod sequence;
mod service;
mod serving;
mod share;
mod stay;
mod weights;

pub use heap::limit_arenas;
pub use service::{Memory, Timeouts, Worker};

const _: () =
    assert!(rouse_backend::BLOCK_TOKENS == rouse_checkpoint::BLOCK_TOKENS, "the plan counts the back end's blocks");
