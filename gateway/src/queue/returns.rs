//! The callers who have been sent tool calls, and are expected back with the results.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use rouse_api::FOREVER;
use rouse_api::keys::Key;
use tokio::time::Instant;

use super::{Inner, Queues};
use crate::agent::Stem;

/// Beyond it, the oldest are forgotten.
const MAX_ERRANDS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

/// One reply's calls.
struct Errand {
    key: String,
    model: String,
    /// The model that is awaited: that one, or its base.
    lane: String,
    placement: u64,
    since: Instant,
    awaited_until: Instant,
}

pub struct Errands(LruCache<Stem, Errand>);

impl Default for Errands {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_ERRANDS))
    }
}

impl Inner {
    fn stop_awaiting(&mut self, stem: Stem, errand: &Errand) {
        self.lanes.get_mut(&errand.lane).map(|lane| lane.awaited.remove(&(errand.awaited_until, stem)));
    }
}

/// A caller who is back. Its model is awaited until this is dropped, so it never looks idle while the request is prepared.
pub struct Return {
    queues: Arc<Queues>,
    stem: Stem,
    errand: Errand,
    /// The time that its tools took.
    pub away: Duration,
}

impl Return {
    /// The replica of that model which has the conversation's KV.
    pub fn home(&self, model: &str) -> Option<u64> {
        (self.errand.model == model).then_some(self.errand.placement)
    }
}

impl Drop for Return {
    fn drop(&mut self) {
        self.queues.lock().stop_awaiting(self.stem, &self.errand);
        self.queues.demand_changed.send_replace(());
    }
}

impl Queues {
    pub fn expect(&self, key: &Key, stem: Stem, model: String, placement: u64, within: Duration) {
        let (mut inner, since) = (self.lock(), Instant::now());
        let lane = inner.lane_of(&model).to_owned();
        let errand =
            Errand { key: key.name.clone(), model, lane, placement, since, awaited_until: since + within.min(FOREVER) };
        inner.lanes.get_mut(&errand.lane).map(|lane| lane.awaited.insert((errand.awaited_until, stem)));
        if let Some((stem, oldest)) = inner.errands.0.push(stem, errand) {
            inner.stop_awaiting(stem, &oldest);
        }
        self.demand_changed.send_replace(());
    }

    pub fn take_return(self: &Arc<Self>, key: &Key, stem: Stem) -> Option<Return> {
        let errands = &mut self.lock().errands.0;
        errands.peek(&stem).filter(|errand| errand.key == key.name)?;
        errands.pop(&stem).map(|errand| Return { queues: self.clone(), stem, away: errand.since.elapsed(), errand })
    }
}
