//! The pool's decisions: load a model when it is wanted, release it when it has been idle, and keep
//! a worker only while it hosts something.
//!
//! An event only records a fact. What to do is then derived from the whole state, so the order in
//! which facts arrive, or their repetition, cannot leave a waiter forgotten.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rouse_api::DEMAND_LIFETIME;
use rouse_api::rpc::{ModelDemand, Phase, Resident};

/// Workers that may die under one load before its waiters are failed.
pub const MAX_LOAD_ATTEMPTS: u32 = 3;

/// An index into the list that the machine was made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GatewayId(pub u64);

/// Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerId(pub u64);

#[derive(Clone, Debug)]
pub enum Event {
    /// Only time has passed.
    Tick,
    /// A gateway's whole demand. One that has gone has none.
    Demand(GatewayId, BTreeMap<ModelId, ModelDemand>),
    Described(ModelId, Result<(), String>),
    /// A worker's whole state. The first report says that it is ready.
    Report(WorkerId, Vec<Resident>),
    /// The process has ended, or never started, for the reason given.
    Exited(WorkerId, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Pin the model's files and plan its memory.
    Describe(ModelId),
    StartWorker(WorkerId),
    StopWorker,
    Load {
        model: ModelId,
        placement: u64,
    },
    Unload {
        placement: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Its files have not been read, or not since its last failure.
    Unknown,
    Describing,
    Asleep,
    /// It needs a worker that is ready.
    Waking,
    Loading(u64),
    Serving(u64),
    Unloading(u64),
}

#[derive(Debug)]
pub struct Model {
    pub state: State,
    pub failures: u64,
    /// The cause of the last failure, until the model next serves.
    pub failure: Option<String>,
    release_after: Duration,
    last_active: Instant,
    deaths_while_loading: u32,
}

impl Model {
    /// Forgetting the files too lets the next request find a checkpoint that has been mended.
    fn fail(&mut self, cause: String) {
        (self.state, self.failure, self.deaths_while_loading) = (State::Unknown, Some(cause), 0);
        self.failures += 1;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Worker {
    Absent,
    Starting(WorkerId),
    Ready(WorkerId),
    Stopping(WorkerId),
}

struct Gateway {
    demand: BTreeMap<ModelId, ModelDemand>,
    expires: Instant,
}

pub struct Machine {
    models: Vec<Model>,
    gateways: BTreeMap<GatewayId, Gateway>,
    worker: Worker,
    workers_started: u64,
    placements_made: u64,
}

impl Machine {
    /// Takes each model's idle time. Every model is described at once, so that a bad source shows
    /// before its first request.
    pub fn new(now: Instant, release_after: impl IntoIterator<Item = Duration>) -> (Self, Vec<Action>) {
        let model = |release_after| Model {
            state: State::Describing,
            failures: 0,
            failure: None,
            release_after,
            last_active: now,
            deaths_while_loading: 0,
        };
        let models: Vec<Model> = release_after.into_iter().map(model).collect();
        let actions = (0..models.len()).map(|index| Action::Describe(ModelId(index))).collect();
        (
            Self { models, gateways: BTreeMap::new(), worker: Worker::Absent, workers_started: 0, placements_made: 0 },
            actions,
        )
    }

    pub fn models(&self) -> &[Model] {
        &self.models
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Vec<Action> {
        let mut actions = Vec::new();
        while let Some((&id, _)) = self.gateways.iter().find(|(_, gateway)| gateway.expires <= now) {
            self.record_demand(now, id, BTreeMap::new());
        }
        match event {
            Event::Tick => {}
            Event::Demand(gateway, demand) => self.record_demand(now, gateway, demand),
            Event::Described(id, outcome) => match (&mut self.models[id.0], outcome) {
                (model, _) if model.state != State::Describing => {}
                (model, Ok(())) => model.state = State::Asleep,
                (model, Err(cause)) => model.fail(cause),
            },
            Event::Report(id, residents) if [Worker::Starting(id), Worker::Ready(id)].contains(&self.worker) => {
                self.worker = Worker::Ready(id);
                self.record_report(now, &residents, &mut actions);
            }
            Event::Exited(id, cause) if [Worker::Starting(id), Worker::Ready(id)].contains(&self.worker) => {
                self.worker = Worker::Absent;
                self.record_death(&cause);
            }
            Event::Exited(id, _) if self.worker == Worker::Stopping(id) => self.worker = Worker::Absent,
            Event::Report(..) | Event::Exited(..) => {}
        }
        self.decide(now, &mut actions);
        actions
    }

    /// When [`Event::Tick`] is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        let releases = (0..self.models.len()).filter_map(|index| self.release_time(ModelId(index)));
        releases.chain(self.gateways.values().map(|gateway| gateway.expires)).min()
    }

    fn demand_for(&self, model: ModelId) -> impl Iterator<Item = &ModelDemand> {
        self.gateways.values().filter_map(move |gateway| gateway.demand.get(&model))
    }

    fn release_time(&self, id: ModelId) -> Option<Instant> {
        let model = &self.models[id.0];
        let is_idle =
            matches!(model.state, State::Serving(_)) && self.demand_for(id).all(|demand| demand.requests == 0);
        model.last_active.checked_add(model.release_after).filter(|_| is_idle)
    }

    fn record_demand(&mut self, now: Instant, gateway: GatewayId, demand: BTreeMap<ModelId, ModelDemand>) {
        let before = self.gateways.remove(&gateway).map(|gateway| gateway.demand).unwrap_or_default();
        let ended_or_running = before.iter().filter(|(_, old)| old.requests > 0);
        let arrived =
            demand.iter().filter(|(id, new)| new.queued_total != before.get(id).map_or(0, |old| old.queued_total));
        for (id, _) in ended_or_running.chain(arrived) {
            self.models[id.0].last_active = now;
        }
        if !demand.is_empty() {
            self.gateways.insert(gateway, Gateway { demand, expires: now + DEMAND_LIFETIME });
        }
    }

    fn record_report(&mut self, now: Instant, residents: &[Resident], actions: &mut Vec<Action>) {
        for model in &mut self.models {
            let (State::Loading(placement) | State::Unloading(placement)) = model.state else { continue };
            match (model.state, residents.iter().find(|resident| resident.placement == placement)) {
                (State::Loading(_), Some(resident)) if resident.phase() == Phase::Serving => {
                    // Loading is not idling, so the idle clock starts here.
                    (model.state, model.last_active) = (State::Serving(placement), now);
                    (model.failure, model.deaths_while_loading) = (None, 0);
                }
                (State::Loading(_), Some(resident)) if resident.phase() == Phase::Failed => {
                    model.fail(resident.failure.clone());
                    actions.push(Action::Unload { placement });
                }
                (State::Unloading(_), None) => model.state = State::Asleep,
                _ => {}
            }
        }
    }

    fn record_death(&mut self, cause: &str) {
        for model in &mut self.models {
            match model.state {
                State::Waking | State::Loading(_) => {
                    model.deaths_while_loading += 1;
                    model.state = State::Asleep;
                    if model.deaths_while_loading >= MAX_LOAD_ATTEMPTS {
                        model.fail(format!(
                            "its worker ended {MAX_LOAD_ATTEMPTS} times while loading ({cause}); \
                             see the log, and check that the machine has the memory that --memory promises"
                        ));
                    }
                }
                State::Serving(_) | State::Unloading(_) => model.state = State::Asleep,
                State::Unknown | State::Describing | State::Asleep => {}
            }
        }
    }

    fn decide(&mut self, now: Instant, actions: &mut Vec<Action>) {
        for id in (0..self.models.len()).map(ModelId) {
            let Model { state, failures, .. } = self.models[id.0];
            // Demand from before the last failure belongs to waiters who are about to be told of it.
            let fresh = || self.demand_for(id).filter(|demand| demand.failures_seen == failures);
            let (is_wanted, is_asked_about) = (fresh().any(|it| it.requests > 0), fresh().any(|it| it.describing > 0));
            self.models[id.0].state = match state {
                State::Unknown if is_wanted || is_asked_about => {
                    actions.push(Action::Describe(id));
                    State::Describing
                }
                State::Asleep | State::Waking if !is_wanted => State::Asleep,
                State::Asleep | State::Waking if matches!(self.worker, Worker::Ready(_)) => {
                    self.placements_made += 1;
                    actions.push(Action::Load { model: id, placement: self.placements_made });
                    State::Loading(self.placements_made)
                }
                State::Asleep => State::Waking,
                State::Serving(placement) if self.release_time(id).is_some_and(|time| time <= now) => {
                    actions.push(Action::Unload { placement });
                    State::Unloading(placement)
                }
                unchanged => unchanged,
            };
        }

        let is_needed =
            self.models.iter().any(|model| !matches!(model.state, State::Unknown | State::Describing | State::Asleep));
        match self.worker {
            Worker::Absent if is_needed => {
                self.workers_started += 1;
                self.worker = Worker::Starting(WorkerId(self.workers_started));
                actions.push(Action::StartWorker(WorkerId(self.workers_started)));
            }
            Worker::Starting(id) | Worker::Ready(id) if !is_needed => {
                self.worker = Worker::Stopping(id);
                actions.push(Action::StopWorker);
            }
            _ => {}
        }
    }
}
