//! Where a request's time and tokens went. Nothing here but `capture` ever sees its content.

mod capture;
mod meter;
mod metrics;
mod record;
mod timing;
mod traces;

pub use capture::{Captures, Capturing};
pub use meter::Meter;
pub use metrics::Metrics;
pub use record::Record;
pub use timing::{Stage, Timing};
pub use traces::Traces;
