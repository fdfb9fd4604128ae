//! The CPU back end: prepacked weights, KV in 16 bits, F32 sums, and kernels chosen at run time.
//!
//! Every output value is summed in one fixed order, whatever else is in the batch and however the
//! work is split between threads. So a request's tokens do not depend on its neighbours.

mod adapter;
mod attention;
mod backend;
mod buffer;
mod ceilings;
mod experts;
#[allow(unsafe_code)]
mod kernels;
mod kv;
mod likeliest;
mod logits;
mod matrix;
#[allow(unsafe_code)]
mod pages;
mod sampler;
mod step;
#[allow(unsafe_code)]
mod threads;

pub use backend::Cpu;
pub use ceilings::Reading;
pub use kernels::Kernels;
