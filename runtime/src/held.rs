//! A model in host memory. All of it survives parking.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use rouse_backend::{Backend, Bytes};
use rouse_checkpoint::Entry;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::sync::DropGuard;
use tokio_util::task::TaskTracker;

use crate::grammars::Grammars;
use crate::heap;
use crate::load::{Image, Packed};
use crate::pins::Pin;
use crate::replica::Keepsake;
use crate::stay::Host;

/// The cache is written this long after a load, so that the requests which waited for it go first.
const WRITE_DELAY: Duration = Duration::from_secs(1);

pub struct Held {
    pub packed: Packed,
    pub grammars: Arc<Grammars>,
    pub keepsake: Keepsake,
    pin: Pin,
    /// Dropping the guard makes the writer start at once.
    writer: Option<(Option<DropGuard>, JoinHandle<Option<Entry>>)>,
}

impl Held {
    pub fn new(packed: Packed) -> Self {
        let grammars = Grammars::new(packed.notes.clone());
        Self { packed, grammars, keepsake: Keepsake::default(), pin: Pin::default(), writer: None }
    }

    pub fn write_to_cache<B: Backend>(&mut self, host: &Arc<Host<B>>, placement: u64, model: String, id: String) {
        let (hurry, writers) = (host.closing.child_token(), &host.writers);
        let (host, weights, notes) = (host.clone(), self.packed.weights.clone(), self.packed.notes.clone());
        let packing = Image::packing::<B>(&Image::all(&*host.backend, &self.packed.configs));
        let write = move || {
            heap::trim();
            // Another worker may have been quicker.
            let publish = || host.cache.publish(&id, &packing, &weights, &notes.encode_to_vec());
            let outcome = host.cache.open(&id, &packing).map_or_else(publish, Ok);
            match &outcome {
                Ok(_) => host.board.report(placement, |it| it.cached = true),
                Err(error) => tracing::warn!(model, "cannot cache it in {}: {error}", host.cache.folder.display()),
            }
            outcome.ok().inspect(Entry::rest)
        };
        let delay = tokio::time::timeout(WRITE_DELAY, hurry.clone().cancelled_owned());
        let writer = writers.spawn(async move {
            delay.await.ok();
            spawn_blocking(write).await.ok()?
        });
        self.writer = Some((Some(hurry.drop_guard()), writer));
    }

    /// Trades memory of its own for the cache's file once that is written, which the kernel may reclaim.
    /// It may be cancelled.
    pub async fn settle(&mut self) {
        if let Some((_, writer)) = &mut self.writer {
            if let Ok(Some(entry)) = writer.await {
                (self.packed.weights, self.packed.entry) = (entry.weights(), Some(entry));
            }
            self.writer = None;
        }
        self.packed.entry.iter().for_each(Entry::rest);
    }

    /// Settles as soon as it can.
    pub async fn rest(&mut self) {
        self.writer.iter_mut().for_each(|(hurry, _)| *hurry = None);
        self.settle().await;
    }

    /// Gets the weights into pinned memory. If it is cancelled, pinning goes on among `tasks`.
    pub async fn pin<B: Backend>(&mut self, host: &Arc<Host<B>>, tasks: &TaskTracker) {
        self.pin.set_parked(true);
        let (host, pin, weights) = (host.clone(), self.pin.clone(), self.packed.weights.clone());
        let fill = move || host.pins.fill(&pin, weights.len() as u64, || host.backend.pin(&weights));
        if let Ok(Err(error)) = tasks.spawn_blocking(fill).await {
            tracing::warn!("a parked model will wake more slowly, since its weights cannot be pinned: {error}");
        }
        if let Some(entry) = &self.packed.entry {
            entry.rest();
        } else if let Some(copy) = self.pin.rely_on() {
            // Without a file to fall back on, one copy is enough.
            self.packed.weights = copy;
        }
    }

    /// The copy of the weights to wake from. It blocks.
    pub fn rise(&self) -> Bytes {
        self.pin.set_parked(false).unwrap_or_else(|| {
            self.packed.entry.iter().for_each(Entry::rise);
            self.packed.weights.clone()
        })
    }
}
