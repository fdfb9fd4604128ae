//! The task that runs the machine: it performs each action, feeds the outcome back as an event, and
//! publishes the catalogue.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use rouse_api::ModelSpec;
use rouse_api::rpc::{Catalogue, Demand, ModelEntry, PlaceRequest, Resident, Route, Tier, WorkerEntry};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use crate::describe::{Described, describe};
use crate::machine::{Action, Event, GatewayId, Machine, Model, ModelId, State};
use crate::process::{Launcher, Process};
use crate::service;

/// Senders wait beyond this.
const MAX_MESSAGES: usize = 256;

pub(crate) enum Message {
    Event(Event),
    Demand(GatewayId, Demand),
    Described(ModelId, Result<Box<Described>, String>),
    Asset(String, oneshot::Sender<Option<Bytes>>),
}

/// The pool of `rouse serve`: fixed models, and a worker that is a child process.
pub struct Pool {
    pub models: Vec<ModelSpec>,
    /// The worker's device memory, of which each model has an equal share.
    pub memory: u64,
    pub launcher: Launcher,
}

struct Driver {
    pool: Pool,
    machine: Machine,
    ids: HashMap<String, ModelId>,
    described: Vec<Option<Box<Described>>>,
    process: Option<Process>,
    residents: Vec<Resident>,
    inbox: mpsc::Sender<Message>,
    tasks: JoinSet<()>,
}

impl Pool {
    /// Serves gateways on `listener` until `stop` ends, and returns once the worker has exited.
    pub async fn run(self, listener: UnixListener, stop: impl Future<Output = ()>) {
        let (inbox, mut messages) = mpsc::channel(MAX_MESSAGES);
        let (machine, mut actions) = Machine::new(Instant::now(), self.models.iter().map(|spec| spec.release_after));
        let mut driver = Driver {
            machine,
            ids: self.models.iter().enumerate().map(|(index, spec)| (spec.name.to_string(), ModelId(index))).collect(),
            described: self.models.iter().map(|_| None).collect(),
            process: None,
            residents: Vec::new(),
            inbox: inbox.clone(),
            tasks: JoinSet::new(),
            pool: self,
        };
        let catalogue = watch::Sender::new(Arc::new(driver.catalogue()));
        driver.tasks.spawn(service::serve(listener, inbox, catalogue.subscribe()));

        tokio::pin!(stop);
        loop {
            actions.into_iter().for_each(|action| driver.perform(action));
            let latest = driver.catalogue();
            if **catalogue.borrow() != latest {
                driver.log_changes(&catalogue.send_replace(Arc::new(latest)));
            }
            let deadline = driver.machine.next_deadline();
            let event = tokio::select! {
                Some(message) = messages.recv() => driver.receive(message),
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => Event::Tick,
                Some(_) = driver.tasks.join_next() => Event::Tick,
                () = &mut stop => break,
            };
            actions = driver.machine.handle(Instant::now(), event);
        }
        if driver.process.take().is_some() {
            while !matches!(messages.recv().await, None | Some(Message::Event(Event::Exited(..)))) {}
        }
    }
}

impl Driver {
    fn receive(&mut self, message: Message) -> Event {
        match message {
            Message::Event(event) => {
                match &event {
                    Event::Report(_, residents) => self.residents.clone_from(residents),
                    Event::Exited(..) => (self.process, self.residents) = (None, Vec::new()),
                    _ => {}
                }
                event
            }
            Message::Demand(gateway, demand) => {
                let known =
                    demand.models.into_iter().filter_map(|demand| Some((*self.ids.get(&demand.model)?, demand)));
                Event::Demand(gateway, known.collect())
            }
            Message::Described(model, outcome) => {
                Event::Described(model, outcome.map(|it| self.described[model.0] = Some(it)))
            }
            Message::Asset(hash, reply) => {
                reply.send(self.described.iter().flatten().find_map(|it| it.assets.get(&hash).cloned())).ok();
                Event::Tick
            }
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Describe(model) => {
                let (spec, inbox) = (self.pool.models[model.0].clone(), self.inbox.clone());
                let share = self.pool.memory / self.pool.models.len() as u64;
                self.tasks.spawn(async move {
                    let outcome = describe(spec, share).await.map(Box::new).map_err(|error| error.to_string());
                    inbox.send(Message::Described(model, outcome)).await.ok();
                });
            }
            Action::StartWorker(id) => self.process = Some(self.pool.launcher.start(id, self.inbox.clone())),
            Action::StopWorker => drop(self.process.as_mut().and_then(|process| process.stop.take())),
            Action::Load { model, placement } => {
                let described = self.described[model.0].as_ref().expect("only a described model is loaded");
                let model = self.pool.models[model.0].name.to_string();
                tracing::info!(model, "waking");
                let (revision, allowance) = (Some(described.revision.clone()), Some(described.allowance));
                self.place(PlaceRequest { placement, tier: Tier::Serving.into(), model, revision, allowance });
            }
            Action::Unload { placement } => {
                self.place(PlaceRequest { placement, tier: Tier::Remote.into(), ..PlaceRequest::default() })
            }
        }
    }

    /// A worker that cannot take the command has ended, and the machine is about to hear so.
    fn place(&self, request: PlaceRequest) {
        self.process.as_ref().and_then(|process| process.commands.send(request).ok());
    }

    fn catalogue(&self) -> Catalogue {
        let models = self.pool.models.iter().zip(self.machine.models()).zip(&self.described);
        let workers =
            self.process.iter().map(|process| WorkerEntry { id: format!("worker-{}", process.id.0), pid: process.pid });
        Catalogue {
            models: models.map(|((spec, model), described)| self.entry(spec, model, described.as_deref())).collect(),
            workers: workers.collect(),
        }
    }

    fn entry(&self, spec: &ModelSpec, model: &Model, described: Option<&Described>) -> ModelEntry {
        let route = match (model.state, &self.process) {
            (State::Serving(placement), Some(process)) => {
                Some(Route { placement, address: process.address.clone(), capacity: spec.max_batch.get() })
            }
            _ => None,
        };
        let resident =
            route.as_ref().and_then(|route| self.residents.iter().find(|it| it.placement == route.placement));
        let is_described = !matches!(model.state, State::Unknown | State::Describing);
        ModelEntry {
            name: spec.name.to_string(),
            aliases: spec.aliases.clone(),
            tier: if route.is_some() { Tier::Serving } else { Tier::Remote }.into(),
            max_wait_ms: spec.max_wait.as_millis().try_into().unwrap_or(u64::MAX),
            description: described.filter(|_| is_described).map(|it| it.description.clone()),
            routes: route.into_iter().collect(),
            failures: model.failures,
            failure: model.failure.clone(),
            usage: resident.and_then(|resident| resident.usage),
        }
    }

    fn log_changes(&self, before: &Catalogue) {
        for (old, new) in before.models.iter().zip(self.machine.models()) {
            if new.failures > old.failures {
                tracing::error!(model = old.name, "{}", new.failure.as_deref().unwrap_or_default());
            } else if old.tier() == Tier::Serving && matches!(new.state, State::Unloading(_)) {
                tracing::info!(model = old.name, "releasing");
            }
        }
    }
}
