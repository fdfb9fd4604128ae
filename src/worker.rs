//! `rouse worker`: one device, or several for vLLM, commanded by a pool.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use rouse_api::peers::{self, Dialer, Role};
use rouse_api::rpc::Announcement;
use rouse_api::rpc::pool_client::PoolClient;
use rouse_api::{Device, WORKER_PORT};
use rouse_backend::Backend;
use rouse_cuda::Cuda;
use rouse_runtime::{Hosting, Memory, Service, VllmSettings, VllmWorker};
use tokio::net::{TcpListener, UnixListener};
use tokio_stream::wrappers::UnixListenerStream;

use crate::device::{Wish, WorkerSettings};
use crate::follow;
use crate::signals::Signals;
use crate::units;

/// An operator that is not the leader refuses, so it may take several tries to reach the one that is.
const ANNOUNCE_ATTEMPTS: u32 = 40;
const ANNOUNCE_PAUSE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(requires_all = ["listen", "operator", "pod_uid", "peer_certs"])]
struct Pod {
    /// In a pod, serve on this address instead
    #[arg(long, value_name = "IP", required = false)]
    listen: IpAddr,

    /// The operator's address, to tell it that this worker listens
    #[arg(long, value_name = "URL", required = false)]
    operator: String,

    /// The pod's UID, by which the operator knows it
    #[arg(long, value_name = "UID", required = false)]
    pod_uid: String,

    /// The folder with the tls.crt, tls.key and ca.crt by which Rouse's parts know each other
    #[arg(long, value_name = "DIR", required = false)]
    peer_certs: PathBuf,
}

impl Pod {
    /// If this fails, the operator finds the worker by its pod's status.
    async fn announce(self, dialer: Dialer) {
        let announcement = Announcement { pod_uid: self.pod_uid, ip: self.listen.to_string() };
        for _ in 0..ANNOUNCE_ATTEMPTS {
            let attempt = async {
                let mut pool = PoolClient::new(dialer.channel(&self.operator, Role::Operator)?);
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
    #[arg(long, value_name = "PATH", required_unless_present = "listen", conflicts_with = "Pod")]
    socket: Option<PathBuf>,

    #[command(flatten)]
    pod: Option<Pod>,

    /// For the weights, workspace and KV of the models that serve
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    usable_memory: ByteSize,

    /// For parked models
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = units::size)]
    host_memory: ByteSize,

    /// Which GPU, counted from 0; may be repeated for vLLM [default: the first that can be used]
    #[arg(long, value_name = "N")]
    gpu_index: Vec<usize>,

    /// Supervise vLLM on this many devices, instead of computing
    #[arg(long, value_name = "N")]
    vllm_gpus: Option<NonZeroU32>,

    /// How much of each GPU's memory is this worker's, for vLLM
    #[arg(long, value_name = "0..1", default_value = "1")]
    vllm_share: f64,

    #[command(flatten)]
    settings: WorkerSettings,
}

impl Worker {
    pub async fn run(self) -> anyhow::Result<()> {
        let settings = &self.settings.common;
        if let Some(gpus) = self.vllm_gpus.map(NonZeroU32::get) {
            // Whether the GPUs can be used is for vLLM to find out.
            let device = if settings.device == Wish::Cuda { Device::Cuda } else { settings.device.choose()?.device() };
            let worker = VllmWorker::supervising(VllmSettings {
                program: self.settings.vllm.clone(),
                device,
                gpus,
                ordinals: self.gpu_index.clone(),
                share: self.vllm_share,
                may_park: self.host_memory.as_u64() > 0,
                cache: self.settings.cache(),
            });
            return self.serve(worker, device, &format!("{}: vLLM", device.name())).await;
        }
        let choice = settings.device.choose()?;
        if settings.device == Wish::Auto {
            tracing::info!("computing on {}", choice.reason);
        }
        match choice.gpus.first() {
            Some(first) => {
                let cuda = Cuda::open(*self.gpu_index.first().unwrap_or(&first.ordinal), &settings.kernel_folder())?;
                self.compute(cuda).await
            }
            None => {
                let cpu = settings.cpu()?;
                self.compute(cpu).await
            }
        }
    }

    async fn compute<B: Backend>(self, backend: B) -> anyhow::Result<()> {
        let memory = Memory { device_bytes: self.usable_memory.as_u64(), host_bytes: self.host_memory.as_u64() };
        let name = backend.report().name;
        let worker = rouse_runtime::Worker::new(Arc::new(backend), memory, self.settings.cache())?;
        self.serve(worker, B::DEVICE, &name).await
    }

    async fn serve(self, worker: Service<impl Hosting>, device: Device, name: &str) -> anyhow::Result<()> {
        let (timeouts, mut signals) = (self.settings.timeouts(device, self.vllm_gpus.is_some()), Signals::new()?);
        tracing::info!(pid = std::process::id(), device = name, gpu = self.gpu_index.first(), "worker started");
        if let Some(pod) = self.pod {
            let address = SocketAddr::new(pod.listen, WORKER_PORT);
            let identity = follow::identity(&pod.peer_certs).await?;
            let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
            tokio::spawn(pod.announce(Dialer(Some(identity.clone()))));
            let connections = peers::accept(listener, identity);
            return Ok(worker.serve(connections, timeouts, signals.next(), std::future::pending()).await?);
        }
        let socket = self.socket.unwrap_or_default();
        let listener = UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        println!("listening");
        let input_closed = async { drop(tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await) };
        Ok(worker.serve(UnixListenerStream::new(listener), timeouts, signals.next(), input_closed).await?)
    }
}
