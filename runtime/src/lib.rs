//! The worker: it holds models on one device and turns tokens into more tokens. It knows no chat
//! format.
//!
//! One thread, the engine, owns every scheduler and all KV. The gRPC service loads models and
//! compiles grammars elsewhere, and sends the results to it.

mod decoder;
mod engine;
mod grammars;
mod kv;
mod load;
mod replica;
mod scheduler;
mod sequence;
mod service;

pub use service::Worker;

const _: () =
    assert!(rouse_backend::BLOCK_TOKENS == rouse_checkpoint::BLOCK_TOKENS, "the plan counts the back end's blocks");
