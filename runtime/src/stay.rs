//! One placement's whole stay on the worker, as one task: it fetches, serves, drains and parks as the
//! orders say, and reports a step only once its memory is really free.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prost::Message;
use rouse_api::rpc::{Access, Allowance, Phase, Revision, Tier, Wake};
use rouse_backend::{Backend, DeviceError};
use rouse_checkpoint::{Cache, Entry};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::board::{Assignment, Board};
use crate::door::Door;
use crate::engine::{Engine, Room};
use crate::grammars::Grammars;
use crate::heap;
use crate::load::{LoadError, Packed};
use crate::replica::{Keepsake, Replica};

/// Usage changes with every step, and is reported no more often than this.
const USAGE_PERIOD: Duration = Duration::from_millis(200);
/// The cache is written this long after a load, so that the requests which waited for it go first.
const WRITE_DELAY: Duration = Duration::from_secs(1);

/// What all stays share.
pub struct Host<B: Backend> {
    pub backend: Arc<B>,
    pub device_bytes: u64,
    pub engine: Engine<B>,
    pub board: Board,
    pub cache: Cache,
    /// Those who write cache entries, and what tells them not to wait.
    pub writers: TaskTracker,
    pub closing: CancellationToken,
}

/// A model in host memory. All of it survives parking.
struct Held {
    packed: Packed,
    grammars: Arc<Grammars>,
    keepsake: Keepsake,
    /// Dropping the guard makes the writer start at once.
    writer: Option<(DropGuard, JoinHandle<Option<Entry>>)>,
}

impl Held {
    /// Trades memory of its own for the cache's file, which the kernel may reclaim.
    async fn rest(&mut self) {
        if let Some((hurry, writer)) = self.writer.take() {
            drop(hurry);
            if let Ok(Some(entry)) = writer.await {
                (self.packed.weights, self.packed.entry) = (entry.weights(), Some(entry));
            }
        }
        self.packed.entry.iter().for_each(Entry::rest);
    }
}

struct Stay<B: Backend> {
    host: Arc<Host<B>>,
    placement: u64,
    model: String,
    revision: Revision,
    access: Access,
    allowance: Allowance,
    tier: watch::Receiver<Tier>,
    sent_away: CancellationToken,
}

pub async fn run<B: Backend>(host: Arc<Host<B>>, Assignment { order, tier, sent_away }: Assignment) {
    let (placement, board) = (order.placement, host.board.clone());
    let (revision, allowance) = (order.revision.unwrap_or_default(), order.allowance.unwrap_or_default());
    let access = order.access.unwrap_or_default();
    let stay = Stay {
        host,
        placement,
        model: order.model,
        revision,
        access: access.clone(),
        allowance,
        tier,
        sent_away: sent_away.clone(),
    };
    let outcome = stay.follow_orders().await;
    heap::trim();
    if let Err(error) = outcome {
        board.report(placement, |it| (it.phase, it.failure) = (Phase::Failed.into(), access.redact(error.to_string())));
        sent_away.cancelled().await;
    }
    board.remove(placement);
}

impl<B: Backend> Stay<B> {
    async fn follow_orders(mut self) -> Result<(), LoadError> {
        if self.allowance.device_bytes > self.host.device_bytes || self.allowance.max_batch == 0 {
            return Err(
                DeviceError("the pool has allowed it more memory than the worker has, or no batch".into()).into()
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
                let (model, wake) = self.bring(held).await?;
                held = Some(self.serve(&room, model, wake).await?);
            } else if tier == Tier::Parked {
                let (mut model, _) = self.bring(held).await?;
                model.rest().await;
                held = Some(model);
                self.host.board.arrive(self.placement, None);
                heap::trim();
                self.tier.changed().await.ok();
            } else {
                return Ok(());
            }
        }
    }

    /// The model in host memory, from the nearest place that has it.
    async fn bring(&self, held: Option<Held>) -> Result<(Held, Wake), LoadError> {
        if let Some(held) = held {
            return Ok((held, Wake { from: Tier::Parked.into(), ..Wake::default() }));
        }
        let (started, cache, id) = (Instant::now(), self.host.cache.clone(), self.revision.id.clone());
        let (packed, from) = match spawn_blocking(move || Packed::from_cache::<B>(&cache, &id)).await? {
            Some(packed) => (packed, Tier::Cached),
            None => (
                Packed::from_source::<B>(&self.model, self.revision.clone(), &self.access, &self.sent_away).await?,
                Tier::Remote,
            ),
        };
        let fetch_seconds = started.elapsed().as_secs_f32();
        tracing::info!(model = self.model, from = from.label(), seconds = format_args!("{fetch_seconds:.2}"), "loaded");
        self.host.board.report(self.placement, |it| it.cached = from == Tier::Cached);
        let writer = (from == Tier::Remote && self.host.cache.max_bytes > 0).then(|| self.write_to_cache(&packed));
        let held =
            Held { grammars: Grammars::new(packed.notes.clone()), packed, keepsake: Keepsake::default(), writer };
        Ok((held, Wake { from: from.into(), fetch_seconds, ..Wake::default() }))
    }

    fn write_to_cache(&self, packed: &Packed) -> (DropGuard, JoinHandle<Option<Entry>>) {
        let (host, weights, notes) = (self.host.clone(), packed.weights.clone(), packed.notes.clone());
        let (placement, model, id) = (self.placement, self.model.clone(), self.revision.id.clone());
        let write = move || {
            heap::trim();
            // Another worker may have been quicker.
            let publish = || host.cache.publish(&id, B::PACKING, &weights, &notes.encode_to_vec());
            let outcome = host.cache.open(&id, B::PACKING).map_or_else(publish, Ok);
            match &outcome {
                Ok(_) => host.board.report(placement, |it| it.cached = true),
                Err(error) => tracing::warn!(model, "cannot cache it in {}: {error}", host.cache.folder.display()),
            }
            outcome.ok().inspect(Entry::rest)
        };
        let hurry = self.host.closing.child_token();
        let delay = tokio::time::timeout(WRITE_DELAY, hurry.clone().cancelled_owned());
        let writer = self.host.writers.spawn(async move {
            delay.await.ok();
            spawn_blocking(write).await.ok()?
        });
        (hurry.drop_guard(), writer)
    }

    /// Serves until it is ordered off the device and has drained.
    async fn serve(&mut self, room: &Room<B>, mut held: Held, mut wake: Wake) -> Result<Held, LoadError> {
        let (started, host, allowance) = (Instant::now(), self.host.clone(), self.allowance);
        let (mut held, replica) = spawn_blocking(move || {
            held.packed.entry.iter().for_each(Entry::rise);
            let keepsake = std::mem::take(&mut held.keepsake);
            let replica = Replica::new(&*host.backend, &held.packed, &allowance, host.device_bytes, keepsake);
            replica.map(|replica| (held, replica))
        })
        .await??;
        let mut usage = room.install(replica);
        let door = Arc::new(Door::new(&allowance, held.packed.config.vocab_size, held.grammars.clone()));
        wake.load_seconds = started.elapsed().as_secs_f32();

        let (board, placement, tier) = (&self.host.board, self.placement, &mut self.tier);
        board.report(placement, |it| (it.wake, it.usage) = (Some(wake), Some(*usage.borrow())));
        let report_usage = async {
            while usage.changed().await.is_ok() {
                let latest = *usage.borrow_and_update();
                board.report(placement, |it| it.usage = Some(latest));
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
                tokio::select! { _ = tier.changed() => {}, () = door.drain(), if !is_wanted => return }
            }
        };
        tokio::select! { () = report_usage => {}, () = follow_orders => {} }

        held.keepsake = room.remove(!self.sent_away.is_cancelled()).await;
        // The last word on its rates.
        board.report(placement, |it| it.usage = Some(*usage.borrow()));
        held.rest().await;
        Ok(held)
    }
}
