//! `rouse worker`: one device, commanded by a pool.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;
use bytesize::ByteSize;
use rouse_checkpoint::Cache;
use rouse_cpu::{Cpu, Kernels};
use tokio::net::UnixListener;

#[derive(clap::Args)]
pub struct Device {
    /// Threads that compute, in each worker [default: the CPUs that this process may use, divided among the workers]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// CPU kernels: auto, avx512-bf16, avx512, avx2 or portable
    #[arg(long, value_name = "SET", default_value = "auto")]
    kernels: Kernels,

    /// Where packed weights are kept [default: rouse/weights in $XDG_CACHE_HOME or ~/.cache]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,

    /// Beyond this, the weights least recently used are deleted from the cache
    #[arg(long, value_name = "SIZE", default_value = "50GiB")]
    cache_size: ByteSize,
}

impl Device {
    fn threads(&self, workers: usize) -> NonZeroUsize {
        let share = || NonZeroUsize::new(std::thread::available_parallelism().ok()?.get() / workers);
        self.threads.or_else(share).unwrap_or(NonZeroUsize::MIN)
    }

    pub fn cache(&self) -> Cache {
        let standard = || {
            let named = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
            named.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache")).join("rouse/weights")
        };
        Cache { folder: self.cache_dir.clone().unwrap_or_else(standard), max_bytes: self.cache_size.as_u64() }
    }

    /// The command line of one of `workers` with these settings.
    pub fn worker_arguments(&self, workers: usize, memory: u64) -> Vec<OsString> {
        let Cache { folder, max_bytes } = self.cache();
        let settings = [
            ("--threads=", self.threads(workers).to_string().into()),
            ("--kernels=", self.kernels.name().into()),
            ("--memory=", memory.to_string().into()),
            ("--cache-size=", max_bytes.to_string().into()),
            ("--cache-dir=", folder.into_os_string()),
        ];
        let flags =
            settings.map(|(flag, value): (&str, OsString)| [flag.into(), value].into_iter().collect::<OsString>());
        ["worker".into()].into_iter().chain(flags).collect()
    }
}

#[derive(clap::Args)]
pub struct Worker {
    /// The Unix socket to serve on. The worker prints a line once it listens, and exits when its standard input closes
    #[arg(long, value_name = "SOCKET")]
    listen: PathBuf,

    /// For the weights, workspace and KV of the models that serve
    #[arg(long, value_name = "SIZE")]
    memory: ByteSize,

    #[command(flatten)]
    device: Device,
}

impl Worker {
    pub async fn run(self) -> anyhow::Result<()> {
        let (kernels, threads) = (self.device.kernels, self.device.threads(1));
        let worker =
            rouse_runtime::Worker::new(Cpu::new(kernels, threads)?, self.memory.as_u64(), self.device.cache())?;
        let listener =
            UnixListener::bind(&self.listen).with_context(|| format!("cannot listen on {}", self.listen.display()))?;
        tracing::info!(pid = std::process::id(), device = "cpu", kernels = kernels.name(), threads, "worker started");
        println!("listening");
        let input_closed = async { drop(tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await) };
        Ok(worker.serve(listener, input_closed).await?)
    }
}
