//! Which device to compute on, and the settings of a worker on it.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use rouse_api::{Device, FOREVER};
use rouse_checkpoint::Cache;
use rouse_cpu::{Cpu, Kernels};
use rouse_cuda::Gpu;
use rouse_runtime::Timeouts;

use crate::cache::Folder;
use crate::units;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Wish {
    Auto,
    Cpu,
    Cuda,
}

pub struct Choice {
    /// None on the CPU.
    pub gpus: Vec<Gpu>,
    /// What was chosen, and why.
    pub reason: String,
}

impl Choice {
    pub fn device(&self) -> Device {
        if self.gpus.is_empty() { Device::Cpu } else { Device::Cuda }
    }
}

impl Wish {
    pub fn choose(self) -> anyhow::Result<Choice> {
        let cpu = |why: &str| Ok(Choice { gpus: Vec::new(), reason: format!("the CPU, since {why}") });
        if self == Self::Cpu {
            return cpu("--device says so");
        }
        match rouse_cuda::usable_gpus() {
            Ok(gpus) => {
                let names: Vec<String> = gpus.iter().map(|gpu| format!("GPU {} ({})", gpu.ordinal, gpu.name)).collect();
                let why = if self == Self::Auto { "CUDA can be used" } else { "--device says so" };
                Ok(Choice { reason: format!("{}, since {why}", names.join(", ")), gpus })
            }
            Err(cause) if self == Self::Auto => cpu(&cause.to_string()),
            Err(cause) => Err(cause).context("--device is cuda (`device` in a GpuPool), but no GPU can be used"),
        }
    }
}

#[derive(clap::Args)]
pub struct Settings {
    /// What to compute on. With auto, NVIDIA GPUs if any can be used, and else the CPU
    #[arg(long, env = "ROUSE_DEVICE", default_value = "auto")]
    pub device: Wish,

    /// Threads that compute on the CPU, in each worker [default: the CPUs that this process may use, divided among the workers]
    #[arg(long, env = "ROUSE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// CPU kernels: auto, avx512-int16, avx512-bf16, avx512-vnni, avx512, avx2-int16, avx2 or portable
    #[arg(long, env = "ROUSE_KERNELS", value_name = "SET", default_value = "auto")]
    kernels: Kernels,

    #[command(flatten)]
    pub folder: Folder,
}

impl Settings {
    fn threads(&self, workers: usize) -> NonZeroUsize {
        let share = || NonZeroUsize::new(std::thread::available_parallelism().ok()?.get() / workers);
        self.threads.or_else(share).unwrap_or(NonZeroUsize::MIN)
    }

    pub fn cpu(&self) -> rouse_backend::Result<Cpu> {
        Cpu::new(self.kernels, self.threads(1))
    }

    pub fn kernel_folder(&self) -> PathBuf {
        self.folder.path().join("kernels")
    }
}

#[derive(clap::Args)]
pub struct WorkerSettings {
    #[command(flatten)]
    pub common: Settings,

    /// Beyond this, the weights least recently used are deleted from the cache; 0 keeps nothing on disk
    #[arg(long, env = "ROUSE_CACHE_SIZE", value_name = "SIZE", default_value = "50GiB", value_parser = units::size)]
    cache_size: ByteSize,

    /// After SIGTERM, requests have this long to finish. A worker's then go on elsewhere
    #[arg(long, env = "ROUSE_DRAIN_TIMEOUT", value_name = "TIME", default_value = "60s", value_parser = units::time)]
    drain_timeout: Duration,

    /// A worker exits if one step takes longer, and its requests go on elsewhere; 0 is no limit [default: 1m on a GPU, 10m on the CPU and for vLLM]
    #[arg(long, env = "ROUSE_HANG_TIMEOUT", value_name = "TIME", value_parser = units::time)]
    hang_timeout: Option<Duration>,

    /// The program for models with `engine: vllm`
    #[arg(long, env = "ROUSE_VLLM", value_name = "PATH", default_value = "vllm")]
    pub vllm: PathBuf,
}

impl WorkerSettings {
    /// A `--hang-timeout` of 0 is none.
    pub fn timeouts(&self, device: Device, runs_vllm: bool) -> Timeouts {
        // vLLM gives no sign of life while it reads a prompt.
        let is_quick = device == Device::Cuda && !runs_vllm;
        let hang = self.hang_timeout.unwrap_or(Duration::from_secs(if is_quick { 60 } else { 600 }));
        Timeouts {
            drain: self.drain_timeout.min(FOREVER),
            hang: if hang.is_zero() { FOREVER } else { hang.min(FOREVER) },
        }
    }

    pub fn cache(&self) -> Cache {
        self.common.folder.cache(self.cache_size)
    }

    /// The command line of one of `workers` with these settings.
    pub fn arguments(
        &self,
        device: Device,
        runs_vllm: bool,
        workers: usize,
        memory: rouse_runtime::Memory,
    ) -> Vec<OsString> {
        let (Cache { folder, max_bytes }, Timeouts { drain, hang }) = (self.cache(), self.timeouts(device, runs_vllm));
        let settings = [
            ("--device=", device.name().into()),
            ("--threads=", self.common.threads(workers).to_string().into()),
            ("--kernels=", self.common.kernels.name().into()),
            ("--usable-memory=", memory.device_bytes.to_string().into()),
            ("--host-memory=", memory.host_bytes.to_string().into()),
            ("--cache-size=", max_bytes.to_string().into()),
            ("--drain-timeout=", humantime::format_duration(drain).to_string().into()),
            ("--hang-timeout=", humantime::format_duration(hang).to_string().into()),
            ("--vllm=", self.vllm.clone().into_os_string()),
            ("--cache-dir=", folder.into_os_string()),
        ];
        let flags =
            settings.map(|(flag, value): (&str, OsString)| [flag.into(), value].into_iter().collect::<OsString>());
        ["worker".into()].into_iter().chain(flags).collect()
    }
}
