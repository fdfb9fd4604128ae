//! `rouse worker`: one device, commanded by a pool.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;
use rouse_cpu::{Cpu, Kernels};
use tokio::net::UnixListener;

#[derive(clap::Args)]
pub struct Device {
    /// Threads that compute [default: the CPUs that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// CPU kernels: auto, avx512-bf16, avx512, avx2 or portable
    #[arg(long, value_name = "SET", default_value = "auto")]
    kernels: Kernels,
}

impl Device {
    fn threads(&self) -> NonZeroUsize {
        self.threads.or_else(|| std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN)
    }

    /// The command line of a worker with these settings.
    pub fn worker_arguments(&self) -> Vec<OsString> {
        ["worker", "--threads", &self.threads().to_string(), "--kernels", self.kernels.name()]
            .map(OsString::from)
            .to_vec()
    }
}

#[derive(clap::Args)]
pub struct Worker {
    /// The Unix socket to serve on. The worker prints a line once it listens, and exits when its standard input closes
    #[arg(long, value_name = "SOCKET")]
    listen: PathBuf,

    #[command(flatten)]
    device: Device,
}

impl Worker {
    pub async fn run(self) -> anyhow::Result<()> {
        let (kernels, threads) = (self.device.kernels, self.device.threads());
        let worker = rouse_runtime::Worker::new(Cpu::new(kernels, threads)?)?;
        let listener =
            UnixListener::bind(&self.listen).with_context(|| format!("cannot listen on {}", self.listen.display()))?;
        tracing::info!(pid = std::process::id(), device = "cpu", kernels = kernels.name(), threads, "worker started");
        println!("listening");
        let input_closed = async { drop(tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await) };
        Ok(worker.serve(listener, input_closed).await?)
    }
}
