//! One model's queue, and what the pool says of the model.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::take;

use rouse_api::keys::Key;
use rouse_api::milliseconds;
use rouse_api::rpc::{Description, ModelDemand, ModelEntry, Rates, Route};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::line::Line;
use crate::agent::Stem;
use crate::error::ApiError;

/// Of one key, for one model. Beyond it: 429 with `Retry-After`.
pub const MAX_WAITING: usize = 16_384;
/// Likewise for a request that a serving model is predicted to keep waiting for this share of its `maxWait`. The rest is
/// for the prediction's error, so that those who are taken are also answered.
const MAX_PREDICTED_WAIT: f64 = 0.5;

pub type Answer<T> = oneshot::Sender<Result<T, ApiError>>;

#[derive(Default)]
pub struct Lane {
    pub entry: ModelEntry,
    /// By the numbers of their tickets.
    pub describing: BTreeMap<u64, Answer<Description>>,
    pub line: Line,
    /// Until when each caller who has gone to run tools is expected.
    pub awaited: BTreeSet<(Instant, Stem)>,
    pub queued_total: u64,
    /// Those who wait for it to park.
    pub parkers: u32,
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
            self.line.take_waiters().for_each(|waiter| drop(waiter.answer.send(Err(error.clone()))));
        }
        let since = |route: &Route| self.serving_since.get(&route.placement).copied().unwrap_or_else(Instant::now);
        self.serving_since = entry.routes.iter().map(|route| (route.placement, since(route))).collect();
        self.entry = entry;
    }

    pub fn dispatch(&mut self) {
        let ModelEntry { description: Some(description), routes, .. } = &self.entry else { return };
        take(&mut self.describing).into_values().for_each(|answer| drop(answer.send(Ok(description.clone()))));
        while let Some((waiter, route)) = self.line.next(routes, &description.revision) {
            waiter.answer.send(Ok(route.map(|route| (route.clone(), self.serving_since[&route.placement])))).ok();
        }
    }

    pub fn demand(&self, yields: bool) -> ModelDemand {
        ModelDemand {
            model: self.entry.name.clone(),
            requests: (self.line.waiting() + self.line.running()) as u32,
            describing: self.describing.len() as u32,
            queued_total: self.queued_total,
            failures_seen: self.entry.failures,
            yields,
            parks: self.parkers > 0,
            awaited_ms: self.awaited.last().map_or(0, |(until, _)| milliseconds(*until - Instant::now())),
        }
    }

    pub fn waiters(&self) -> usize {
        self.line.waiting() + self.describing.len()
    }

    pub fn check_room(&self, key: &Key) -> Result<(), ApiError> {
        let ModelEntry { name, routes, rates, max_wait_ms, .. } = &self.entry;
        let (ahead, places) = (self.line.ahead_of(key), routes.iter().map(|it| it.capacity as usize).sum());
        let is_too_long = || self.backlog_seconds(key) > MAX_PREDICTED_WAIT * *max_wait_ms as f64 / 1000.0;
        let is_overloaded = !routes.is_empty() && rates.is_some() && ahead > places && is_too_long();
        if self.line.waiting_of(key) < MAX_WAITING && !is_overloaded {
            return Ok(());
        }
        let message =
            format!("{ahead} requests already wait for `{name}`, which {}; try again later", self.condition());
        Err(ApiError::queue_full(message).retry_after(self.backlog_seconds(key)))
    }

    /// Until the model is predicted to have woken, and to have come to one more request of this key.
    pub fn backlog_seconds(&self, key: &Key) -> f64 {
        let ModelEntry { routes, rates, wake_seconds, .. } = &self.entry;
        let max_batch = routes.first().map_or(u32::MAX, |route| route.capacity);
        let waiting = self.line.ahead_of(key) as u32;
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
