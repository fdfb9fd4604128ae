//! The back ends under test, each with all its sets of kernels.

use std::sync::Arc;

use rouse_backend::Backend;
use rouse_cpu::Kernels;
use rouse_cuda_standin::{Gpu, Spec};

use super::*;

/// Of a log probability, where logits spread over about ±5 and every activation is rounded to BF16.
pub const GPU_TOLERANCE: f32 = 0.25;
/// The same where nothing is rounded to BF16, but only to F16 or to 16-bit integers.
pub const UNROUNDED_TOLERANCE: f32 = 0.015;

pub struct Bed<B> {
    pub backend: Arc<B>,
    pub name: String,
    /// Of a log probability.
    pub tolerance: f32,
    /// Dropping it fails the test if the driver's rules were broken, or a kernel ran out of bounds.
    gpu: Option<Gpu>,
}

pub trait Tested: Backend {
    /// Whether a request's tokens are promised to be the same whatever else happens.
    const IS_EXACT: bool;

    fn all() -> Vec<Bed<Self>>;
    fn usual() -> Bed<Self>;
}

fn cpu(kernels: Kernels) -> Bed<Cpu> {
    let tolerance = if kernels.rounds_inputs() { 0.15 } else { UNROUNDED_TOLERANCE };
    Bed {
        backend: Cpu::new(kernels, 2.try_into().unwrap()).unwrap().into(),
        name: kernels.name().into(),
        tolerance,
        gpu: None,
    }
}

impl Tested for Cpu {
    const IS_EXACT: bool = true;

    fn all() -> Vec<Bed<Self>> {
        Kernels::available().map(cpu).collect()
    }

    fn usual() -> Bed<Self> {
        cpu("auto".parse().unwrap())
    }
}

impl Bed<Cuda> {
    /// The check at a first start is left out, since it would hide a fast kernel's faults.
    pub fn on(spec: Spec, is_plain: bool) -> Self {
        let name =
            format!("{} kernels on {} multiprocessors", if is_plain { "plain" } else { "fast" }, spec.multiprocessors);
        let gpu = Gpu::new(spec);
        let bed = Self::open(gpu.ordinal(), name, is_plain);
        Self { gpu: Some(gpu), ..bed }
    }

    /// The real GPU that `ROUSE_TEST_GPU` names, or else a stand-in. A process can have only one of the two drivers.
    fn anywhere(is_plain: bool) -> Self {
        match std::env::var("ROUSE_TEST_GPU") {
            Ok(ordinal) => Self::open(ordinal.parse().unwrap(), format!("GPU {ordinal}, plain: {is_plain}"), is_plain),
            Err(_) => Self::on(Spec::default(), is_plain),
        }
    }

    fn open(ordinal: usize, name: String, is_plain: bool) -> Self {
        let mut cuda = Cuda::unchecked(ordinal, tempfile::tempdir().unwrap().path()).unwrap();
        cuda.set_plain(is_plain);
        Self { backend: cuda.into(), name, tolerance: GPU_TOLERANCE, gpu: None }
    }

    pub fn gpu(&self) -> &Gpu {
        self.gpu.as_ref().unwrap()
    }
}

impl Tested for Cuda {
    const IS_EXACT: bool = false;

    fn all() -> Vec<Bed<Self>> {
        vec![Self::usual(), Bed::anywhere(true)]
    }

    fn usual() -> Bed<Self> {
        Bed::anywhere(false)
    }
}
