//! The machine on made-up time: beside workers that answer at once, in the seeded simulation, and on traces.

mod driver;
mod failures;
mod lifecycle;
mod placement;
mod replay;
mod roster;
mod scaling;
mod simulation;
mod updates;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rouse_api::rpc::{Allowance, ModelDemand, Phase, Rates, Resident, Tier, Usage, WorkerState};
use rouse_api::{DEMAND_HEARTBEAT, ModelSpec};
use rouse_pool::machine::{Action, Event, Fleet, GatewayId, Machine, ModelId, Speeds, WorkerId};

const GB: u64 = 1_000_000_000;
const A: ModelId = ModelId(0);
const B: ModelId = ModelId(1);
const C: ModelId = ModelId(2);
const D: ModelId = ModelId(3);

/// With room for this many models of 1 GB on each device, and in each host's memory.
fn fleet(max_workers: usize, serving: u64, parked: u64) -> Fleet {
    Fleet {
        min_workers: 0,
        max_workers,
        spare_workers: 0,
        workers_per_node: 1,
        device_bytes: serving * GB,
        host_bytes: parked * GB,
        min_residency: Duration::from_secs(5),
        speeds: Speeds { host: 10e9, disk: 1e9, source: 0.25e9, worker_start: Duration::from_secs(1) },
    }
}

fn allowance(gigabytes: u64) -> Allowance {
    let bytes = gigabytes * GB;
    Allowance {
        version: gigabytes,
        max_context: 1,
        max_batch: 1,
        device_bytes: bytes,
        host_bytes: bytes,
        weights_bytes: bytes,
    }
}

fn spec(model: ModelId) -> ModelSpec {
    ModelSpec { name: char::from(b'a' + model.0 as u8).to_string().parse().unwrap(), ..ModelSpec::default() }
}

/// The models `a` to `d`, and workers that do at once what they are told, unless a test holds them up.
struct Pool {
    machine: Machine,
    origin: Instant,
    now: Instant,
    workers: BTreeMap<WorkerId, WorkerState>,
    descriptions: [Result<Allowance, String>; 4],
    /// The phase that a model gets no further than, or fails in.
    stuck: [Option<Phase>; 4],
    /// Only replicas of this version are held up, if it is set.
    stuck_version: Option<u64>,
    usages: [Usage; 4],
    demands: [ModelDemand; 4],
    is_gateway_silent: bool,
    workers_come_up: bool,
    actions: Vec<Action>,
}

impl Pool {
    fn new(fleet: Fleet) -> Self {
        let origin = Instant::now();
        let mut pool = Self {
            machine: Machine::new(origin, fleet, 0, &[]),
            origin,
            now: origin,
            workers: BTreeMap::new(),
            descriptions: std::array::from_fn(|_| Ok(allowance(1))),
            stuck: [None; 4],
            stuck_version: None,
            usages: Default::default(),
            demands: Default::default(),
            is_gateway_silent: false,
            workers_come_up: true,
            actions: Vec::new(),
        };
        [A, B, C, D].into_iter().for_each(|model| pool.define(model, |_| {}));
        pool
    }

    fn define(&mut self, model: ModelId, change: impl FnOnce(&mut ModelSpec)) {
        let mut spec = spec(model);
        change(&mut spec);
        self.tell(Event::Define(Box::new(spec)));
    }

    fn resize(&mut self, model: ModelId, gigabytes: u64) {
        self.descriptions[model.0] = Ok(allowance(gigabytes));
        self.define(model, |spec| spec.source = gigabytes.to_string());
    }

    fn tell(&mut self, event: Event) {
        let mut events = VecDeque::from([event]);
        while let Some(event) = events.pop_front() {
            if let Event::Exited(id, _) = &event {
                self.workers.remove(id);
            }
            for action in self.machine.handle(self.now, event) {
                events.extend(self.perform(&action));
                self.actions.push(action);
            }
        }
    }

    fn perform(&mut self, action: &Action) -> Option<Event> {
        match *action {
            Action::Describe(model) => Some(Event::Described(model, self.descriptions[model.0].clone())),
            Action::StartWorker(id) => {
                self.workers.insert(id, WorkerState::default());
                self.workers_come_up.then(|| self.report(id))
            }
            Action::StopWorker(id) => Some(Event::Exited(id, "it was stopped".into())),
            Action::Place { worker, sequence, ref orders } => {
                let state = self.workers.get_mut(&worker)?;
                state.sequence = sequence;
                state.residents.iter_mut().for_each(|resident| resident.tier = Tier::Remote.into());
                for order in orders {
                    state.residents.retain(|resident| resident.placement != order.placement);
                    let (model, allowance) = (spec(order.model).name.to_string(), Some(order.allowance));
                    state.residents.push(Resident {
                        placement: order.placement,
                        tier: order.tier.into(),
                        model,
                        allowance,
                        ..Resident::default()
                    });
                }
                Some(self.report(worker))
            }
            Action::Publish(_) => None,
        }
    }

    fn report(&mut self, id: WorkerId) -> Event {
        let state = self.workers.get_mut(&id).unwrap();
        state.version += 1;
        state.residents.retain_mut(|resident| {
            let model = self.machine.id_of(&resident.model).unwrap().0;
            let is_held_up = self.stuck_version.is_none_or(|version| version == resident.allowance.unwrap().version);
            let phase = match (self.stuck[model].filter(|_| is_held_up), resident.tier()) {
                (Some(Phase::Draining), Tier::Parked | Tier::Remote) => Phase::Draining,
                (_, Tier::Remote) => return false,
                (Some(phase @ (Phase::Loading | Phase::Failed)), _) => phase,
                (Some(Phase::Fetching), Tier::Parked) => Phase::Fetching,
                (_, Tier::Serving) => Phase::Serving,
                _ => Phase::Parked,
            };
            (resident.phase, resident.usage, resident.failure) =
                (phase.into(), Some(self.usages[model]), "bad weights".into());
            true
        });
        Event::Report(id, state.clone())
    }

    /// After a change of `stuck` or `usages`.
    fn hear_workers(&mut self) {
        for id in self.workers.keys().copied().collect::<Vec<_>>() {
            if self.workers.contains_key(&id) {
                let report = self.report(id);
                self.tell(report);
            }
        }
    }

    fn unstick(&mut self, model: ModelId) {
        self.stuck[model.0] = None;
        self.hear_workers();
    }

    /// Sets the requests that are queued or running.
    fn ask(&mut self, model: ModelId, requests: u32) {
        let demand = &mut self.demands[model.0];
        demand.queued_total += u64::from(requests.saturating_sub(demand.requests));
        (demand.requests, demand.failures_seen) = (requests, self.machine.models()[model.0].failures);
        let demand = demand.clone();
        self.tell(Event::Demand(GatewayId(0), model, demand));
    }

    /// Its requests end, and a caller is expected back for that long.
    fn call_tools(&mut self, model: ModelId, seconds: u64) {
        self.demands[model.0].awaited_ms = 1000 * seconds;
        self.ask(model, 0);
    }

    /// Requests that are answered at once, followed by a second of quiet.
    fn visit(&mut self, model: ModelId, requests: u32) {
        self.ask(model, requests);
        assert_eq!(self.machine.tier(model), Tier::Serving, "{}", self.layout());
        self.ask(model, 0);
        self.until((self.now - self.origin).as_secs_f64() + 1.0);
    }

    /// Lets time pass up to that second, by the machine's own deadlines.
    fn until(&mut self, second: f64) {
        let end = self.origin + Duration::from_secs_f64(second);
        while self.now < end {
            let deadline = self.machine.next_deadline().filter(|time| *time <= end.min(self.now + DEMAND_HEARTBEAT));
            self.now = deadline.unwrap_or(end.min(self.now + DEMAND_HEARTBEAT));
            if deadline.is_some() || !self.is_gateway_silent {
                self.tell(if self.is_gateway_silent { Event::Tick } else { Event::Heartbeat(GatewayId(0)) });
            }
        }
    }

    /// Each worker's models: `A` serves, `a` is parked, `A?` is loading and `a?` draining.
    fn layout(&self) -> String {
        let word = |resident: &Resident| match resident.phase() {
            Phase::Serving => resident.model.to_uppercase(),
            Phase::Loading => resident.model.to_uppercase() + "?",
            Phase::Parked => resident.model.clone(),
            _ => resident.model.clone() + "?",
        };
        let worker = |state: &WorkerState| {
            let mut words: Vec<String> = state.residents.iter().map(word).collect();
            words.sort();
            format!("[{}]", words.join(" "))
        };
        self.workers.values().map(worker).collect()
    }

    #[track_caller]
    fn at(&mut self, second: f64, layout: &str) {
        self.until(second);
        self.is(layout);
    }

    #[track_caller]
    fn is(&self, layout: &str) {
        assert_eq!(self.layout(), layout, "at {:?}", self.now - self.origin);
    }

    fn count(&self, matches: impl Fn(&Action) -> bool) -> usize {
        self.actions.iter().filter(|action| matches(action)).count()
    }

    fn kill_worker(&mut self) {
        self.tell(Event::Exited(*self.workers.keys().next().unwrap(), "signal 9".into()));
    }
}
