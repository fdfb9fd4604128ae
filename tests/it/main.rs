//! The whole product: the built binary, on tiny checkpoints, with S3 and the hub served in-process.

mod adapters;
mod agents;
mod api;
mod bad_input;
mod bench;
mod cuda;
mod embeddings;
mod families;
mod faults;
mod front;
mod harness;
mod hub;
mod lifecycle;
mod limits;
mod manifests;
mod peers;
mod planning;
mod pool;
mod s3;
mod speed;
mod telemetry;
mod templates;
mod tenants;
mod tools;
mod vllm;
