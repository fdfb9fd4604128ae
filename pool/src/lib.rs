//! What runs where. [`machine`] decides, with no I/O and no clock. [`Pool`] carries its decisions
//! out, and tells gateways the result; [`sim`] and [`replay`] run it on simulated time instead.

mod catalogue;
mod describe;
mod driver;
pub mod machine;
mod process;
pub mod replay;
mod service;
pub mod sim;

pub use driver::Pool;
pub use process::Launcher;
