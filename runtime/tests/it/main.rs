//! The conformance suite: each back end's operations, and a worker on it through its service, on the tiny
//! checkpoints. CUDA's runs on the stand-in for the driver, which runs the kernels' sources on the CPU.

/// Runs each of these generic tests on every back end.
macro_rules! on_every_back_end {
    ($($test:ident),* $(,)?) => {
        mod cpu {
            $(#[tokio::test]
            async fn $test() {
                super::$test::<crate::Cpu>().await
            })*
        }

        mod cuda {
            $(#[tokio::test]
            async fn $test() {
                super::$test::<crate::Cuda>().await
            })*
        }
    };
}

mod adapters;
mod batching;
mod devices;
mod embeddings;
mod families;
mod gpu;
mod grammars;
mod harness;
mod operations;
mod residency;
mod sharing;
mod windows;

use futures::{StreamExt, TryStreamExt};
use rouse_api::rpc::worker_server::Worker as _;
use rouse_api::rpc::*;
use rouse_checkpoint::MemoryPlan;
use rouse_cpu::Cpu;
use rouse_cuda::Cuda;
use tonic::{Code, Request};

use devices::*;
use harness::*;
