//! `rouse serve`: a gateway and a pool in one process, with workers as its children.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use anyhow::{Context, bail};
use bytesize::ByteSize;
use rouse_api::ModelSpec;
use rouse_checkpoint::STEP_TOKENS;
use rouse_gateway::Gateway;
use rouse_pool::{Launcher, Pool};
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::models::NamedSource;
use crate::worker::Device;

/// After a signal, requests already taken have this long to finish.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Serve {
    /// s3://bucket/prefix, hf://org/name[@revision] (or a bare org/name), or a folder
    #[arg(value_name = "[NAME=]SOURCE", required = true)]
    models: Vec<NamedSource>,

    /// The address of the HTTP API
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
    listen: String,

    /// Memory for weights, workspace and KV, shared equally by the models [default: half of the machine's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,

    /// Unload a model this long after its last request ends; a worker without models exits
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    release_after: Duration,

    /// Fail a request that has waited this long in the queue
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    max_wait: Duration,

    /// Limit a prompt and its reply to this many tokens [default: the checkpoint's context]
    #[arg(long, value_name = "TOKENS")]
    max_context: Option<NonZeroU32>,

    /// Requests that a model runs at once; the rest wait
    #[arg(long, value_name = "N", default_value = "64")]
    max_batch: NonZeroU32,

    #[command(flatten)]
    device: Device,
}

/// Half of the machine's memory, or of the container's.
fn default_memory() -> anyhow::Result<u64> {
    let mut system = sysinfo::System::new().context("cannot tell how much memory there is; set --memory")?;
    system.refresh_memory();
    let container = system.cgroup_limits().and_then(|limits| NonZeroU64::new(limits.total_memory));
    Ok(container.map_or(system.total_memory(), NonZeroU64::get) / 2)
}

impl Serve {
    fn specs(&self) -> anyhow::Result<Vec<ModelSpec>> {
        if self.max_batch.get() as usize > STEP_TOKENS {
            bail!("--max-batch is {}; use at most {STEP_TOKENS}", self.max_batch);
        }
        let mut specs: Vec<ModelSpec> = Vec::new();
        for NamedSource { name, source, aliases } in &self.models {
            if let Some(older) = specs.iter().find(|spec| spec.name == *name) {
                bail!(
                    "{source} cannot have the name `{name}`, which {} has; write NAME=SOURCE for one of them",
                    older.source
                );
            }
            specs.push(ModelSpec {
                name: name.clone(),
                source: source.to_string(),
                aliases: aliases.clone(),
                max_context: self.max_context,
                max_batch: self.max_batch,
                release_after: self.release_after,
                max_wait: self.max_wait,
            });
        }
        Ok(specs)
    }

    pub async fn run(self) -> anyhow::Result<()> {
        let models = self.specs()?;
        let names: Vec<String> = models.iter().map(|spec| spec.name.to_string()).collect();
        let listener = TcpListener::bind(&self.listen).await.map_err(|error| {
            anyhow::anyhow!("cannot listen on {}: {error}; choose another address with --listen", self.listen)
        })?;
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut signalled = async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };

        // Only this user can reach the sockets in it.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let sockets = tempfile::Builder::new()
            .prefix("rouse-")
            .permissions(private)
            .tempdir()
            .context("set TMPDIR to a writable folder")?;
        let pool_socket = sockets.path().join("pool");
        let pool_listener = UnixListener::bind(&pool_socket).context("set TMPDIR to a folder with a short path")?;
        let launcher = Launcher {
            program: std::env::current_exe()?,
            arguments: self.device.worker_arguments(),
            sockets: sockets.path().to_owned(),
        };
        let pool =
            Pool { models, memory: self.memory.map_or_else(default_memory, |size| Ok(size.as_u64()))?, launcher };
        let (stop_pool, pool_stopped) = oneshot::channel::<()>();
        let mut pool = tokio::spawn(pool.run(pool_listener, async { pool_stopped.await.unwrap_or_default() }));

        let gateway = Gateway::connect(format!("unix://{}", pool_socket.display())).await?;
        let address = listener.local_addr()?;
        if !address.ip().is_loopback() {
            tracing::warn!("anyone who can reach {address} can use these models");
        }
        tracing::info!(models = names.join(","), "listening on http://{address}");
        let (stop_gateway, gateway_stopped) = oneshot::channel::<()>();
        let mut gateway = tokio::spawn(gateway.serve(listener, async { gateway_stopped.await.unwrap_or_default() }));

        tokio::select! {
            () = signalled() => {}
            _ = &mut pool => bail!("the pool has stopped"),
            _ = &mut gateway => bail!("the gateway has stopped"),
        }
        tracing::info!("finishing the requests in flight; signal again to stop at once");
        drop(stop_gateway);
        tokio::select! { _ = tokio::time::timeout(DRAIN_TIMEOUT, &mut gateway) => {}, () = signalled() => {} }
        gateway.abort();
        drop(stop_pool);
        Ok(pool.await?)
    }
}
