//! A gateway as the pool sees it: a queue for each model, with deadlines, that follows the catalogue.

use std::collections::VecDeque;
use std::time::Duration;

use rouse_api::rpc::ModelDemand;
use rouse_api::{FOREVER, ModelSpec};
use smallvec::SmallVec;

use super::{GATEWAY, Happening, Request, World};
use crate::machine::{Event, ModelId, State, WorkerId};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A model's entry in the catalogue.
#[derive(Clone, Default)]
pub struct Entry {
    /// A stream keeps its order, so an entry that was overtaken is dropped.
    number: u64,
    routes: SmallVec<[(WorkerId, u64); 1]>,
    failures: u64,
}

pub struct Waiter {
    pub request: Request,
    /// Again after its worker has died.
    pub queued_at: Duration,
}

#[derive(Default)]
#[repr(align(64))]
pub struct Lane {
    entry: Entry,
    waiting: VecDeque<Waiter>,
    running: u32,
    queued_total: u64,
    max_batch: u32,
    max_wait: Duration,
}

impl Lane {
    pub fn new(spec: &ModelSpec) -> Self {
        Self { max_batch: spec.max_batch.get(), max_wait: spec.scaling.max_wait, ..Self::default() }
    }

    /// Of a worker that serves the model. One that has more is so busy that they stay in the cache.
    pub fn first_slot(&self) -> Option<usize> {
        self.entry.routes.first().map(|(worker, _)| worker.slot)
    }
}

impl World<'_> {
    pub(super) fn arrive(&mut self, request: Request) {
        let (model, lane) = (ModelId(request.model), &mut self.lanes[request.model]);
        self.unanswered += 1;
        self.outcome.cold += u64::from(lane.entry.routes.is_empty());
        lane.queued_total += 1;
        let (waiter, is_first) = (Waiter { request, queued_at: self.now }, lane.waiting.is_empty());
        match self.free_route(model).filter(|_| is_first) {
            Some(route) => self.send_to(route, waiter),
            None => {
                self.lanes[model.0].waiting.push_back(waiter);
                self.dispatch(model);
            }
        }
        self.send_demand(model);
    }

    /// A request leaves its worker, with its answer or because the worker has died.
    pub(super) fn come_back(&mut self, waiter: Waiter, is_answered: bool) {
        let (model, lane) = (ModelId(waiter.request.model), &mut self.lanes[waiter.request.model]);
        lane.running -= 1;
        if is_answered {
            self.unanswered -= 1;
            self.outcome.answered += 1;
            self.outcome.latencies.record(self.now - waiter.request.at);
        } else {
            lane.waiting.push_back(Waiter { queued_at: self.now, ..waiter });
            lane.queued_total += 1;
        }
        self.dispatch(model);
        self.send_demand(model);
    }

    /// The replica with the fewest requests, if that has room.
    fn free_route(&self, model: ModelId) -> Option<(WorkerId, u64)> {
        let routes = self.lanes[model.0].entry.routes.iter();
        let (requests, route) = routes.filter_map(|route| Some((self.requests_on(*route)?, *route))).min()?;
        (requests < self.lanes[model.0].max_batch).then_some(route)
    }

    fn send_to(&mut self, route: (WorkerId, u64), waiter: Waiter) {
        self.lanes[waiter.request.model].running += 1;
        self.outcome.waits.record(self.now - waiter.queued_at);
        self.generate(route, waiter);
    }

    fn dispatch(&mut self, model: ModelId) {
        while let Some(waiter) = self.lanes[model.0].waiting.front() {
            let Some(route) = self.free_route(model) else {
                let deadline = waiter.queued_at + self.lanes[model.0].max_wait.min(FOREVER);
                let was_refused =
                    self.lanes[model.0].entry.routes.iter().any(|route| self.requests_on(*route).is_none());
                let time = if was_refused { deadline.min(self.now + RETRY_PAUSE) } else { deadline };
                if self.lane_timers.get(model.0).is_none_or(|set| time < set) {
                    self.lane_timers.set(model.0, Some(time));
                }
                return;
            };
            let waiter = self.lanes[model.0].waiting.pop_front().expect("it was just looked at");
            self.send_to(route, waiter);
            if self.lanes[model.0].waiting.is_empty() {
                self.lane_timers.set(model.0, None);
            }
        }
    }

    pub(super) fn look_again(&mut self, model: ModelId) {
        let (max_wait, lane) = (self.lanes[model.0].max_wait, &mut self.lanes[model.0]);
        self.lane_timers.set(model.0, None);
        while lane.waiting.pop_front_if(|waiter| self.now - waiter.queued_at >= max_wait).is_some() {
            self.unanswered -= 1;
            self.outcome.timed_out += 1;
            self.outcome.waits.record(max_wait);
        }
        self.dispatch(model);
        self.send_demand(model);
    }

    pub(super) fn publish(&mut self, model: ModelId) {
        let Some(pool) = &self.pool else { return };
        let serving = pool.replicas(model).filter(|(_, replica)| replica.state == State::Serving);
        let routes = serving.map(|(worker, replica)| (worker.id, replica.placement)).collect();
        self.counter += 1;
        let entry = Entry { number: self.counter, routes, failures: pool.models()[model.0].failures };
        self.send(Happening::ToGateway(model, entry));
    }

    pub(super) fn take_entry(&mut self, model: ModelId, entry: Entry) {
        let lane = &mut self.lanes[model.0];
        if entry.number <= lane.entry.number {
            return;
        }
        let before = std::mem::replace(&mut lane.entry, entry).failures;
        let failures = lane.entry.failures;
        if failures > before && !lane.waiting.is_empty() {
            let count = lane.waiting.drain(..).len() as u64;
            self.unanswered -= count;
            (self.outcome.failed, self.outcome.last_failure) = (self.outcome.failed + count, self.now);
        }
        self.dispatch(model);
        if failures != before {
            self.send_demand(model);
        }
    }

    pub(super) fn send_demand(&mut self, model: ModelId) {
        let Lane { ref entry, ref waiting, running, queued_total, .. } = self.lanes[model.0];
        let requests = waiting.len() as u32 + running;
        let demand = ModelDemand { requests, queued_total, failures_seen: entry.failures, ..ModelDemand::default() };
        self.send(Happening::ToPool(Event::Demand(GATEWAY, model, demand)));
    }

    /// Repeating the demand mends what a late message has spoilt. Without faults there is no need.
    pub(super) fn heartbeat(&mut self) {
        if self.faults.until.is_zero() {
            self.send(Happening::ToPool(Event::Heartbeat(GATEWAY)));
        } else {
            (0..self.lanes.len()).for_each(|index| self.send_demand(ModelId(index)));
        }
    }
}
