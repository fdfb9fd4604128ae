//! What runs where. [`machine`] decides for one group of like workers, with no I/O and no clock. [`Pool`]
//! carries out the decisions of a machine for each group, and tells gateways the result; [`sim`] and
//! [`replay`] run one on simulated time instead.

mod captures;
mod describe;
mod driver;
mod link;
pub mod machine;
mod needs;
mod process;
pub mod replay;
mod service;
mod setup;
pub mod sim;
mod tallies;
pub mod usage;

pub use driver::{Found, Pool};
pub use link::{Launcher, Link, Start};
pub use process::{Devices, Processes};
pub use service::Announcements;
pub use setup::{Clearing, Definition, Group, Pinned, Snapshot, Standing};
