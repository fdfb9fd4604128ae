//! The driver and its GPUs, as far as they can be known without a context.

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
};
use cudarc::driver::sys::{self, CUresult};
use rouse_backend::{DeviceError, Result};

/// Before CUDA 12.2 all of cuBLASLt's kernels are loaded at once, which takes more memory than the plan allows.
const OLDEST_DRIVER: u32 = 12_020;
/// Ampere, the first with BF16 tensor cores and asynchronous copies.
const OLDEST_CAPABILITY: u32 = 80;

#[derive(Clone, Debug)]
pub struct Driver {
    /// The newest CUDA that it runs: 12080 is 12.8.
    pub version: u32,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    /// Among those that this process sees.
    pub ordinal: usize,
    pub name: String,
    /// 89 is 8.9.
    pub capability: u32,
    pub multiprocessors: usize,
    pub memory_bytes: u64,
    has_virtual_memory: bool,
    pub(super) device: sys::CUdevice,
}

/// The driver's name and words for an error. A newer driver has codes that cudarc's enum lacks, so they are numbers.
pub(super) fn describe(code: u32) -> String {
    let ask = |function: &str| {
        let mut text = std::ptr::null();
        // SAFETY: both functions have this signature, and give a static string or leave it null.
        unsafe {
            sys::culib().get::<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>(function).ok()?(code, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let known = ask("cuGetErrorString").zip(ask("cuGetErrorName"));
    known.map_or_else(|| format!("error {code}"), |(words, name)| format!("{words} ({name})"))
}

fn check(result: CUresult) -> Result<()> {
    match result as u32 {
        0 => Ok(()),
        code => Err(DeviceError(format!(
            "the NVIDIA driver says: {}; check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that a container has been given a GPU",
            describe(code)
        ))),
    }
}

impl Driver {
    pub(crate) fn version() -> Result<u32> {
        let mut version = 0;
        // SAFETY: the driver is called only if it is there, and writes one number.
        unsafe {
            if !sys::is_culib_present() {
                return Err(DeviceError(
                    "there is no NVIDIA driver (libcuda.so.1); install it, or give the container a GPU".into(),
                ));
            }
            check(sys::cuDriverGetVersion(&mut version)).map(|()| version as u32)
        }
    }

    pub(crate) fn find() -> Result<Self> {
        let (version, mut count) = (Self::version()?, 0);
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(DeviceError(format!(
                "the NVIDIA driver is for CUDA {major}.{minor}; install 535 or later, for CUDA 12.2"
            )));
        }
        // SAFETY: the driver is there, and writes one number.
        unsafe { check(sys::cuInit(0)).and_then(|()| check(sys::cuDeviceGetCount(&mut count)))? };
        Ok(Self { version, gpus: (0..count).map(Gpu::at).collect::<Result<_>>()? })
    }
}

impl Gpu {
    fn at(ordinal: c_int) -> Result<Self> {
        let (mut device, mut name, mut memory) = (0, [0u8; 256], 0);
        // SAFETY: the driver has been initialised, and each call has room for what it writes.
        unsafe {
            check(sys::cuDeviceGet(&mut device, ordinal))?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
            check(sys::cuDeviceTotalMem_v2(&mut memory, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: as above.
            check(unsafe { sys::cuDeviceGetAttribute(&mut value, which, device) }).map(|()| value as u32)
        };
        Ok(Self {
            ordinal: ordinal as usize,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            memory_bytes: memory as u64,
            has_virtual_memory: attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? != 0,
            device,
        })
    }

    /// Whether it is of a kind that the back end runs on.
    pub fn check(&self) -> Result<()> {
        let Self { name, capability, .. } = self;
        if *capability < OLDEST_CAPABILITY {
            Err(DeviceError(format!("the {name} is sm_{capability}; use an Ampere GPU (sm_80) or a later one")))
        } else if !self.has_virtual_memory {
            Err(DeviceError(format!("the {name} cannot map virtual memory; on a vGPU, turn unified memory on")))
        } else {
            Ok(())
        }
    }
}
