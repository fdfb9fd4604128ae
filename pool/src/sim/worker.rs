//! A worker as the pool sees it. Unlike a real one it obeys blindly, so that every order which would
//! break an invariant shows.

use std::mem::offset_of;
use std::time::Duration;

use rand::Rng;
use rouse_api::rpc::{Phase, Rates, Resident, Tier, Usage, Wake, WorkerState};

use super::device::{Device, Job};
use super::gateway::Waiter;
use super::{Happening, Profile, Violation, World};
use crate::machine::{Event, Order, WorkerId, prefetch_start};

/// From the order to stop until the device is free.
const STOP_TIME: Duration = Duration::from_secs(1);
/// About as many as are on a device at once. They come first among its stays.
const LIKELY_STAYS: usize = 4;

/// What every request touches comes first, and so lies in one cache line.
#[repr(C, align(64))]
struct Stay {
    placement: u64,
    phase: Phase,
    requests: u32,
    has_grown: bool,
    /// The last request's size.
    tokens: Option<(u32, u32)>,
    pace: Pace,

    order: Order,
    is_exclusive: bool,
    /// The nearest tier that has its weights.
    reached: Tier,
    /// The tier that they are on their way to.
    transfer: Option<Tier>,
    wake: Wake,
}

#[repr(align(64))]
pub struct Worker {
    pub id: WorkerId,
    started: Duration,
    is_up: bool,
    is_stopping: bool,
    version: u64,
    /// The epoch and sequence of the last orders taken.
    taken: (u64, u64),
    stays: Vec<Stay>,
    device: Device,
}

/// A model's speed, kept with its stay so that a request need not look it up.
#[derive(Clone, Copy)]
struct Pace {
    token_seconds: f64,
    step_seconds: f64,
}

impl Pace {
    fn of(profile: &Profile) -> Self {
        Self { token_seconds: profile.prefill_tokens_per_second.recip(), step_seconds: profile.step_seconds }
    }

    /// What a request adds to each round: a step if it is the only one, and else a token's work.
    fn share(self, is_alone: bool) -> f64 {
        if is_alone { self.step_seconds } else { self.token_seconds }
    }
}

impl Worker {
    /// What a request touches as it comes or goes.
    pub fn prefetch_work(&self) {
        self.stays.iter().take(LIKELY_STAYS).for_each(|stay| prefetch_start(stay, offset_of!(Stay, order)));
        self.device.prefetch_jobs();
    }

    /// Of the request that it will finish next.
    pub fn next_model(&self) -> Option<usize> {
        self.device.next_job().map(|job| job.waiter.request.model)
    }
}

impl World<'_> {
    fn worker(&mut self, id: WorkerId) -> Option<&mut Worker> {
        self.workers[id.slot].as_mut().filter(|worker| worker.id == id && !worker.is_stopping)
    }

    pub(super) fn start_worker(&mut self, id: WorkerId) -> Result<(), Violation> {
        if self.workers[id.slot].is_some() {
            return Err(self.violation(format!("{id:?} was started on a device that is taken")));
        }
        self.workers[id.slot] = Some(Worker {
            id,
            started: self.now,
            is_up: false,
            is_stopping: false,
            version: 0,
            taken: (self.epoch, 0),
            stays: Vec::new(),
            device: Device::default(),
        });
        self.outcome.workers_left += 1;
        self.outcome.peak_workers = self.outcome.peak_workers.max(self.outcome.workers_left);
        let delay = self.fleet.speeds.worker_start + self.stall(id);
        self.plan(delay, Happening::Ready(id));
        Ok(())
    }

    pub(super) fn stop_worker(&mut self, id: WorkerId) -> Result<(), Violation> {
        let Some(worker) = self.worker(id) else { return Ok(()) };
        if !worker.stays.is_empty() {
            return Err(self.violation(format!("{id:?} was stopped while it held a model")));
        }
        worker.is_stopping = true;
        self.plan(STOP_TIME, Happening::Gone(id));
        Ok(())
    }

    pub(super) fn remove_worker(&mut self, id: WorkerId) {
        let Some(worker) = self.workers[id.slot].take_if(|worker| worker.id == id) else { return };
        self.outcome.workers_left -= 1;
        self.bill(&worker);
        self.finishes.set(id.slot, None);
        worker.device.into_jobs().for_each(|job| self.come_back(job.waiter, false));
        self.send(Happening::ToPool(Event::Exited(id, "it was killed".to_owned())));
    }

    pub(super) fn bill(&mut self, worker: &Worker) {
        self.outcome.device_time += self.now.min(self.length).saturating_sub(worker.started);
    }

    pub(super) fn become_ready(&mut self, id: WorkerId) {
        self.worker(id).into_iter().for_each(|worker| worker.is_up = true);
        self.report(id);
    }

    /// A new pool begins to watch it.
    pub(super) fn watch(&mut self, id: WorkerId) {
        let epoch = self.epoch;
        self.worker(id).into_iter().for_each(|worker| worker.taken = (epoch, 0));
        self.report(id);
    }

    fn report(&mut self, id: WorkerId) {
        let profiles = self.profiles;
        let Some(worker) = self.worker(id).filter(|worker| worker.is_up) else { return };
        worker.version += 1;
        let (epoch, sequence) = worker.taken;
        // A pool reads names only to adopt what it finds, which it does before its first orders.
        let name = |stay: &Stay| if sequence == 0 { profiles[stay.order.model.0].spec.name.as_str() } else { "" };
        let resident = |stay: &Stay| {
            let rates = stay.tokens.map(|(input, output)| Rates {
                prefill_tokens_per_second: stay.pace.token_seconds.recip() as f32,
                step_seconds: stay.pace.step_seconds as f32,
                prompt_tokens: input as f32,
                output_tokens: output as f32,
            });
            Resident {
                placement: stay.placement,
                phase: stay.phase.into(),
                tier: stay.order.tier.into(),
                model: name(stay).to_owned(),
                allowance: Some(stay.order.allowance),
                wake: Some(stay.wake),
                usage: Some(Usage {
                    requests: stay.requests,
                    rates,
                    needed_bytes: u64::from(stay.has_grown) * stay.order.allowance.device_bytes * 3 / 2,
                    ..Usage::default()
                }),
                ..Resident::default()
            }
        };
        let state = WorkerState {
            version: worker.version,
            epoch,
            sequence,
            residents: worker.stays.iter().map(resident).collect(),
            is_ending: false,
        };
        self.send(Happening::ToPool(Event::Report(id, state)));
    }

    pub(super) fn take_orders(&mut self, id: WorkerId, number: (u64, u64), orders: &[Order]) -> Result<(), Violation> {
        let profiles = self.profiles;
        let Some(worker) = self.worker(id).filter(|worker| number > worker.taken) else { return Ok(()) };
        worker.taken = number;
        let mut was_load_called_off = false;
        for stay in worker.stays.iter_mut().filter(|stay| stay.order.tier != Tier::Remote) {
            let order = orders.iter().find(|order| order.placement == stay.placement);
            stay.order.tier = order.map_or(Tier::Remote, |order| order.tier);
            was_load_called_off |= stay.phase == Phase::Loading && stay.order.tier == Tier::Parked;
            stay.phase = stay.phase.ordered(stay.order.tier);
        }
        for &order in orders {
            if worker.stays.iter().all(|stay| stay.placement != order.placement) {
                let (phase, wake) = (Phase::Fetching.ordered(order.tier), Wake::default());
                worker.stays.push(Stay {
                    placement: order.placement,
                    order,
                    is_exclusive: profiles[order.model.0].spec.exclusive,
                    phase,
                    reached: Tier::Remote,
                    transfer: None,
                    wake,
                    requests: 0,
                    has_grown: false,
                    tokens: None,
                    pace: Pace::of(&profiles[order.model.0]),
                });
            }
        }
        let on_device = || worker.stays.iter().filter(|stay| stay.phase.holds_device());
        let held: u64 = on_device().map(|stay| stay.order.allowance.device_bytes).sum();
        let is_shared_wrongly = on_device().count() > 1 && on_device().any(|stay| stay.is_exclusive);
        if held > self.fleet.device_bytes {
            return Err(self.violation(format!("{id:?} was overcommitted, with {held} bytes")));
        } else if is_shared_wrongly {
            return Err(self.violation(format!("a model had to share {id:?}, which it wants to itself")));
        } else if was_load_called_off {
            return Err(self.violation(format!("a model was parked on {id:?} while it was loading")));
        }
        self.follow_orders(id);
        Ok(())
    }

    /// Takes each stay as far as it can go now, and reports.
    fn follow_orders(&mut self, id: WorkerId) {
        let (speeds, node) = (self.fleet.speeds, id.slot / self.fleet.workers_per_node);
        let Some(worker) = self.workers[id.slot].as_mut() else { return };
        worker.stays.retain(|stay| stay.order.tier != Tier::Remote || stay.requests > 0);
        let mut transfers = Vec::new();
        for stay in worker.stays.iter_mut().filter(|stay| stay.transfer.is_none() && stay.phase != Phase::Failed) {
            let Order { placement, model, tier, allowance } = stay.order;
            if stay.reached < tier {
                let from =
                    stay.reached.max(if self.cached[node].contains(&model) { Tier::Cached } else { Tier::Remote });
                let seconds = speeds.load_seconds(from, allowance.weights_bytes);
                (stay.transfer, stay.wake) =
                    (Some(tier), Wake { from: from.into(), fetch_seconds: seconds as f32, ..Wake::default() });
                self.outcome.wakes[from as usize] += 1;
                transfers.push((Duration::from_secs_f64(seconds), Happening::Transferred(id, placement)));
            } else if tier == Tier::Serving {
                stay.phase = Phase::Serving;
            } else if stay.requests == 0 {
                (stay.reached, stay.phase) = (Tier::Parked, Phase::Parked);
            }
        }
        // Each request looks for its stay, and most stays are parked.
        worker.stays.sort_by_key(|stay| !stay.phase.holds_device());
        transfers.into_iter().for_each(|(delay, happening)| self.plan(delay, happening));
        self.report(id);
    }

    pub(super) fn end_transfer(&mut self, id: WorkerId, placement: u64) {
        let fails = self.load_fails();
        let stay = self.worker(id).and_then(|worker| worker.stays.iter_mut().find(|it| it.placement == placement));
        let Some((Some(tier), stay)) = stay.map(|stay| (stay.transfer.take(), stay)) else { return };
        if fails {
            stay.phase = Phase::Failed;
        } else {
            stay.reached = tier;
            let (model, node) = (stay.order.model, id.slot / self.fleet.workers_per_node);
            if self.cached[node].insert(model) {
                self.send(Happening::ToPool(Event::Cached { model, node, is_cached: true }));
            }
        }
        self.follow_orders(id);
    }

    /// `None` if it would refuse another.
    pub(super) fn requests_on(&self, (id, placement): (WorkerId, u64)) -> Option<u32> {
        let stay = self.workers[id.slot].as_ref()?.stays.iter().find(|stay| stay.placement == placement)?;
        (stay.phase == Phase::Serving).then_some(stay.requests)
    }

    pub(super) fn generate(&mut self, (id, placement): (WorkerId, u64), waiter: Waiter) {
        let grows = self.is_stormy() && self.rng.random_bool(self.faults.growth_chance);
        let (now, request) = (self.now, waiter.request);
        let worker = self.workers[id.slot].as_mut().expect("the route was just checked");
        let stay = worker.stays.iter_mut().find(|stay| stay.placement == placement).expect("so was this");
        stay.requests += 1;
        stay.has_grown |= grows;
        let is_first = stay.tokens.replace((request.input_tokens, request.output_tokens)).is_none();
        let prefill = f64::from(request.input_tokens) * stay.pace.token_seconds;
        worker.device.admit(now, Job { waiter, placement }, prefill, stay.pace.share(stay.requests == 1));
        self.finishes.set(id.slot, worker.device.next_finish());
        if is_first || grows {
            self.report(id);
        }
    }

    pub(super) fn finish_next(&mut self) {
        let Some((_, slot)) = self.finishes.first() else { return };
        let worker = self.workers[slot].as_mut().expect("a worker's timer ends with it");
        let mut has_news = false;
        let job = worker.device.finish(self.now, |job| {
            let stay = worker.stays.iter_mut().find(|stay| stay.placement == job.placement);
            let stay = stay.expect("a stay outlasts its requests");
            stay.requests -= 1;
            has_news = stay.requests == 0 && (std::mem::take(&mut stay.has_grown) || stay.phase == Phase::Draining);
            stay.pace.share(stay.requests == 0)
        });
        let id = worker.id;
        self.finishes.set(slot, worker.device.next_finish());
        self.prefetch_finishes(slot);
        if has_news {
            self.follow_orders(id);
        }
        job.into_iter().for_each(|job| self.come_back(job.waiter, true));
    }
}
