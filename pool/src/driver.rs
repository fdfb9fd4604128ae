//! The task that runs the machine: it performs each action, feeds the outcome back as an event, and
//! publishes the catalogue.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use rouse_api::ModelSpec;
use rouse_api::rpc::{self, Demand, Orders};
use rouse_checkpoint::Cache;
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{AbortHandle, JoinSet, spawn_blocking};

use crate::catalogue::{catalogue, log_changes};
use crate::describe::{Assets, Described, describe};
use crate::machine::{Action, Event, Fleet, GatewayId, Machine, ModelId, Order, WorkerId};
use crate::process::{Launcher, Process};
use crate::service;

/// Senders wait beyond this.
const MAX_MESSAGES: usize = 256;
/// The workers of `rouse serve` end with it, so no pool ever follows another.
pub(crate) const EPOCH: u64 = 0;
/// They all share one disk.
const NODE: usize = 0;

pub(crate) enum Message {
    Event(Event),
    Demand(GatewayId, Demand),
    Asset(String, oneshot::Sender<Option<Bytes>>),
}

/// The pool of `rouse serve`, whose workers are child processes.
pub struct Pool {
    /// The models, now and after each change.
    pub models: watch::Receiver<Vec<ModelSpec>>,
    pub fleet: Fleet,
    pub cache: Cache,
    pub launcher: Launcher,
}

struct Driver {
    pool: Pool,
    machine: Machine,
    events: VecDeque<Event>,
    described: BTreeMap<ModelId, Described>,
    assets: Arc<Assets>,
    /// The latest reading of each model's files. Any other is out of date.
    readings: BTreeMap<ModelId, AbortHandle>,
    readers: JoinSet<(ModelId, Result<Described, String>)>,
    processes: BTreeMap<WorkerId, Process>,
    cached: BTreeSet<ModelId>,
    /// The placements whose workers have said that they are on disk. When that changes, so may the disk have.
    told_cached: BTreeMap<WorkerId, Vec<u64>>,
    must_scan: bool,
    must_publish: bool,
    inbox: mpsc::Sender<Message>,
}

impl Pool {
    /// Serves gateways on `listener` until `stop` ends, and returns once the workers have exited.
    pub async fn run(self, listener: UnixListener, stop: impl Future<Output = ()>) {
        let (inbox, mut messages) = mpsc::channel(MAX_MESSAGES);
        let mut driver = Driver {
            machine: Machine::new(Instant::now(), self.fleet, EPOCH, &[]),
            events: VecDeque::from([Event::Tick]),
            described: BTreeMap::new(),
            assets: Arc::default(),
            readings: BTreeMap::new(),
            readers: JoinSet::new(),
            processes: BTreeMap::new(),
            cached: BTreeSet::new(),
            told_cached: BTreeMap::new(),
            must_scan: false,
            must_publish: false,
            inbox: inbox.clone(),
            pool: self,
        };
        driver.take_specs();
        driver.settle().await;
        let published = watch::Sender::new(Arc::new(driver.catalogue()));
        let mut service = JoinSet::new();
        service.spawn(service::serve(listener, inbox, published.subscribe()));

        tokio::pin!(stop);
        loop {
            let deadline = driver.machine.next_deadline();
            tokio::select! {
                Some(message) = messages.recv() => driver.receive(message),
                Some(Ok((task, (model, outcome)))) = driver.readers.join_next_with_id() => {
                    if driver.readings.get(&model).is_some_and(|latest| latest.id() == task) {
                        driver.take_description(model, outcome);
                    }
                }
                Ok(()) = driver.pool.models.changed() => driver.take_specs(),
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {
                    driver.events.push_back(Event::Tick);
                }
                () = &mut stop => break,
            }
            driver.settle().await;
            if std::mem::take(&mut driver.must_publish) {
                let latest = Arc::new(driver.catalogue());
                if *published.borrow() != latest {
                    log_changes(&published.send_replace(latest.clone()), &latest);
                }
            }
        }
        let mut running: BTreeSet<WorkerId> = std::mem::take(&mut driver.processes).into_keys().collect();
        while !running.is_empty()
            && let Some(message) = messages.recv().await
        {
            if let Message::Event(Event::Exited(id, _)) = message {
                running.remove(&id);
            }
        }
    }
}

impl Driver {
    fn catalogue(&self) -> rpc::Catalogue {
        catalogue(&self.machine, &self.pool.fleet, &self.described, &self.processes)
    }

    fn take_specs(&mut self) {
        let specs = self.pool.models.borrow_and_update().clone();
        let names: BTreeSet<_> = specs.iter().map(|spec| &spec.name).collect();
        for (index, model) in self.machine.models().iter().enumerate() {
            if model.is_defined && !names.contains(&model.spec.name) {
                self.events.push_back(Event::Remove(ModelId(index)));
                self.readings.remove(&ModelId(index)).inspect(|task| task.abort());
                self.described.remove(&ModelId(index));
            }
        }
        let is_known = |spec: &ModelSpec| {
            let model = self.machine.id_of(spec.name.as_str()).map(|id| &self.machine.models()[id.0]);
            model.is_some_and(|model| model.is_defined && model.spec == *spec)
        };
        self.events.extend(specs.into_iter().filter(|spec| !is_known(spec)).map(|spec| Event::Define(Box::new(spec))));
    }

    fn take_description(&mut self, model: ModelId, outcome: Result<Described, String>) {
        self.must_scan = true;
        let allowance = outcome.as_ref().map(|described| described.allowance).map_err(String::clone);
        self.described.extend(outcome.ok().map(|described| (model, described)));
        self.events.push_back(Event::Described(model, allowance));
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Event(event) => {
                match &event {
                    Event::Report(id, state) => {
                        let cached: Vec<u64> =
                            state.residents.iter().filter(|it| it.cached).map(|it| it.placement).collect();
                        self.must_scan |= self.told_cached.insert(*id, cached.clone()) != Some(cached);
                    }
                    Event::Exited(id, _) => {
                        self.processes.remove(id);
                        self.told_cached.remove(id);
                        (self.must_scan, self.must_publish) = (true, true);
                    }
                    _ => {}
                }
                self.events.push_back(event);
            }
            Message::Demand(gateway, demand) => {
                let known = demand.models.into_iter().filter_map(|it| Some((self.machine.id_of(&it.model)?, it)));
                self.events.extend(known.map(|(model, demand)| Event::Demand(gateway, model, demand)));
            }
            Message::Asset(hash, reply) => drop(reply.send(self.assets.get(&hash))),
        }
    }

    async fn settle(&mut self) {
        if std::mem::take(&mut self.must_scan) {
            let cache = self.pool.cache.clone();
            let revisions = spawn_blocking(move || cache.revisions()).await.unwrap_or_default();
            let on_disk = self.described.iter().filter(|(_, it)| revisions.contains(&it.revision.id));
            let cached: BTreeSet<ModelId> = on_disk.map(|(model, _)| *model).collect();
            for &model in cached.symmetric_difference(&self.cached) {
                self.events.push_front(Event::Cached { model, node: NODE, is_cached: cached.contains(&model) });
            }
            self.cached = cached;
        }
        while let Some(event) = self.events.pop_front() {
            self.machine.handle(Instant::now(), event).into_iter().for_each(|action| self.perform(action));
        }
    }

    fn perform(&mut self, action: Action) {
        self.must_publish = true;
        match action {
            Action::Describe(model) => {
                let (spec, assets) = (self.machine.models()[model.0].spec.clone(), self.assets.clone());
                let reading = describe(spec, self.pool.fleet.device_bytes, assets);
                let task = self.readers.spawn(async move { (model, reading.await.map_err(|error| error.to_string())) });
                self.readings.insert(model, task).inspect(|older| older.abort());
            }
            Action::StartWorker(id) => {
                drop(self.processes.insert(id, self.pool.launcher.start(id, self.inbox.clone())))
            }
            Action::StopWorker(id) => drop(self.processes.get_mut(&id).and_then(|process| process.stop.take())),
            Action::Place { worker, sequence, orders } => {
                let orders = Orders {
                    epoch: EPOCH,
                    sequence,
                    orders: orders.into_iter().map(|it| self.spell_out(it)).collect(),
                };
                self.processes.get(&worker).map(|process| process.orders.send_replace(orders));
            }
            Action::Publish(_) => {}
        }
    }

    /// A placement of another version than the latest is one that its worker knows already.
    fn spell_out(&self, Order { placement, model, tier, allowance }: Order) -> rpc::Order {
        let described = self.described.get(&model).filter(|it| it.allowance == allowance);
        rpc::Order {
            placement,
            tier: tier.into(),
            model: self.machine.models()[model.0].spec.name.to_string(),
            revision: described.map(|it| it.revision.clone()),
            allowance: Some(allowance),
        }
    }
}
