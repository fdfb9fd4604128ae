//! One placement's whole stay on the worker, as one task: it fetches, serves, drains and parks as the
//! orders say, and reports a step only once its memory is really free.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_api::rpc::{Access, Allowance, Tier, Wake};
use rouse_backend::{Backend, DeviceError};
use rouse_checkpoint::{Cache, Recipe};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::board::{Assignment, Board};
use crate::door::Door;
use crate::engine::{Engine, Room};
use crate::heap;
use crate::held::Held;
use crate::kv::Spill;
use crate::load::{LoadError, Packed, Upload};
use crate::pins::Pins;
use crate::serving::{self, Grant};

/// Usage changes with every step, and is reported no more often than this.
pub const USAGE_PERIOD: Duration = Duration::from_millis(200);

/// What all stays share.
pub struct Host<B: Backend> {
    pub backend: Arc<B>,
    pub device_bytes: u64,
    pub host_bytes: u64,
    pub engine: Engine<B>,
    pub board: Board<Door>,
    pub cache: Cache,
    pub pins: Pins,
    pub spill: Spill,
    /// Those who write cache entries, and what tells them not to wait.
    pub writers: TaskTracker,
    pub closing: CancellationToken,
}

struct Stay<B: Backend> {
    host: Arc<Host<B>>,
    placement: u64,
    model: String,
    recipe: Recipe,
    access: Access,
    allowance: Allowance,
    tier: watch::Receiver<Tier>,
    sent_away: CancellationToken,
    addresses: Arc<B::Addresses>,
    /// They hold host memory until they end.
    pinning: TaskTracker,
}

pub async fn run<B: Backend>(host: Arc<Host<B>>, Assignment { order, tier, sent_away }: Assignment) {
    let (placement, board, backend) = (order.placement, host.board.clone(), host.backend.clone());
    let (recipe, allowance) = (Recipe::of(&order), order.allowance.unwrap_or_default());
    let (access, pinning, spill) = (order.access.unwrap_or_default(), TaskTracker::new(), host.spill.of(placement));
    let stay = Stay {
        host,
        placement,
        model: order.model,
        recipe,
        access: access.clone(),
        allowance,
        tier,
        sent_away: sent_away.clone(),
        addresses: Arc::default(),
        pinning: pinning.clone(),
    };
    let outcome = stay.follow_orders().await;
    spill.clear();
    pinning.close();
    pinning.wait().await;
    heap::trim();
    // The worker is ending, and the model is not to blame.
    if backend.fault().is_some() {
        return;
    }
    board.remove(placement, outcome.err().map(|error| access.redact(error.to_string())), &sent_away).await;
}

impl<B: Backend> Stay<B> {
    async fn follow_orders(mut self) -> Result<(), LoadError> {
        if self.allowance.device_bytes > self.host.device_bytes || self.allowance.max_batch == 0 {
            return Err(
                DeviceError("the pool has allowed it more memory than the worker has, or no batch".into()).into()
            );
        }
        if self.recipe.vllm.is_some() {
            return Err(DeviceError("this worker does not run vLLM".into()).into());
        }
        if !self.recipe.quantization.runs_on(B::DEVICE) {
            return Err(
                DeviceError("this worker's device cannot serve its `quantization`; leave that out".into()).into()
            );
        }
        let mut held: Option<Held> = None;
        loop {
            let tier = *self.tier.borrow_and_update();
            if tier == Tier::Serving {
                let room = tokio::select! {
                    room = self.host.engine.reserve(self.placement, self.allowance.device_bytes) => room,
                    _ = self.tier.changed() => continue,
                };
                let (model, upload, wake) = self.bring(held, Some(self.upload())).await?;
                held = Some(self.serve(&room, model, upload.unwrap_or_else(|| self.upload()), wake).await?);
            } else if tier == Tier::Parked {
                let (model, ..) = self.bring(held, None).await?;
                held = Some(self.park(model).await);
            } else {
                // Giving back gigabytes of pinned memory takes a while.
                return Ok(spawn_blocking(|| drop(held)).await?);
            }
        }
    }

    fn upload(&self) -> Upload<B> {
        Upload::new(self.host.backend.clone(), self.addresses.clone())
    }

    /// The model in host memory, from the nearest place that has it. What is read on the way goes to `upload`.
    async fn bring(
        &self,
        held: Option<Held>,
        upload: Option<Upload<B>>,
    ) -> Result<(Held, Option<Upload<B>>, Wake), LoadError> {
        if let Some(held) = held {
            return Ok((held, upload, Wake { from: Tier::Parked.into(), ..Wake::default() }));
        }
        let (started, host, recipe) = (Instant::now(), self.host.clone(), self.recipe.clone());
        let read_cache = move || match Packed::from_cache(&*host.backend, &host.cache, &recipe, upload.as_ref()) {
            None => (None, upload.map(Upload::restart)),
            packed => (packed, upload),
        };
        let ((packed, upload), from) = match spawn_blocking(read_cache).await? {
            (Some(packed), upload) => ((packed, upload), Tier::Cached),
            (None, upload) => {
                let (backend, recipe) = (&*self.host.backend, self.recipe.clone());
                let load = Packed::from_source(backend, &self.model, recipe, &self.access, upload, &self.sent_away);
                (load.await?, Tier::Remote)
            }
        };
        let fetch_seconds = started.elapsed().as_secs_f32();
        tracing::info!(model = self.model, from = from.label(), seconds = format_args!("{fetch_seconds:.2}"), "loaded");
        self.host.board.report(self.placement, |it| it.cached = from == Tier::Cached);
        let mut held = Held::new(packed);
        if from == Tier::Remote && self.host.cache.max_bytes > 0 {
            held.write_to_cache(&self.host, self.placement, self.model.clone(), self.recipe.id());
        }
        Ok((held, upload, Wake { from: from.into(), fetch_seconds, ..Wake::default() }))
    }

    /// Stays parked until the next order.
    async fn park(&mut self, mut held: Held) -> Held {
        // Where the host's copy is the device's, only the cache's file frees the device's memory.
        if !B::COPIES_WEIGHTS {
            held.rest().await;
        }
        self.host.board.arrive(self.placement, None);
        heap::trim();
        let pin = async {
            if B::COPIES_WEIGHTS {
                held.rest().await;
                held.pin(&self.host, &self.pinning).await;
            }
            std::future::pending().await
        };
        tokio::select! { () = pin => {}, _ = self.tier.changed() => {} }
        held
    }

    /// Serves until it is ordered off the device and has drained.
    async fn serve(
        &mut self,
        room: &Room<B>,
        mut held: Held,
        upload: Upload<B>,
        mut wake: Wake,
    ) -> Result<Held, LoadError> {
        let (started, host, allowance) = (Instant::now(), self.host.clone(), self.allowance);
        let spill = host.spill.of(self.placement);
        let (mut held, replica) = spawn_blocking(move || {
            let uploaded = upload.finish(&held.rise())?;
            let kept = std::mem::take(&mut held.keepsake);
            let grant = Grant { allowance, device_bytes: host.device_bytes, kept, spill };
            serving::start(&*host.backend, &held.packed, uploaded, grant).map(|replica| (held, replica))
        })
        .await??;
        let mut usage = room.install(replica);
        let door = Arc::new(Door::new(&allowance, self.recipe.revision.clone(), &held.packed, held.grammars.clone()));
        wake.load_seconds = started.elapsed().as_secs_f32();

        let (board, placement, tier) = (&self.host.board, self.placement, &mut self.tier);
        board.report(placement, |it| (it.wake, it.usage) = (Some(wake), Some(*usage.borrow())));
        let report_usage = async {
            while usage.changed().await.is_ok() {
                let latest = *usage.borrow_and_update();
                board.report(placement, |it| (it.usage, it.adapters) = (Some(latest), door.adapters.ids()));
                tokio::time::sleep(USAGE_PERIOD).await;
            }
            std::future::pending().await
        };
        let follow_orders = async {
            loop {
                let is_wanted = *tier.borrow_and_update() == Tier::Serving;
                room.set_draining(!is_wanted);
                if is_wanted {
                    board.arrive(placement, Some(door.clone()));
                }
                // A new order to serve calls the drain off.
                tokio::select! { _ = tier.changed() => {}, () = door.admission.drain(), if !is_wanted => return }
            }
        };
        let free_host_copy = async {
            if B::COPIES_WEIGHTS {
                held.settle().await;
            }
            std::future::pending().await
        };
        tokio::select! { () = report_usage => {}, () = follow_orders => {}, () = free_host_copy => {} }

        held.keepsake = room.remove(!self.sent_away.is_cancelled()).await;
        // The last word on its rates.
        board.report(placement, |it| (it.usage, it.adapters) = (Some(*usage.borrow()), Vec::new()));
        if !B::COPIES_WEIGHTS {
            held.rest().await;
        }
        Ok(held)
    }
}
