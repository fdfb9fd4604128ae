//! One bounded queue per model. A sleeping model is one without capacity, so waiting for a wake and
//! waiting for a busy replica are the same thing.
//!
//! A request holds a [`Ticket`] from arrival to end. Dropping it gives up whatever it stood for.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::StatusCode;
use rouse_api::rpc::{Catalogue, Demand, Description, ModelDemand, ModelEntry, Route, WorkerEntry};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};
use tonic::transport::{Channel, Endpoint};

use crate::error::ApiError;

/// Bounds the memory that one model's waiting requests hold. Beyond it: 429 with `Retry-After`.
pub const MAX_WAITING: usize = 1024;
/// Stands for "never", without overflowing a clock.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

type Answer<T> = oneshot::Sender<Result<T, ApiError>>;

#[derive(Default)]
struct Lane {
    entry: ModelEntry,
    /// Tickets are numbered in order of arrival.
    describing: BTreeMap<u64, Answer<Description>>,
    /// Each with the revision that it was tokenized for.
    waiting: BTreeMap<u64, (String, Answer<Route>)>,
    /// The placement that each ticket was sent to. Counting here never lags behind dispatch.
    running: HashMap<u64, u64>,
    queued_total: u64,
}

impl Lane {
    fn update(&mut self, entry: ModelEntry) {
        if entry.failures > self.entry.failures {
            let error = ApiError::unavailable(&entry.name, entry.failure());
            std::mem::take(&mut self.describing).into_values().for_each(|answer| drop(answer.send(Err(error.clone()))));
            std::mem::take(&mut self.waiting)
                .into_values()
                .for_each(|(_, answer)| drop(answer.send(Err(error.clone()))));
        }
        self.entry = entry;
    }

    fn dispatch(&mut self) {
        let Some(description) = &self.entry.description else { return };
        std::mem::take(&mut self.describing)
            .into_values()
            .for_each(|answer| drop(answer.send(Ok(description.clone()))));
        for route in &self.entry.routes {
            let mut used = self.running.values().filter(|placement| **placement == route.placement).count();
            while used < route.capacity as usize
                && let Some((number, (revision, answer))) = self.waiting.pop_first()
            {
                if revision == description.revision {
                    self.running.insert(number, route.placement);
                    used += 1;
                    answer.send(Ok(route.clone())).ok();
                } else {
                    answer
                        .send(Err(ApiError::unavailable(&self.entry.name, "its files have just changed; try again")))
                        .ok();
                }
            }
        }
    }

    fn check_room(&self) -> Result<(), ApiError> {
        if self.waiting.len() + self.describing.len() < MAX_WAITING {
            return Ok(());
        }
        let message = format!(
            "{MAX_WAITING} requests already wait for `{}`, which {}; try again later",
            self.entry.name,
            self.condition()
        );
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message))
    }

    fn condition(&self) -> &'static str {
        if self.entry.routes.is_empty() { "is still starting" } else { "is busy" }
    }
}

#[derive(Default)]
struct Inner {
    lanes: BTreeMap<String, Lane>,
    workers: Vec<WorkerEntry>,
    channels: HashMap<String, Channel>,
    tickets_issued: u64,
}

#[derive(Default)]
pub struct Queues {
    inner: Mutex<Inner>,
    demand_changed: watch::Sender<()>,
    catalogue_changed: watch::Sender<()>,
}

pub struct ModelStatus {
    pub entry: ModelEntry,
    pub waiting: usize,
    pub running: usize,
}

impl Queues {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn demand_changes(&self) -> watch::Receiver<()> {
        self.demand_changed.subscribe()
    }

    pub fn catalogue_changes(&self) -> watch::Receiver<()> {
        self.catalogue_changed.subscribe()
    }

    pub fn apply(&self, catalogue: Catalogue) {
        let mut inner = self.lock();
        let (mut lanes, mut channels) = (std::mem::take(&mut inner.lanes), std::mem::take(&mut inner.channels));
        for entry in catalogue.models {
            inner.channels.extend(entry.routes.iter().filter_map(|route| channels.remove_entry(&route.address)));
            let mut lane = lanes.remove(&entry.name).unwrap_or_default();
            lane.update(entry);
            lane.dispatch();
            inner.lanes.insert(lane.entry.name.clone(), lane);
        }
        inner.workers = catalogue.workers;
        self.demand_changed.send_replace(());
        self.catalogue_changed.send_replace(());
    }

    pub fn demand(&self) -> Demand {
        let inner = self.lock();
        let asked_for = inner.lanes.values().filter(|lane| lane.queued_total > 0 || !lane.describing.is_empty());
        let models = asked_for.map(|lane| ModelDemand {
            model: lane.entry.name.clone(),
            requests: (lane.waiting.len() + lane.running.len()) as u32,
            describing: lane.describing.len() as u32,
            queued_total: lane.queued_total,
            failures_seen: lane.entry.failures,
        });
        Demand { models: models.collect() }
    }

    pub fn status(&self) -> (Vec<ModelStatus>, Vec<WorkerEntry>) {
        let inner = self.lock();
        let status = |lane: &Lane| ModelStatus {
            entry: lane.entry.clone(),
            waiting: lane.waiting.len() + lane.describing.len(),
            running: lane.running.len(),
        };
        (inner.lanes.values().map(status).collect(), inner.workers.clone())
    }

    /// The model with this name or alias. A name wins over another model's alias.
    pub fn find(&self, name: &str) -> Result<ModelEntry, ApiError> {
        let inner = self.lock();
        let by_alias = || inner.lanes.values().find(|lane| lane.entry.aliases.iter().any(|alias| alias == name));
        inner.lanes.get(name).or_else(by_alias).map(|lane| lane.entry.clone()).ok_or_else(|| {
            let names: Vec<&str> = inner.lanes.keys().map(String::as_str).collect();
            let message = format!("there is no model `{name:.253}`; use one of: {}", names.join(", "));
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).at("model")
        })
    }

    pub fn ticket(self: &Arc<Self>, model: &ModelEntry) -> Ticket {
        let mut inner = self.lock();
        inner.tickets_issued += 1;
        let max_wait = Duration::from_millis(model.max_wait_ms).min(LONGEST_WAIT);
        let (model, deadline) = (model.name.clone(), Instant::now() + max_wait);
        Ticket { queues: self.clone(), model, number: inner.tickets_issued, max_wait, deadline, was_queued: false }
    }

    /// The connection that all requests to a worker share.
    pub fn channel(&self, address: &str) -> Result<Channel, ApiError> {
        let mut inner = self.lock();
        if let Some(channel) = inner.channels.get(address) {
            return Ok(channel.clone());
        }
        let channel = Endpoint::from_shared(address.to_owned()).map_err(ApiError::internal)?.connect_lazy();
        inner.channels.insert(address.to_owned(), channel.clone());
        Ok(channel)
    }
}

pub struct Ticket {
    queues: Arc<Queues>,
    pub model: String,
    number: u64,
    max_wait: Duration,
    deadline: Instant,
    was_queued: bool,
}

impl Ticket {
    /// Waits until the pool has read the model's checkpoint. This wakes nothing.
    pub async fn description(&self) -> Result<Description, ApiError> {
        let (answer, answered) = oneshot::channel();
        self.change(|lane| lane.check_room().map(|()| drop(lane.describing.insert(self.number, answer))))??;
        self.wait(answered).await
    }

    /// Waits for a replica with room. Called again, it gives up that place, and waits ahead of all
    /// who arrived later.
    pub async fn route(&mut self, revision: &str) -> Result<Route, ApiError> {
        let (answer, answered) = oneshot::channel();
        self.change(|lane| {
            if !self.was_queued {
                lane.check_room()?;
            } else if Instant::now() >= self.deadline {
                return Err(self.timed_out("is not taking requests"));
            }
            lane.running.remove(&self.number);
            lane.waiting.insert(self.number, (revision.to_owned(), answer));
            lane.queued_total += 1;
            Ok(())
        })??;
        self.was_queued = true;
        self.wait(answered).await
    }

    /// Time spent generating is not time in the queue.
    pub fn restart_deadline(&mut self) {
        self.deadline = Instant::now() + self.max_wait;
    }

    async fn wait<T>(&self, answered: oneshot::Receiver<Result<T, ApiError>>) -> Result<T, ApiError> {
        match timeout_at(self.deadline, answered).await {
            Ok(answer) => answer.unwrap_or_else(|_| Err(self.removed())),
            Err(_) => Err(self.timed_out(self.change(|lane| lane.condition())?)),
        }
    }

    fn timed_out(&self, condition: &str) -> ApiError {
        let message = format!(
            "waited {:?} for `{}`, which {condition}; try again, or raise --max-wait",
            self.max_wait, self.model
        );
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "queue_timeout", message)
    }

    fn removed(&self) -> ApiError {
        ApiError::unavailable(&self.model, "it has been removed")
    }

    fn change<T>(&self, change: impl FnOnce(&mut Lane) -> T) -> Result<T, ApiError> {
        let mut inner = self.queues.lock();
        let lane = inner.lanes.get_mut(&self.model).ok_or_else(|| self.removed())?;
        let outcome = change(lane);
        lane.dispatch();
        self.queues.demand_changed.send_replace(());
        Ok(outcome)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let number = &self.number;
        self.change(|lane| {
            drop((lane.describing.remove(number), lane.waiting.remove(number), lane.running.remove(number)))
        })
        .ok();
    }
}

#[cfg(test)]
#[path = "queue_tests.rs"]
mod tests;
