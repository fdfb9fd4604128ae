//! One placement's whole stay on a worker that supervises vLLM, as one task.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_api::rpc::{Access, Allowance, Order, Tier, Wake};
use rouse_checkpoint::{Checkpoint, Files, Footprint, Recipe, Source};
use tempfile::TempDir;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::{sleep, timeout};

use super::Host;
use super::client::Client;
use super::process::Process;
use super::relay::Door;
use crate::board::Assignment;
use crate::grammars::Grammars;
use crate::load::{LoadError, Notes, read_tokens};
use crate::stay::USAGE_PERIOD;

/// It may have hundreds of gigabytes to load, and kernels to compile.
const START_TIMEOUT: Duration = Duration::from_secs(3600);
const READY_PAUSE: Duration = Duration::from_millis(50);
const LOG_LEVEL: &str = "VLLM_LOGGING_LEVEL";

struct Running {
    process: Process,
    client: Client,
    /// While it sleeps.
    bed: Option<OwnedMutexGuard<()>>,
    /// Only this user can reach the socket in it.
    _folder: TempDir,
}

struct Stay<'a> {
    host: &'a Host,
    order: &'a Order,
    allowance: Allowance,
    tier: watch::Receiver<Tier>,
    running: Option<Running>,
}

struct Model {
    files: Files,
    notes: Arc<Notes>,
    grammars: Arc<Grammars>,
}

pub async fn run(host: Arc<Host>, Assignment { order, tier, sent_away }: Assignment) {
    let (access, allowance) = (order.access.clone().unwrap_or_default(), order.allowance.unwrap_or_default());
    let mut stay = Stay { host: &host, order: &order, allowance, tier, running: None };
    let mut devices = None;
    let follow = async {
        let started = Instant::now();
        let Some(model) = sent_away.run_until_cancelled(Box::pin(stay.fetch(&access))).await else { return Ok(()) };
        let model = model?;
        let from = if model.files.was_cached { Tier::Cached } else { Tier::Remote };
        let mut wake = Wake { from: from.into(), fetch_seconds: started.elapsed().as_secs_f32(), ..Wake::default() };
        loop {
            let tier = *stay.tier.borrow_and_update();
            if tier == Tier::Serving {
                devices = match devices.take() {
                    Some(held) => Some(held),
                    None => {
                        tokio::select! { free = host.devices.lock() => Some(free), _ = stay.tier.changed() => continue }
                    }
                };
                let Some(door) = sent_away.run_until_cancelled(stay.wake(&model, wake)).await else { return Ok(()) };
                stay.serve(Arc::new(door?)).await;
            } else if tier == Tier::Parked {
                stay.rest().await;
                devices = None;
                wake = Wake { from: Tier::Parked.into(), ..Wake::default() };
                host.board.arrive(order.placement, None);
                // The order that this sees is read again above.
                stay.tier.changed().await.ok();
            } else {
                return Ok::<_, LoadError>(());
            }
        }
    };
    let outcome = host.stopping.run_until_cancelled(follow).await;
    stay.stop().await;
    drop(devices);
    let failure = outcome.and_then(Result::err).map(|error| access.redact(error.to_string()));
    host.stopping.run_until_cancelled(host.board.remove(order.placement, failure, &sent_away)).await;
}

impl Stay<'_> {
    async fn fetch(&self, access: &Access) -> Result<Model, LoadError> {
        let files = Files::fetch(&self.host.settings.cache, &Recipe::of(self.order), access).await?;
        self.host.board.report(self.order.placement, |it| it.cached = files.is_in_cache());
        let checkpoint = Checkpoint::resolve(&Source::Folder(files.folder.clone()), &Access::default()).await?;
        let vocab_size = Footprint::parse(&checkpoint.config_json().await?)?.vocab_size;
        let notes = Arc::new(read_tokens(&checkpoint, vocab_size).await?);
        Ok(Model { files, grammars: Grammars::new(notes.clone()), notes })
    }

    async fn stop(&mut self) {
        if let Some(Running { process, bed: _until_stopped, .. }) = self.running.take() {
            process.stop().await;
        }
    }

    async fn wake(&mut self, model: &Model, mut wake: Wake) -> Result<Door, LoadError> {
        let started = Instant::now();
        if let Some(running) = self.running.as_mut().filter(|it| it.bed.is_some()) {
            match running.client.wake().await {
                Ok(()) => running.bed = None,
                Err(error) => {
                    tracing::warn!(model = self.order.model, "vLLM does not wake, and is started anew: {error}");
                    self.stop().await;
                }
            }
        }
        let client = match &self.running {
            Some(running) => running.client.clone(),
            None => {
                wake.from = wake.from.min(Tier::Cached.into());
                self.start(model).await?
            }
        };
        wake.load_seconds = started.elapsed().as_secs_f32();
        let seconds = format!("{:.2}", wake.fetch_seconds + wake.load_seconds);
        tracing::info!(model = self.order.model, from = wake.from().label(), %seconds, "loaded");
        self.host.board.report(self.order.placement, |it| it.wake = Some(wake));
        Ok(Door::new(&self.allowance, client, model.notes.clone(), model.grammars.clone()))
    }

    async fn start(&mut self, model: &Model) -> Result<Client, LoadError> {
        let (settings, failed) = (&self.host.settings, LoadError::Vllm);
        let order = self.order.vllm.as_ref().ok_or_else(|| failed("this worker runs only vLLM".into()))?;
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("rouse-").permissions(private).tempdir()?;
        let socket = folder.path().join("vllm");
        let client = Client::new(&socket)?;
        let process = Process::spawn(settings.command(&model.files.folder, &socket, &self.allowance, order));
        let process = process.map_err(|error| {
            let remedy = "install vLLM and name its program with --vllm, or in a cluster use an image that has it";
            failed(format!("`{}` cannot be started ({error}); {remedy}", settings.program.display()))
        })?;
        let running = self.running.insert(Running { process, client: client.clone(), bed: None, _folder: folder });
        let ready = async {
            while !client.is_healthy().await {
                sleep(READY_PAUSE).await;
            }
        };
        let remedy = "see the worker's log, and change the Model's `vllm`, `gpus` or `maxContext`";
        tokio::select! {
            outcome = timeout(START_TIMEOUT, ready) => {
                outcome.map_err(|_| failed(format!("vLLM has not started within {START_TIMEOUT:?}; {remedy}")))?;
            }
            cause = running.process.ended() => return Err(failed(format!("vLLM ended as it started ({cause}); {remedy}"))),
        }
        if !order.environment.contains_key(LOG_LEVEL) {
            running.process.mute();
        }
        Ok(client)
    }

    /// Until it is ordered off the devices and has drained.
    async fn serve(&mut self, door: Arc<Door>) {
        let (host, placement, mut load) = (self.host, self.order.placement, door.load.subscribe());
        let Self { tier, running: Some(running), allowance, .. } = self else { return };
        let report_usage = async {
            loop {
                let usage = load.borrow_and_update().usage(allowance);
                host.board.report(placement, |it| it.usage = Some(usage));
                sleep(USAGE_PERIOD).await;
                load.changed().await.ok();
            }
        };
        let follow_orders = async {
            loop {
                let is_wanted = *tier.borrow_and_update() == Tier::Serving;
                if is_wanted {
                    host.board.arrive(placement, Some(door.clone()));
                }
                // A new order to serve calls the drain off.
                tokio::select! { _ = tier.changed() => {}, () = door.admission.drain(), if !is_wanted => return }
            }
        };
        tokio::select! {
            () = report_usage => {}
            () = follow_orders => {}
            cause = running.process.ended() => {
                let remedy = format!("to have its output in the log, set {LOG_LEVEL} in the Model's `vllm.env`");
                host.fail(format!("vLLM has ended ({cause}); {remedy}")).await
            }
        }
        host.board.report(placement, |it| it.usage = Some(door.load.borrow().usage(allowance)));
    }

    /// Frees the devices: by sleep where it can, and else by stopping.
    async fn rest(&mut self) {
        let Some(running) = self.running.as_mut().filter(|it| it.bed.is_none()) else { return };
        if let Some(bed) = self.host.bed.clone().try_lock_owned().ok().filter(|_| self.host.settings.may_sleep()) {
            match running.client.sleep().await {
                Ok(()) => return running.bed = Some(bed),
                Err(error) => tracing::warn!(model = self.order.model, "vLLM does not sleep, and is stopped: {error}"),
            }
        }
        self.stop().await;
    }
}
