//! One bounded queue per model. A sleeping model is one without capacity, so waiting for a wake and
//! waiting for a busy replica are the same thing. An adapter's requests wait in its base's queue.
//!
//! A request holds a [`Ticket`] from arrival to end. Dropping it gives up whatever it stood for.

mod lane;
mod line;
mod names;
mod parking;
mod returns;
mod ticket;
mod wakes;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rouse_api::keys::Key;
use rouse_api::peers::{Dialer, Role};
use rouse_api::rpc::{Catalogue, Demand, Description, ModelEntry, Usage, WorkerEntry};
use tokio::runtime::{self, Handle};
use tokio::sync::watch;
use tonic::transport::Channel;

use crate::error::ApiError;
use lane::Lane;
use returns::Errands;
pub use returns::Return;
pub use ticket::Ticket;
use wakes::Wakes;

#[derive(Default)]
struct Inner {
    lanes: BTreeMap<String, Lane>,
    workers: Vec<WorkerEntry>,
    /// By a worker's address, and the runtime that drives them.
    channels: HashMap<String, HashMap<runtime::Id, Channel>>,
    tickets_issued: u64,
    errands: Errands,
    wakes: Wakes,
}

impl Inner {
    /// The model whose replicas serve this one.
    fn lane_of<'a>(&'a self, model: &'a str) -> &'a str {
        self.lanes.get(model).and_then(|lane| lane.entry.base.as_deref()).unwrap_or(model)
    }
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
            if self.has_catalogue() {
                inner.wakes.note(&lane.entry, &entry);
            }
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

    pub fn wakes(&self) -> Wakes {
        self.lock().wakes.clone()
    }

    /// Of the models that have one, unless there are more than `limit` models.
    pub fn descriptions(&self, limit: usize) -> Vec<(String, Description)> {
        let inner = self.lock();
        let lanes = inner.lanes.values().take(if inner.lanes.len() <= limit { limit } else { 0 });
        lanes.filter_map(|lane| Some((lane.entry.name.clone(), lane.entry.description.clone()?))).collect()
    }

    /// The connection that all of this shard's requests to a worker share.
    pub fn channel(&self, address: &str) -> Result<Channel, ApiError> {
        let (mut inner, shard) = (self.lock(), Handle::current().id());
        if let Some(channel) = inner.channels.get(address).and_then(|all| all.get(&shard)) {
            return Ok(channel.clone());
        }
        let channel = self.dialer.channel(address, Role::Worker).map_err(ApiError::internal)?;
        inner.channels.entry(address.to_owned()).or_default().insert(shard, channel.clone());
        Ok(channel)
    }
}

#[cfg(test)]
mod tests;
