//! The production [`Machine`] on simulated time, between a model of a gateway and models of workers.
//! With [`Faults`], messages are late and repeated, and loads, workers and the pool itself fail. All
//! randomness comes from one seed.

mod device;
mod faults;
mod gateway;
mod lookahead;
mod outcome;
mod worker;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::StdRng;
use rouse_api::rpc::Allowance;
use rouse_api::{DEMAND_HEARTBEAT, ModelSpec};

pub use faults::Faults;
pub(crate) use lookahead::Arrivals;
pub use outcome::{Outcome, Spread};

use crate::machine::{Action, Event, Fleet, GatewayId, Machine, ModelId, Order, Timers, WorkerId};

const GATEWAY: GatewayId = GatewayId(0);

/// A model, and how fast it runs with a device to itself.
#[derive(Clone, Debug)]
pub struct Profile {
    pub spec: ModelSpec,
    pub allowance: Allowance,
    pub prefill_tokens_per_second: f64,
    pub step_seconds: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub at: Duration,
    /// An index into the profiles.
    pub model: usize,
    pub input_tokens: u32,
    pub output_tokens: u32,
}

/// An invariant that did not hold.
#[derive(Debug, PartialEq)]
pub struct Violation(pub String);

#[derive(Clone)]
enum Happening {
    /// Messages, which faults may delay and repeat.
    ToPool(Event),
    ToWorker {
        worker: WorkerId,
        epoch: u64,
        sequence: u64,
        orders: Vec<Order>,
    },
    ToGateway(ModelId, gateway::Entry),
    Heartbeat,
    Ready(WorkerId),
    Transferred(WorkerId, u64),
    Gone(WorkerId),
    Mishap,
    PoolBack,
}

pub struct World<'a> {
    fleet: Fleet,
    profiles: &'a [Profile],
    faults: Faults,
    rng: StdRng,
    origin: Instant,
    now: Duration,
    /// Device time is counted up to here.
    length: Duration,
    /// Absent while it restarts.
    pool: Option<Machine>,
    epoch: u64,
    lanes: Vec<gateway::Lane>,
    /// How often each model's source has changed.
    updates: Vec<u64>,
    workers: Vec<Option<worker::Worker>>,
    /// The models on each node's disk.
    cached: Vec<BTreeSet<ModelId>>,
    due: VecDeque<Happening>,
    planned: BTreeMap<(Duration, u64), Happening>,
    /// When each device next finishes a request.
    finishes: Timers,
    /// The slots of two devices whose finishes are being prefetched.
    finishers: [Option<usize>; 2],
    /// For each lane with waiters, the first one's deadline, or the end of a pause after a refusal.
    lane_timers: Timers,
    counter: u64,
    unanswered: u64,
    outcome: Outcome,
}

impl<'a> World<'a> {
    /// `fleet.speeds` is how fast wakes really are here.
    pub fn new(fleet: Fleet, profiles: &'a [Profile], length: Duration, faults: Faults, seed: u64) -> Self {
        Self {
            fleet,
            profiles,
            faults,
            rng: StdRng::seed_from_u64(seed),
            origin: Instant::now(),
            now: Duration::ZERO,
            length,
            pool: None,
            epoch: 0,
            lanes: profiles.iter().map(|profile| gateway::Lane::new(&profile.spec)).collect(),
            updates: vec![0; profiles.len()],
            workers: (0..fleet.max_workers).map(|_| None).collect(),
            cached: vec![BTreeSet::new(); fleet.max_workers.div_ceil(fleet.workers_per_node)],
            due: VecDeque::new(),
            planned: BTreeMap::new(),
            finishes: Timers::default(),
            finishers: [None; 2],
            lane_timers: Timers::default(),
            counter: 0,
            unanswered: 0,
            outcome: Outcome::default(),
        }
    }

    /// Runs for its length, and on until every request has ended. They come in order of time.
    pub fn run(mut self, requests: impl Iterator<Item = Request>) -> Result<Outcome, Violation> {
        let mut requests = Arrivals::new(requests);
        self.due.extend([Happening::PoolBack, Happening::Heartbeat]);
        self.plan_mishap();
        loop {
            while let Some(happening) = self.due.pop_front() {
                self.happen(happening)?;
            }
            // It is empty, but would go on round all the memory that a burst has once made it take.
            self.due.clear();
            let arrival = requests.next_time();
            let finish = self.finishes.first().map(|(time, _)| time);
            let planned = self.planned.first_key_value().map(|((time, _), _)| *time);
            let lane = self.lane_timers.first();
            let tick = self.pool.as_ref().and_then(Machine::next_deadline).map(|time| time - self.origin);
            let next = [arrival, finish, planned, lane.map(|(time, _)| time), tick]
                .into_iter()
                .flatten()
                .min()
                .expect("a heartbeat is always planned");
            if next > self.length && arrival.is_none() && self.unanswered == 0 {
                break;
            }
            self.now = self.now.max(next);
            if finish == Some(next) {
                self.finish_next();
            } else if planned == Some(next) {
                self.due.extend(self.planned.pop_first().map(|(_, happening)| happening));
            } else if let Some((_, model)) = lane.filter(|(time, _)| *time == next) {
                self.look_again(ModelId(model));
            } else if arrival == Some(next)
                && let Some(request) = requests.pop()
            {
                self.prefetch_arrivals(requests.models());
                self.arrive(request);
            } else {
                self.tell_pool(Event::Tick)?;
            }
        }
        self.now = self.now.max(self.length);
        for worker in std::mem::take(&mut self.workers).into_iter().flatten() {
            self.bill(&worker);
        }
        Ok(self.outcome)
    }

    fn plan(&mut self, delay: Duration, happening: Happening) {
        if delay.is_zero() {
            return self.due.push_back(happening);
        }
        self.counter += 1;
        self.planned.insert((self.now + delay, self.counter), happening);
    }

    fn happen(&mut self, happening: Happening) -> Result<(), Violation> {
        match happening {
            Happening::ToPool(event) => self.tell_pool(event)?,
            Happening::ToWorker { worker, epoch, sequence, orders } => {
                self.take_orders(worker, (epoch, sequence), &orders)?
            }
            Happening::ToGateway(model, entry) => self.take_entry(model, entry),
            Happening::Heartbeat => {
                self.heartbeat();
                self.plan(DEMAND_HEARTBEAT, Happening::Heartbeat);
            }
            Happening::Ready(worker) => self.become_ready(worker),
            Happening::Transferred(worker, placement) => self.end_transfer(worker, placement),
            Happening::Gone(worker) => self.remove_worker(worker),
            Happening::Mishap => self.mishap(),
            Happening::PoolBack => self.start_pool()?,
        }
        Ok(())
    }

    /// It learns all from the specs, the workers and the gateway.
    fn start_pool(&mut self) -> Result<(), Violation> {
        self.epoch += 1;
        let found: Vec<WorkerId> = self.workers.iter().flatten().map(|worker| worker.id).collect();
        let pool = self.pool.insert(Machine::new(self.origin + self.now, self.fleet, self.epoch, &found));
        let mut actions = Vec::new();
        for profile in self.profiles {
            actions.extend(pool.handle(self.origin + self.now, Event::Define(Box::new(profile.spec.clone()))));
        }
        actions.into_iter().try_for_each(|action| self.perform(action))?;
        found.into_iter().for_each(|worker| self.watch(worker));
        (0..self.lanes.len()).for_each(|index| self.send_demand(ModelId(index)));
        Ok(())
    }

    fn tell_pool(&mut self, mut event: Event) -> Result<(), Violation> {
        let Some(pool) = &mut self.pool else { return Ok(()) };
        (self.faults.tamper)(&mut event);
        pool.handle(self.origin + self.now, event).into_iter().try_for_each(|action| self.perform(action))
    }

    fn perform(&mut self, action: Action) -> Result<(), Violation> {
        match action {
            Action::Describe(model) => {
                let first = self.profiles[model.0].allowance;
                let latest = Allowance { version: first.version ^ (self.updates[model.0] << 32), ..first };
                let outcome = if self.load_fails() { Err("no bucket".to_owned()) } else { Ok(latest) };
                self.send(Happening::ToPool(Event::Described(model, outcome)));
            }
            Action::StartWorker(worker) => self.start_worker(worker)?,
            Action::StopWorker(worker) => self.stop_worker(worker)?,
            Action::Place { worker, sequence, orders } => {
                self.send(Happening::ToWorker { worker, epoch: self.epoch, sequence, orders })
            }
            Action::Publish(model) => self.publish(model),
        }
        Ok(())
    }

    fn violation(&self, what: String) -> Violation {
        Violation(format!("at {:?}, {what}", self.now))
    }
}
