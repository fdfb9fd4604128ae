//! The pool's decisions: which replicas there are, on which workers, in which tiers.
//!
//! An event only records a fact, and marks the models and workers that it touches. What to do is then
//! derived from their state, so the order in which facts arrive, or their repetition, cannot leave a
//! waiter forgotten. The work that an event causes does not grow with the number of models.

mod events;
mod forecast;
mod model;
mod overfull;
mod placement;
mod prefetch;
mod reports;
mod roster;
mod scaling;
mod tidy;
mod timers;
mod update;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rouse_api::rpc::{ModelDemand, Tier};
use rouse_api::{DEMAND_LIFETIME, FOREVER, ModelName, ModelSpec};

pub use events::{Action, Event, Fleet, GatewayId, ModelId, Order, WorkerId};
pub use forecast::Speeds;
pub use model::Model;
pub(crate) use model::Reach;
pub(crate) use prefetch::{prefetch, prefetch_start};
pub use reports::MAX_LOAD_ATTEMPTS;
pub use roster::{Condition, Retirement, Stall};
pub(crate) use timers::Timers;
pub use worker::{Replica, State, Worker};

use placement::Turn;
use roster::Workers;

pub struct Machine {
    fleet: Fleet,
    epoch: u64,
    /// The time of the event in hand.
    now: Instant,
    numbers_used: u64,
    models: Vec<Model>,
    ids: BTreeMap<ModelName, ModelId>,
    workers: Workers,
    /// When each gateway's demand expires.
    gateways: BTreeMap<GatewayId, Instant>,
    /// The models that are wanted and lack a replica, in the order of their turns.
    queue: BTreeSet<Turn>,
    /// Whether one of them will have room in time. Those that never may do not hold up the rest.
    is_contested: bool,
    /// Those in line for which no worker can make room.
    homeless: Vec<ModelId>,
    /// They count from `origin`. Every event asks for the first, so that is kept at hand.
    model_timers: Timers,
    origin: Instant,
    first_timer: Option<(Instant, ModelId)>,
    /// When to look for room again, and when to even out the workers.
    retry_at: Option<Instant>,
    tidy_at: Option<Instant>,
    /// No spare is started before this, after a worker has died young.
    spares_at: Option<Instant>,
    young_deaths_in_a_row: u32,
    todo: Todo,
    actions: Vec<Action>,
}

/// What the event in hand has touched.
#[derive(Default)]
struct Todo {
    models: Vec<ModelId>,
    workers: Vec<usize>,
    room_changed: bool,
    to_order: BTreeSet<usize>,
    to_publish: BTreeSet<ModelId>,
}

fn later(from: Instant, by: Duration) -> Instant {
    from + by.min(FOREVER)
}

fn seconds(count: f64) -> Duration {
    Duration::try_from_secs_f64(count).unwrap_or(FOREVER).min(FOREVER)
}

/// Brings a timer forward.
fn no_later_than(timer: &mut Option<Instant>, time: Instant) {
    *timer = Some(timer.map_or(time, |set| set.min(time)));
}

impl Machine {
    /// `epoch` is above that of every pool before it, and `found` are the workers that those have left.
    /// Nothing is placed until each of them has reported or ended.
    pub fn new(now: Instant, fleet: Fleet, epoch: u64, found: &[WorkerId]) -> Self {
        let mut workers = Workers::default();
        workers.make_slots(fleet.max_workers);
        let mut machine = Self {
            fleet,
            epoch,
            now,
            numbers_used: epoch << 32,
            models: Vec::new(),
            ids: BTreeMap::new(),
            workers,
            gateways: BTreeMap::new(),
            queue: BTreeSet::new(),
            is_contested: false,
            homeless: Vec::new(),
            model_timers: Timers::default(),
            origin: now,
            first_timer: None,
            retry_at: None,
            tidy_at: None,
            spares_at: None,
            young_deaths_in_a_row: 0,
            todo: Todo::default(),
            actions: Vec::new(),
        };
        found.iter().for_each(|id| machine.add_worker(*id, worker::Life::Found));
        machine
    }

    pub fn models(&self) -> &[Model] {
        &self.models
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// The models that only a new worker could help, while none may be started.
    pub fn homeless(&self) -> &[ModelId] {
        &self.homeless
    }

    /// Whether all the workers that it found have been heard of.
    pub fn has_taken_over(&self) -> bool {
        self.workers.unheard == 0
    }

    pub fn has_open_worker(&self) -> bool {
        !self.workers.live.is_empty()
    }

    pub fn id_of(&self, name: &str) -> Option<ModelId> {
        self.ids.get(name).copied()
    }

    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.workers.by_slot.iter().flatten()
    }

    pub fn replicas(&self, id: ModelId) -> impl Iterator<Item = (&Worker, &Replica)> {
        self.models[id.0].replicas.iter().map(|at| (&self.workers[at.slot], self.replica(*at)))
    }

    /// The nearest tier that holds the model. A wake that is under way has not changed it yet.
    pub fn tier(&self, id: ModelId) -> Tier {
        let on_disk = if self.models[id.0].cached_on.is_empty() { Tier::Remote } else { Tier::Cached };
        self.replicas(id).map(|(_, replica)| replica.tier).fold(on_disk, Tier::max)
    }

    /// When [`Event::Tick`] is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        let timers = [self.first_timer.map(|(time, _)| time), self.retry_at, self.tidy_at, self.spares_at];
        timers.into_iter().flatten().chain(self.gateways.values().copied()).min()
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Vec<Action> {
        self.now = now;
        self.record(event);
        self.fire_timers();
        for steps in 0u64.. {
            debug_assert!(steps < 1_000_000, "the decisions go round in a circle");
            if let Some(id) = self.todo.models.pop() {
                self.step_model(id);
            } else if let Some(slot) = self.todo.workers.pop() {
                self.step_worker(slot);
            } else if std::mem::take(&mut self.todo.room_changed) && self.workers.unheard == 0 {
                self.relieve_overfull();
                self.step_troubled();
                self.place_waiting();
                if !self.todo.room_changed {
                    self.pass_turn();
                }
            } else {
                break;
            }
        }
        self.keep_spares();
        while let Some(slot) = self.todo.to_order.pop_first() {
            self.actions.extend(self.workers.by_slot[slot].as_mut().and_then(Worker::next_orders));
        }
        while let Some(id) = self.todo.to_publish.pop_first() {
            self.actions.push(Action::Publish(id));
        }
        std::mem::take(&mut self.actions)
    }

    fn record(&mut self, event: Event) {
        match event {
            Event::Tick => {}
            Event::Define(spec) => self.define(*spec),
            Event::Remove(id) => {
                self.gateways.clone().into_keys().for_each(|gateway| self.record_demand(gateway, id, None));
                self.change(id, Model::forget);
            }
            Event::Retry(id) => self.retry(id),
            Event::Update(id) => self.read_anew(id),
            Event::Reorder(id) => self.todo.to_order.extend(self.models[id.0].replicas.iter().map(|at| at.slot)),
            Event::Fail(id, cause) => self.fail(id, cause, false),
            Event::Fleet(fleet) => self.record_fleet(fleet),
            Event::Conditions(all) => all.into_iter().for_each(|(id, condition)| self.record_condition(id, condition)),
            Event::Demand(gateway, id, demand) => {
                self.gateways.insert(gateway, self.now + DEMAND_LIFETIME);
                self.record_demand(gateway, id, self.models[id.0].is_defined.then_some(demand));
            }
            Event::Heartbeat(gateway) => {
                self.gateways.entry(gateway).and_modify(|expiry| *expiry = self.now + DEMAND_LIFETIME);
            }
            Event::GatewayGone(gateway) => self.forget_gateway(gateway),
            Event::Described(id, outcome) => self.record_description(id, outcome),
            Event::Cached { model, node, is_cached } => self.change(model, |model| {
                model.cached_on.retain(|other| *other != node);
                model.cached_on.extend(is_cached.then_some(node));
            }),
            Event::Report(id, state) => self.record_report(id, state),
            Event::Exited(id, cause) => self.record_exit(id, &cause),
        }
    }

    fn fire_timers(&mut self) {
        let now = self.now;
        while let Some(gateway) = self.gateways.iter().find_map(|(id, expiry)| (*expiry <= now).then_some(*id)) {
            self.forget_gateway(gateway);
        }
        while let Some((_, id)) = self.first_timer.filter(|(time, _)| *time <= now) {
            self.set_timer(id, None);
            if let Some((_, next)) = self.first_timer {
                prefetch(&self.models[next.0]);
            }
            self.todo.models.push(id);
        }
        self.spares_at.take_if(|time| *time <= now);
        self.todo.room_changed |= self.retry_at.take_if(|time| *time <= now).is_some();
        if self.tidy_at.take_if(|time| *time <= now).is_some() {
            self.tidy();
        }
    }

    /// Has the model looked at again, by `time` at the latest.
    fn remind(&mut self, id: ModelId, time: Instant) {
        if self.models[id.0].timer.is_none_or(|set| time < set) {
            self.set_timer(id, Some(time));
        }
    }

    fn set_timer(&mut self, id: ModelId, time: Option<Instant>) {
        self.models[id.0].timer = time;
        self.model_timers.set(id.0, time.map(|time| time - self.origin));
        self.first_timer = self.model_timers.first().map(|(time, index)| (self.origin + time, ModelId(index)));
    }

    /// For a change that gateways must hear of.
    fn change(&mut self, id: ModelId, change: impl FnOnce(&mut Model)) {
        change(&mut self.models[id.0]);
        self.todo.models.push(id);
        self.todo.to_publish.insert(id);
    }

    fn next_number(&mut self) -> u64 {
        self.numbers_used += 1;
        self.numbers_used
    }

    /// Its id, whether or not it is defined.
    pub fn id_for(&mut self, name: &ModelName) -> ModelId {
        *self.ids.entry(name.clone()).or_insert_with(|| {
            self.models.push(Model::new(self.now, name.clone()));
            ModelId(self.models.len() - 1)
        })
    }

    /// A model is described at once, so that a bad source shows before its first request. Until the
    /// answer comes, it is served as it was.
    fn define(&mut self, spec: ModelSpec) {
        let id = self.id_for(&spec.name);
        let Model { spec: old, is_defined, .. } = &self.models[id.0];
        if !is_defined || !old.loads_as(&spec) {
            self.read_anew(id);
        }
        self.leave_queue(id);
        self.change(id, |model| (model.spec, model.is_defined) = (spec, true));
        self.refit(id);
        self.todo.room_changed = true;
    }

    fn record_demand(&mut self, gateway: GatewayId, id: ModelId, demand: Option<ModelDemand>) {
        let model = &mut self.models[id.0];
        let before = (model.requests, model.expected_requests(self.now));
        model.record_demand(self.now, gateway, demand);
        if model.calm_up_to.is_none_or(|limit| model.requests > limit.get()) || model.is_told_to_park() {
            prefetch(model);
            self.todo.models.push(id);
        }
        let is_awaited = !self.queue.is_empty() || !self.workers.overfull.is_empty();
        let has_paused = model.requests == 0 && (before.0 > 0 || before.1 > model.expected_requests(self.now));
        if is_awaited && has_paused {
            let time = self.now + self.grace(id);
            no_later_than(&mut self.retry_at, time);
        }
    }

    fn forget_gateway(&mut self, gateway: GatewayId) {
        if self.gateways.remove(&gateway).is_some() {
            (0..self.models.len()).for_each(|index| self.record_demand(gateway, ModelId(index), None));
        }
    }
}
