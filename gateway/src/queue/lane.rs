//! One model's queue: who waits, who runs where, and which replica takes the next.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::take;

use hyper::StatusCode;
use rouse_api::rpc::{Description, ModelDemand, ModelEntry, Rates, Route};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::error::ApiError;

/// Bounds the memory that one model's waiting requests hold. Beyond it: 429 with `Retry-After`.
pub const MAX_WAITING: usize = 1024;
/// A request goes to the replica that has its prefix, unless that one has this many more than another.
const AFFINITY_SLACK: usize = 2;

pub type Answer<T> = oneshot::Sender<Result<T, ApiError>>;

pub struct Waiter {
    /// What it was tokenized for.
    pub revision: String,
    /// A hash of its tenant and the start of its prompt.
    pub affinity: u64,
    /// The placements that it could not reach, or lost. It goes to them only if there is no other.
    pub shunned: Vec<u64>,
    /// The replica, and since when it serves. `None` if the model's files have changed meanwhile.
    pub answer: Answer<Option<(Route, Instant)>>,
}

#[derive(Default)]
pub struct Lane {
    pub entry: ModelEntry,
    /// Tickets are numbered in order of arrival.
    pub describing: BTreeMap<u64, Answer<Description>>,
    pub waiting: BTreeMap<u64, Waiter>,
    /// The placement that each ticket was sent to. Counting here never lags behind dispatch.
    pub running: HashMap<u64, u64>,
    pub queued_total: u64,
    /// From then on its demand is reported, so that the pool also hears of its end.
    pub was_asked: bool,
    serving_since: HashMap<u64, Instant>,
}

impl Lane {
    pub fn update(&mut self, mut entry: ModelEntry) {
        // A new pool has yet to read the files, or cannot, but the replicas that it found still serve.
        let is_known = |route: &Route| self.serving_since.contains_key(&route.placement);
        if entry.description.is_none() && !entry.routes.is_empty() && entry.routes.iter().all(is_known) {
            entry.description = self.entry.description.take();
        }
        if entry.failures > self.entry.failures {
            let error = ApiError::unavailable(&entry.name, entry.failure()).retry_after(entry.backoff_seconds.into());
            take(&mut self.describing).into_values().for_each(|answer| drop(answer.send(Err(error.clone()))));
            take(&mut self.waiting).into_values().for_each(|waiter| drop(waiter.answer.send(Err(error.clone()))));
        }
        let since = |route: &Route| self.serving_since.get(&route.placement).copied().unwrap_or_else(Instant::now);
        self.serving_since = entry.routes.iter().map(|route| (route.placement, since(route))).collect();
        self.entry = entry;
    }

    pub fn dispatch(&mut self) {
        let ModelEntry { description: Some(description), routes, .. } = &self.entry else { return };
        take(&mut self.describing).into_values().for_each(|answer| drop(answer.send(Ok(description.clone()))));
        while let Some(first) = self.waiting.first_entry() {
            if first.get().revision != description.revision {
                first.remove().answer.send(Ok(None)).ok();
                continue;
            }
            let Some(route) = choose(routes, &self.running, first.get()) else { return };
            self.running.insert(*first.key(), route.placement);
            first.remove().answer.send(Ok(Some((route.clone(), self.serving_since[&route.placement])))).ok();
        }
    }

    pub fn demand(&self) -> ModelDemand {
        ModelDemand {
            model: self.entry.name.clone(),
            requests: (self.waiting.len() + self.running.len()) as u32,
            describing: self.describing.len() as u32,
            queued_total: self.queued_total,
            failures_seen: self.entry.failures,
        }
    }

    pub fn waiters(&self) -> usize {
        self.waiting.len() + self.describing.len()
    }

    pub fn check_room(&self) -> Result<(), ApiError> {
        if self.waiters() < MAX_WAITING {
            return Ok(());
        }
        let (name, condition) = (&self.entry.name, self.condition());
        let message = format!("{MAX_WAITING} requests already wait for `{name}`, which {condition}; try again later");
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message).retry_after(self.backlog_seconds()))
    }

    /// Until the model is predicted to have woken and worked off its queue.
    pub fn backlog_seconds(&self) -> f64 {
        let ModelEntry { routes, rates, wake_seconds, .. } = &self.entry;
        let max_batch = routes.first().map_or(u32::MAX, |route| route.capacity);
        let waiting = self.waiters() as u32;
        f64::from(*wake_seconds)
            + rates.unwrap_or(Rates::UNMEASURED).seconds_for(waiting, routes.len() as u32, max_batch)
    }

    pub fn condition(&self) -> String {
        match (self.entry.routes.is_empty(), self.entry.lacks_room, &self.entry.stall) {
            (false, ..) => "is busy".into(),
            (true, _, Some(stall)) => format!("has no worker ({stall})"),
            (true, false, None) => "is still starting".into(),
            (true, true, None) => "has no room beside the models that are serving".into(),
        }
    }
}

/// Each prefix ranks the replicas in its own way, so one that comes or goes moves few prefixes.
fn choose<'a>(routes: &'a [Route], running: &HashMap<u64, u64>, waiter: &Waiter) -> Option<&'a Route> {
    let used = |route: &Route| running.values().filter(|placement| **placement == route.placement).count();
    let is_shunned = |route: &Route| waiter.shunned.contains(&route.placement);
    let usable = routes.iter().filter(|route| !is_shunned(route) || routes.iter().all(is_shunned));
    let open: Vec<_> = usable.map(|it| (used(it), it)).filter(|(used, it)| *used < it.capacity as usize).collect();
    let least = open.iter().map(|(used, _)| *used).min()?;
    let rank = |route: &&Route| {
        let mut hasher = DefaultHasher::new();
        (waiter.affinity, route.placement).hash(&mut hasher);
        hasher.finish()
    };
    open.into_iter().filter(|(used, _)| *used <= least + AFFINITY_SLACK).map(|(_, route)| route).max_by_key(rank)
}
