//! What this machine has of CUDA. Looking takes none of a GPU's memory.

use rouse_backend::{DeviceError, Result};

use crate::driver::{Driver, Gpu};
use crate::libraries::Library;
use crate::{blas, nvrtc};

pub struct Survey {
    pub driver: Result<Driver>,
    pub nvrtc: Result<Library>,
    pub cublaslt: Result<Library>,
}

impl Survey {
    pub fn take() -> Self {
        Self { driver: Driver::find(), nvrtc: nvrtc::library(), cublaslt: blas::library() }
    }
}

/// At least one GPU that a worker can run on, or else why there is none.
pub fn usable_gpus() -> Result<Vec<Gpu>> {
    let gpus = Driver::find()?.gpus;
    let check = |gpu: &Gpu| gpu.check().and_then(|()| nvrtc::architecture_for(gpu.capability)).map(drop);
    let usable: Vec<Gpu> = gpus.iter().filter(|gpu| check(gpu).is_ok()).cloned().collect();
    if usable.is_empty() {
        gpus.iter().try_for_each(check)?;
        return Err(DeviceError("the driver shows no GPU; check CUDA_VISIBLE_DEVICES".into()));
    }
    blas::library().map(|_| usable)
}
