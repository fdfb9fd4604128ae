//! The whole product: the built binary, on tiny checkpoints, with S3 and the hub served in-process.

mod api;
mod bad_input;
mod bench;
mod cuda;
mod families;
mod front;
mod harness;
mod hub;
mod lifecycle;
mod manifests;
mod planning;
mod pool;
mod s3;
mod speed;
mod tools;
mod vllm;
