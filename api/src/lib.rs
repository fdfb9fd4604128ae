//! The words that Rouse's parts share: what a model is called, what is asked of it, and the gRPC
//! services between gateway, pool and worker.

mod name;
mod spec;

use std::time::Duration;

pub use name::{InvalidName, ModelName};
pub use spec::ModelSpec;

/// The generated gRPC messages and services.
pub mod rpc {
    tonic::include_proto!("rouse.v1");

    impl Tier {
        /// The tier as users read it, in `/status` and `x-rouse-tier`.
        pub fn label(self) -> &'static str {
            match self {
                Self::Remote => "remote",
                Self::Serving => "serving",
            }
        }
    }

    impl Sampling {
        /// Draws from the model's own distribution, unchanged.
        pub fn neutral() -> Self {
            Self { temperature: 1.0, top_p: 1.0, repetition_penalty: 1.0, ..Self::default() }
        }
    }
}

/// Bounds a gRPC message. The largest are tokenizers, which reach about 35 MB.
pub const MAX_MESSAGE_BYTES: usize = 80 << 20;

/// A gateway repeats its demand this often, even if nothing has changed.
pub const DEMAND_HEARTBEAT: Duration = Duration::from_secs(5);

/// Demand that has not been repeated for this long counts as zero.
pub const DEMAND_LIFETIME: Duration = Duration::from_secs(20);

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
