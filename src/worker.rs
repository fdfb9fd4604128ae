//! `rouse worker`: one device, commanded by a pool.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use rouse_api::WORKER_PORT;
use rouse_api::rpc::Announcement;
use rouse_api::rpc::pool_client::PoolClient;
use rouse_checkpoint::Cache;
use rouse_cpu::{Cpu, Kernels};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::TcpIncoming;

use crate::signals::Signals;

/// An operator that is not the leader refuses, so it may take several tries to reach the one that is.
const ANNOUNCE_ATTEMPTS: u32 = 40;
const ANNOUNCE_PAUSE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Device {
    /// Threads that compute, in each worker [default: the CPUs that this process may use, divided among the workers]
    #[arg(long, env = "ROUSE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// CPU kernels: auto, avx512-bf16, avx512, avx2 or portable
    #[arg(long, env = "ROUSE_KERNELS", value_name = "SET", default_value = "auto")]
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
#[group(requires_all = ["listen", "pool", "pod_uid"])]
struct Pod {
    /// In a pod, serve on this address instead
    #[arg(long, value_name = "IP", required = false)]
    listen: IpAddr,

    /// The operator's address, to tell it that this worker listens
    #[arg(long, value_name = "URL", required = false)]
    pool: String,

    /// The pod's UID, by which the operator knows it
    #[arg(long, value_name = "UID", required = false)]
    pod_uid: String,
}

impl Pod {
    /// If this fails, the operator finds the worker by its pod's status.
    async fn announce(self) {
        let announcement = Announcement { pod_uid: self.pod_uid, ip: self.listen.to_string() };
        for _ in 0..ANNOUNCE_ATTEMPTS {
            let attempt = async {
                let mut pool = PoolClient::new(rouse_api::endpoint(&self.pool)?.connect().await?);
                anyhow::Ok(pool.announce(announcement.clone()).await?)
            };
            match attempt.await {
                Ok(_) => return,
                Err(error) => tracing::debug!("cannot reach the operator: {error:#}"),
            }
            tokio::time::sleep(ANNOUNCE_PAUSE).await;
        }
    }
}

#[derive(clap::Args)]
pub struct Worker {
    /// Serve on this Unix socket. The worker prints a line once it listens, and exits when its standard input closes
    #[arg(long, value_name = "PATH", required_unless_present = "listen", conflicts_with = "listen")]
    socket: Option<PathBuf>,

    #[command(flatten)]
    pod: Option<Pod>,

    /// For the weights, workspace and KV of the models that serve
    #[arg(long, value_name = "SIZE")]
    memory: ByteSize,

    #[command(flatten)]
    device: Device,
}

impl Worker {
    pub async fn run(self) -> anyhow::Result<()> {
        let (mut signals, kernels, threads) = (Signals::new()?, self.device.kernels, self.device.threads(1));
        let worker =
            rouse_runtime::Worker::new(Cpu::new(kernels, threads)?, self.memory.as_u64(), self.device.cache())?;
        tracing::info!(pid = std::process::id(), device = "cpu", kernels = kernels.name(), threads, "worker started");
        if let Some(pod) = self.pod {
            let address = SocketAddr::new(pod.listen, WORKER_PORT);
            let connections = TcpIncoming::bind(address).with_context(|| format!("cannot listen on {address}"))?;
            tokio::spawn(pod.announce());
            return Ok(worker
                .serve(connections.with_nodelay(Some(true)), signals.next(), std::future::pending())
                .await?);
        }
        let socket = self.socket.unwrap_or_default();
        let listener = UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        println!("listening");
        let input_closed = async { drop(tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await) };
        Ok(worker.serve(UnixListenerStream::new(listener), signals.next(), input_closed).await?)
    }
}
