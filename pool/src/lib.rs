//! What runs where. [`machine`] decides, with no I/O and no clock; [`Pool`] carries its decisions
//! out, and tells gateways the result.

mod describe;
mod driver;
pub mod machine;
mod process;
mod service;

pub use driver::Pool;
pub use process::Launcher;
