//! The words that Rouse's parts share: what a model is called, what is asked of it, and the gRPC
//! services between gateway, pool and worker.

mod aliases;
mod device;
pub mod fields;
pub mod keys;
mod manifest;
mod name;
mod quantization;
pub mod rpc;
mod spec;
mod tool_format;

use std::time::Duration;

use tonic::transport::Endpoint;

pub use aliases::settle_aliases;
pub use device::Device;
pub use manifest::{ManifestError, read_manifests};
pub use name::{InvalidName, ModelName};
pub use spec::{MAX_BATCH, ModelSpec, Scaling};
pub use tool_format::ToolFormat;

/// Bounds a gRPC message. The largest are tokenizers, which reach about 35 MB.
pub const MAX_MESSAGE_BYTES: usize = 80 << 20;

/// Where a worker in a pod listens.
pub const WORKER_PORT: u16 = 7001;

/// A gateway repeats its demand this often, even if nothing has changed.
pub const DEMAND_HEARTBEAT: Duration = Duration::from_secs(5);

/// Demand that has not been repeated for this long counts as zero.
pub const DEMAND_LIFETIME: Duration = Duration::from_secs(20);

/// A connection that has been silent this long is tested, and given up if no answer comes in as long
/// again. Nothing else tells of a node that has lost its power.
pub const KEEP_ALIVE: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// How each part reaches another.
pub fn endpoint(address: &str) -> Result<Endpoint, tonic::transport::Error> {
    let endpoint = Endpoint::from_shared(address.to_owned())?.connect_timeout(CONNECT_TIMEOUT);
    // A peer on the same machine cannot vanish in silence.
    let is_local = address.starts_with("unix:");
    Ok(if is_local { endpoint } else { endpoint.http2_keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(KEEP_ALIVE) })
}

/// Stands for "never", without overflowing a clock.
pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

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
