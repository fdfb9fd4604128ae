//! What the benchmark asks of a device besides serving.

use rouse_backend::{Backend, Ceilings, Result};
use rouse_checkpoint::Config;
use rouse_cpu::Cpu;
use rouse_cuda::Cuda;

pub trait Gauged: Backend {
    /// At sizes like those of a model with this much to read.
    fn ceilings_for(&self, config: &Config, weights_bytes: u64) -> Result<Ceilings>;
    /// Bytes a second from its memory at this moment, if that changes with the load of a host.
    fn bandwidth_now(&self, weights_bytes: u64) -> Result<Option<f64>>;
    /// By all processes, if it has memory of its own.
    fn device_bytes(&self) -> Result<Option<u64>>;
    /// Whether a parked model of this size is ready to wake at full speed.
    fn has_pinned(&self, weights_bytes: u64) -> bool;
}

impl Gauged for Cpu {
    fn ceilings_for(&self, _: &Config, weights_bytes: u64) -> Result<Ceilings> {
        self.ceilings(weights_bytes as usize)
    }

    fn bandwidth_now(&self, weights_bytes: u64) -> Result<Option<f64>> {
        self.bandwidth(weights_bytes as usize).map(Some)
    }

    fn device_bytes(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn has_pinned(&self, _: u64) -> bool {
        true
    }
}

impl Gauged for Cuda {
    fn ceilings_for(&self, config: &Config, _: u64) -> Result<Ceilings> {
        self.ceilings((2 * config.hidden).next_multiple_of(64).min(8192))
    }

    fn bandwidth_now(&self, _: u64) -> Result<Option<f64>> {
        Ok(None)
    }

    fn device_bytes(&self) -> Result<Option<u64>> {
        self.used_bytes().map(Some)
    }

    fn has_pinned(&self, weights_bytes: u64) -> bool {
        self.pinned_weights_bytes() >= weights_bytes
    }
}
