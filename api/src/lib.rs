//! The words that Rouse's parts share: what a model is called, what is asked of it, and the gRPC
//! services between gateway, pool and worker.

mod aliases;
mod device;
pub mod fields;
mod format;
pub mod keys;
mod manifest;
mod name;
pub mod peers;
mod quantization;
pub mod rpc;
mod spec;
mod tool_fields;
mod tool_format;
mod vllm;
mod yaml;

use std::time::Duration;

pub use aliases::settle_aliases;
pub use device::Device;
pub use format::Format;
pub use manifest::{ManifestError, read_manifests};
pub use name::{InvalidName, ModelName};
pub use spec::{MAX_BATCH, ModelSpec, Scaling};
pub use tool_format::ToolFormat;
pub use vllm::{Engine, MAX_GPUS, Vllm, VllmFields};

/// Bounds a gRPC message. The largest are tokenizers, which reach about 35 MB.
pub const MAX_MESSAGE_BYTES: usize = 80 << 20;

/// Where a worker in a pod listens.
pub const WORKER_PORT: u16 = 7001;

/// A gateway repeats its demand this often, even if nothing has changed.
pub const DEMAND_HEARTBEAT: Duration = Duration::from_secs(5);

/// Demand that has not been repeated for this long counts as zero.
pub const DEMAND_LIFETIME: Duration = Duration::from_secs(20);

/// A request that runs alone does so for this many tokens. One that gets as many from a worker is cleared of blame for
/// the end of earlier ones.
pub const TRIAL_TOKENS: usize = 16;

/// Stands for "never", without overflowing a clock.
pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// As messages have it.
pub fn milliseconds(time: Duration) -> u64 {
    time.min(FOREVER).as_millis() as u64
}

/// An error with every cause behind it, on one line. Network libraries keep what happened at the
/// far end of the chain.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut next = error.source();
    while let Some(cause) = next {
        let part = cause.to_string();
        if !text.contains(&part) {
            text = format!("{text}: {part}");
        }
        next = cause.source();
    }
    text
}
