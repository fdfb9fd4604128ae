//! `rouse serve`: a gateway and a pool in one process, with workers as its children.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use rouse_api::Device;
use rouse_api::peers::Dialer;
use rouse_checkpoint::reserved_bytes;
use rouse_pool::machine::{Fleet, Speeds};
use rouse_pool::{Group, Pool};
use tokio::net::UnixListener;
use tokio::sync::{oneshot, watch};
use tokio_stream::wrappers::UnixListenerStream;

use crate::children::Children;
use crate::device::{Choice, WorkerSettings};
use crate::gateway::Api;
use crate::gpu::PCIE_4;
use crate::logs::Logs;
use crate::memory::total_memory;
use crate::models::Models;
use crate::signals::Signals;
use crate::units;

/// The name of its one pool.
const POOL: &str = "local";

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten, next_help_heading = "Models")]
    models: Models,

    #[command(flatten, next_help_heading = "API")]
    api: Api,

    #[command(flatten, next_help_heading = "Workers")]
    policy: Policy,

    /// The most worker processes [default: one for each GPU, or 1]
    #[arg(long, value_name = "N")]
    workers: Option<NonZeroU16>,

    /// Each worker's device memory, for the weights, workspace and KV of the models that serve. On a GPU, 1.75GiB
    /// of it is the worker's own [default: its share of the smallest GPU, or of half of the machine's]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    memory: Option<ByteSize>,

    /// Each worker's memory for parked models [default: a quarter of the machine's, divided by --workers]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    host_memory: Option<ByteSize>,

    /// Where this machine is. A Model that names `regions` is served only if this is among them
    #[arg(long)]
    region: Option<String>,

    /// Keep usage records in this folder, for `rouse usage` to sum
    #[arg(long, value_name = "DIR")]
    usage_dir: Option<PathBuf>,

    /// What a worker costs, by which usage is priced
    #[arg(long, value_name = "PRICE", default_value = "0", value_parser = units::price)]
    price_per_hour: f64,

    #[command(flatten)]
    settings: WorkerSettings,
}

// `replay` takes these too.
#[derive(clap::Args)]
pub struct Policy {
    /// Empty workers to keep ready
    #[arg(long, value_name = "N", default_value = "0")]
    spare_workers: usize,

    /// A busy model serves at least this long before it gives way to one that waits
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::time)]
    min_residency: Duration,
}

impl Policy {
    pub fn fleet(
        &self,
        max_workers: usize,
        device_bytes: u64,
        host_bytes: u64,
        speeds: Speeds,
    ) -> anyhow::Result<Fleet> {
        let (spare_workers, min_residency) = (self.spare_workers, self.min_residency.min(rouse_api::FOREVER));
        ensure!(
            spare_workers <= max_workers,
            "--spare-workers is {spare_workers}; use at most the {max_workers} that there may be"
        );
        Ok(Fleet {
            min_workers: 0,
            max_workers,
            spare_workers,
            workers_per_node: max_workers,
            device_bytes,
            host_bytes,
            min_residency,
            speeds,
        })
    }
}

impl Serve {
    fn fleet(&self, choice: &Choice) -> anyhow::Result<Fleet> {
        let (gpus, reserved) = (choice.gpus.len(), reserved_bytes(choice.device()));
        let workers = self.workers.map_or(gpus.max(1), |count| count.get().into());
        let share = |part: u64| anyhow::Ok(total_memory()? / part / workers as u64);
        let of_gpu = choice.gpus.iter().map(|gpu| gpu.memory_bytes / workers.div_ceil(gpus) as u64).min();
        let memory = self.memory.map(|size| size.as_u64()).or(of_gpu).map_or_else(|| share(2), Ok)?;
        if let Some(most) = of_gpu {
            let [given, most, reserved] = [memory, most, reserved].map(ByteSize);
            ensure!(
                given > reserved,
                "a GPU's worker needs {reserved} itself, and has {given}; raise --memory or lower --workers"
            );
            // What the driver holds back is not among the memory that it reports.
            ensure!(
                given <= most + ByteSize(reserved.as_u64() / 2),
                "--memory is {given}, but a worker's share of a GPU is {most}; lower it"
            );
        }
        let host_bytes = self.host_memory.map_or_else(|| share(4), |size| Ok(size.as_u64()))?;
        let speeds = if choice.device() == Device::Cuda {
            Speeds { host: PCIE_4, ..Speeds::OF_A_CPU }
        } else {
            Speeds::OF_A_CPU
        };
        self.policy.fleet(workers, memory - reserved, host_bytes, speeds)
    }

    pub async fn run(self, logs: &Logs) -> anyhow::Result<()> {
        let choice = self.settings.common.device.choose()?;
        let (device, fleet) = (choice.device(), self.fleet(&choice)?);
        let (native, cache_bytes) = (Group::new(POOL, device, fleet), self.settings.cache().max_bytes);
        let native = Group { region: self.region.clone(), price_per_hour: self.price_per_hour, cache_bytes, ..native };
        let children = Children::new(native, &choice);
        let models = self.models.follow(children.groups_for(), self.region).await?;
        if let Some(folder) = &self.usage_dir {
            let tried = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
            tried.with_context(|| format!("cannot write to {}; choose another --usage-dir", folder.display()))?;
        }
        let names: Vec<String> = models.borrow().iter().map(|it| it.spec.name.to_string()).collect();
        tracing::info!("computing on {}", choice.reason);
        let (listener, front) = self.api.open().await?;
        let mut signals = Signals::new()?;

        // Only this user can reach the sockets in it.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let sockets = tempfile::Builder::new()
            .prefix("rouse-")
            .permissions(private)
            .tempdir()
            .context("set TMPDIR to a writable folder")?;
        let pool_socket = sockets.path().join("pool");
        let pool_listener = UnixListener::bind(&pool_socket).context("set TMPDIR to a folder with a short path")?;
        let clearing = watch::Sender::default();
        let launcher = children.launcher(&self.settings, logs, &choice, sockets.path(), clearing.subscribe())?;
        let pool = Pool {
            models,
            groups: launcher.devices.groups(),
            clearing,
            // Its workers end with it, so no pool ever follows another.
            epoch: 0,
            found: Vec::new(),
            launcher: Box::new(launcher),
            cache: Some(self.settings.cache()),
            usage_folder: self.usage_dir,
            snapshots: watch::Sender::default(),
            announcements: watch::Sender::default(),
        };
        let ((stop_pool, pool_stopped), connections) =
            (oneshot::channel::<()>(), UnixListenerStream::new(pool_listener));
        let mut pool = tokio::spawn(pool.run(connections, async { pool_stopped.await.unwrap_or_default() }));

        let gateway = self.api.gateway(&format!("unix://{}", pool_socket.display()), Dialer::default())?;
        tracing::info!(models = names.join(","), "listening on {}", self.api.url(&listener)?);
        let (stop_gateway, gateway_stopped) = oneshot::channel::<()>();
        let mut gateway =
            tokio::spawn(gateway.serve(listener, None, front, async { gateway_stopped.await.unwrap_or_default() }));

        tokio::select! {
            () = signals.next() => {}
            _ = &mut pool => bail!("the pool has stopped"),
            _ = &mut gateway => bail!("the gateway has stopped"),
        }
        tracing::info!("finishing the requests in flight; signal again to stop at once");
        drop(stop_gateway);
        tokio::select! { _ = tokio::time::timeout(self.settings.timeouts(device, false).drain, &mut gateway) => {}, () = signals.next() => {} }
        gateway.abort();
        drop(stop_pool);
        Ok(pool.await?)
    }
}
