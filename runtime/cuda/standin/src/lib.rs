//! For tests: an emulated GPU, behind stand-ins for `libcuda.so`, NVRTC and cuBLASLt that are as strict and as lazy as
//! NVIDIA's documentation allows. The back end's own kernel files run on it, compiled as C++ with every access checked.
//!
//! A broken rule fails the call, is printed after `stand-in violation:`, and is kept for [`Gpu::violations`]. A fault
//! in a kernel also fails every later call on its device. Queued work runs only when the host waits for it.
//!
//! It cannot show speed, the hardware's rounding or the bits of its NaNs, the use of registers, races in global memory,
//! or a missing `__align__` on a shared array, and it never sees the inline PTX of `ptx.cuh`.
//!
//! A test adds a device to its own process with [`Gpu::new`]. A child process finds the libraries through
//! `LD_LIBRARY_PATH=`[`FOLDER`], and its devices in the environment:
//!
//! | Variable | Default | Meaning |
//! | --- | --- | --- |
//! | `STANDIN_GPUS` | 0 | How many devices there are |
//! | `STANDIN_MEMORY` | 8 GiB | The bytes of each |
//! | `STANDIN_CAPABILITY` | 90 | Their compute capability |
//! | `STANDIN_GRANULARITY` | 2 MiB | The bytes that allocations are a multiple of |
//! | `STANDIN_DRIVER` | 12080 | The driver's version |
//! | `STANDIN_SABOTAGE` | | As for [`Gpu::sabotage`] |
//! | `STANDIN_FAULT_FILE` | | A path. The launch that finds a file there deletes it and faults |

#[allow(unsafe_code)]
mod control;

/// The folder that holds the libraries.
pub const FOLDER: &str = concat!(env!("OUT_DIR"), "/lib");

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Spec {
    pub memory_bytes: u64,
    /// A power of two from 256. The smaller it is, the shorter the overrun that leaves a mapping and is caught.
    pub granularity: u64,
    /// Ten times the major version, plus the minor.
    pub capability: u32,
    pub multiprocessors: u32,
}

impl Default for Spec {
    fn default() -> Self {
        Self { memory_bytes: 8 << 30, granularity: 256, capability: 90, multiprocessors: 4 }
    }
}

/// Copies count when they run, launches when they are queued.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
    pub device_bytes: u64,
    pub peak_device_bytes: u64,
    pub pinned_bytes: u64,
    pub pinned_upload_bytes: u64,
    pub pageable_upload_bytes: u64,
    pub download_bytes: u64,
    /// Calls of `cuLaunchKernel` outside a capture.
    pub kernel_launches: u64,
    pub graph_launches: u64,
    pub graphs_instantiated: u64,
    /// Executable graphs that have not been destroyed.
    pub live_graphs: u64,
    /// Waits of the host on a stream that has run kernels, after which the stream had nothing left to do.
    pub idle_waits: u64,
}

/// A device of its own for one test. Dropping it panics if violations are left.
#[derive(Debug)]
pub struct Gpu {
    device: control::Device,
}

impl Gpu {
    /// Also loads the libraries, so that the process finds them by name from then on.
    pub fn new(spec: Spec) -> Self {
        assert!(spec.granularity.is_power_of_two() && spec.granularity >= 256, "bad granularity in {spec:?}");
        Self { device: control::Device::add(&spec) }
    }

    pub fn ordinal(&self) -> usize {
        self.device.ordinal()
    }

    pub fn counters(&self) -> Counters {
        self.device.counters()
    }

    /// How often a kernel has run, in graphs too. Matrix products count as `cublasLtMatmul`.
    pub fn launches_of(&self, kernel: &str) -> u64 {
        self.device.launches_of(kernel)
    }

    /// Takes the violations so far. One that no context or handle ties to a device goes to whichever asks next.
    pub fn violations(&self) -> Vec<String> {
        std::iter::from_fn(|| self.device.take_violation()).collect()
    }

    /// Sets how much memory another process holds.
    pub fn take_memory(&self, bytes: u64) {
        self.device.take_memory(bytes);
    }

    /// Breaks the device for good, with no violation:
    ///
    /// - `mma` and `matmul` negate the products of the instruction, or of cuBLASLt.
    /// - `shuffle` gives each lane its own value.
    /// - `fault:KERNEL` is an illegal address when that kernel next runs.
    /// - `capture` leaves no memory to instantiate a graph.
    pub fn sabotage(&self, what: &str) {
        let is_known = matches!(what, "mma" | "matmul" | "shuffle" | "capture") || what.starts_with("fault:");
        assert!(is_known, "{what} is no kind of sabotage");
        self.device.sabotage(what);
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let violations = self.violations();
        assert!(violations.is_empty() || std::thread::panicking(), "CUDA's rules were broken: {violations:#?}");
    }
}
