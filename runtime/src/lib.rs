//! The worker: it holds models on one device and turns tokens into more tokens, or into embeddings. It knows no chat
//! format.
//!
//! One thread, the engine, owns every scheduler and all KV. Models are loaded and grammars
//! compiled elsewhere, and the results are sent to it. A [`VllmWorker`] leaves all that to a vLLM.

mod adapters;
mod admission;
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
mod native;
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
mod vllm;
mod weights;

pub use heap::{limit_arenas, prefer_huge_pages};
pub use native::{Memory, Worker};
pub use service::{Hosting, Service, Timeouts};
pub use vllm::{VllmSettings, VllmWorker};

const _: () =
    assert!(rouse_backend::BLOCK_TOKENS == rouse_checkpoint::BLOCK_TOKENS, "the plan counts the back end's blocks");
