//! One bounded queue per model. A sleeping model is one without capacity, so waiting for a wake and
//! waiting for a busy replica are the same thing.
//!
//! A request holds a [`Ticket`] from arrival to end. Dropping it gives up whatever it stood for.

mod lane;
mod line;
mod names;
mod returns;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::StatusCode;
use rouse_api::FOREVER;
use rouse_api::keys::Key;
use rouse_api::peers::{Dialer, Role};
use rouse_api::rpc::{Catalogue, Demand, Description, ModelEntry, Route, Usage, WorkerEntry};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};
use tonic::transport::Channel;

use crate::error::ApiError;
use crate::telemetry::{Stage, Timing};
use lane::Lane;
use line::Waiter;
use returns::Errands;
pub use returns::Return;

#[derive(Default)]
struct Inner {
    lanes: BTreeMap<String, Lane>,
    workers: Vec<WorkerEntry>,
    channels: HashMap<String, Channel>,
    tickets_issued: u64,
    errands: Errands,
}

#[derive(Default)]
pub struct Queues {
    inner: Mutex<Inner>,
    dialer: Dialer,
    demand_changed: watch::Sender<()>,
    waiter_added: watch::Sender<()>,
    /// True from the first catalogue on.
    catalogue_changed: watch::Sender<bool>,
}

pub struct ModelStatus {
    pub entry: ModelEntry,
    pub waiting: usize,
    pub running: usize,
}

impl ModelStatus {
    /// Of each replica that serves.
    pub fn usages(&self) -> impl Iterator<Item = Usage> {
        self.entry.routes.iter().filter_map(|route| route.usage)
    }
}

impl Queues {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, ..Self::default() }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn demand_changes(&self) -> watch::Receiver<()> {
        self.demand_changed.subscribe()
    }

    /// The changes of demand that somebody waits on.
    pub fn new_waiters(&self) -> watch::Receiver<()> {
        self.waiter_added.subscribe()
    }

    pub fn catalogue_changes(&self) -> watch::Receiver<bool> {
        self.catalogue_changed.subscribe()
    }

    pub fn has_catalogue(&self) -> bool {
        *self.catalogue_changed.borrow()
    }

    pub async fn first_catalogue(&self) {
        self.catalogue_changes().wait_for(|has_come| *has_come).await.ok();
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
        self.catalogue_changed.send_replace(true);
    }

    pub fn demand(&self) -> Demand {
        let inner = self.lock();
        let asked = || inner.lanes.values().filter(|lane| lane.was_asked);
        let is_asleep = |lane: &Lane| lane.entry.routes.is_empty();
        let mut oldest = HashMap::<String, u64>::new();
        for (key, number) in asked().filter(|lane| is_asleep(lane)).flat_map(|lane| lane.line.firsts()) {
            oldest.entry(key.scope()).and_modify(|first| *first = number.min(*first)).or_insert(number);
        }
        // Without keys, nothing says that two requests are from one tenant.
        let has_older = |(key, number): (&Key, u64)| !key.name.is_empty() && oldest[&key.scope()] < number;
        let yields = |lane: &Lane| is_asleep(lane) && lane.line.waiting() > 0 && lane.line.firsts().all(has_older);
        Demand { models: asked().map(|lane| lane.demand(yields(lane))).collect() }
    }

    pub fn status(&self) -> (Vec<ModelStatus>, Vec<WorkerEntry>) {
        let inner = self.lock();
        let status = |lane: &Lane| ModelStatus {
            entry: lane.entry.clone(),
            waiting: lane.waiters(),
            running: lane.line.running(),
        };
        (inner.lanes.values().map(status).collect(), inner.workers.clone())
    }

    /// Of the models that have one, unless there are more than `limit` models.
    pub fn descriptions(&self, limit: usize) -> Vec<(String, Description)> {
        let inner = self.lock();
        let lanes = inner.lanes.values().take(if inner.lanes.len() <= limit { limit } else { 0 });
        lanes.filter_map(|lane| Some((lane.entry.name.clone(), lane.entry.description.clone()?))).collect()
    }

    pub fn ticket(self: &Arc<Self>, model: &ModelEntry, key: &Arc<Key>) -> Ticket {
        self.issue(model.name.clone(), key.clone(), Duration::from_millis(model.max_wait_ms).min(FOREVER), false)
    }

    fn issue(self: &Arc<Self>, model: String, key: Arc<Key>, max_wait: Duration, was_queued: bool) -> Ticket {
        let mut inner = self.lock();
        inner.tickets_issued += 1;
        let (number, deadline) = (inner.tickets_issued, Instant::now() + max_wait);
        Ticket {
            queues: self.clone(),
            model,
            key,
            number,
            max_wait,
            deadline,
            was_queued,
            shunned: Vec::new(),
            home: None,
            timing: Timing::default(),
        }
    }

    /// The connection that all requests to a worker share.
    pub fn channel(&self, address: &str) -> Result<Channel, ApiError> {
        let mut inner = self.lock();
        if let Some(channel) = inner.channels.get(address) {
            return Ok(channel.clone());
        }
        let channel = self.dialer.channel(address, Role::Worker).map_err(ApiError::internal)?;
        inner.channels.insert(address.to_owned(), channel.clone());
        Ok(channel)
    }
}

pub struct Ticket {
    queues: Arc<Queues>,
    pub model: String,
    key: Arc<Key>,
    number: u64,
    pub max_wait: Duration,
    deadline: Instant,
    was_queued: bool,
    shunned: Vec<u64>,
    /// The replica that it prefers to any other.
    pub home: Option<u64>,
    pub timing: Timing,
}

impl Ticket {
    /// Gives further tickets for the same request, which a full queue does not refuse.
    pub fn issuer(&self) -> impl Fn() -> Ticket + use<> {
        let (queues, model, key, max_wait) = (self.queues.clone(), self.model.clone(), self.key.clone(), self.max_wait);
        let (home, timing) = (self.home, self.timing.clone());
        move || {
            let mut ticket = queues.issue(model.clone(), key.clone(), max_wait, true);
            (ticket.home, ticket.timing) = (home, timing.clone());
            ticket
        }
    }

    /// Waits until the pool has read the model's checkpoint. This wakes nothing.
    pub async fn description(&self) -> Result<Description, ApiError> {
        let (answer, answered) = oneshot::channel();
        self.change(|lane| {
            lane.was_asked = true;
            let admitted = if self.was_queued { Ok(()) } else { lane.check_room(&self.key) };
            admitted.map(|()| drop(lane.describing.insert(self.number, answer)))
        })??;
        self.wait(answered).await
    }

    /// Waits for a replica with room, or gives `None` once the model is of another revision. Called
    /// again, it gives up that place, and waits ahead of all who arrived later.
    pub async fn route(&mut self, revision: &str, affinity: u64) -> Result<Option<Route>, ApiError> {
        let ((answer, answered), began) = (oneshot::channel(), Instant::now());
        self.timing.enter(Stage::Queue);
        self.change(|lane| {
            if !self.was_queued {
                lane.check_room(&self.key)?;
            } else if began >= self.deadline {
                return Err(self.timed_out("is not taking requests"));
            }
            lane.line.add(
                &self.key,
                self.number,
                Waiter {
                    revision: revision.to_owned(),
                    affinity,
                    home: self.home,
                    shunned: self.shunned.clone(),
                    answer,
                },
            );
            (lane.queued_total, lane.was_asked) = (lane.queued_total + 1, true);
            Ok(())
        })??;
        self.was_queued = true;
        let outcome = self.wait(answered).await;
        let (wake, awake) =
            outcome.iter().flatten().next().map_or((None, began), |(route, since)| (route.wake, *since));
        self.timing.explain_wait(awake.saturating_duration_since(began), &wake.unwrap_or_default());
        Ok(outcome?.map(|(route, _)| route))
    }

    /// Waits a little for the pool to come back, unless the deadline has passed.
    pub async fn await_pool(&self, pause: Duration) -> Result<(), ApiError> {
        tokio::time::sleep(pause).await;
        if Instant::now() < self.deadline {
            Ok(())
        } else {
            Err(self.timed_out("has a tokenizer that the pool does not supply"))
        }
    }

    /// The pool may take a while to learn that a worker has died with its node.
    pub fn shun(&mut self, placement: u64) {
        if !self.shunned.contains(&placement) {
            self.shunned.push(placement);
        }
    }

    /// How much of `max_wait` has passed.
    pub fn waited(&self) -> Duration {
        self.max_wait.saturating_sub(self.deadline.saturating_duration_since(Instant::now()))
    }

    /// Time spent generating is not time in the queue.
    pub fn restart_deadline(&mut self) {
        self.deadline = Instant::now() + self.max_wait;
    }

    async fn wait<T>(&self, answered: oneshot::Receiver<Result<T, ApiError>>) -> Result<T, ApiError> {
        match timeout_at(self.deadline, answered).await {
            Ok(answer) => answer.unwrap_or_else(|_| Err(self.removed())),
            Err(_) => {
                Err(self.change(|lane| self.timed_out(&lane.condition()).retry_after(lane.backlog_seconds(&self.key)))?)
            }
        }
    }

    pub fn timed_out(&self, condition: &str) -> ApiError {
        let message = format!(
            "waited {:?} for `{}`, which {condition}; try again, or raise --max-wait (`maxWait` in a manifest)",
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
        let (before, outcome) = (lane.waiters(), change(lane));
        lane.dispatch();
        self.queues.demand_changed.send_replace(());
        self.queues.waiter_added.send_if_modified(|()| lane.waiters() > before);
        Ok(outcome)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.change(|lane| {
            lane.describing.remove(&self.number);
            lane.line.remove(&self.key, self.number);
        })
        .ok();
    }
}

#[cfg(test)]
mod tests;
