//! Prefetches what the next arrivals and finishes will touch, which changes no outcome. A request leads to
//! its lane, that to a worker, and that to its stays and jobs. So each is visited three times, an event
//! apart, and each visit follows one pointer in what the visit before has asked for.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Request, World};
use crate::machine::{ModelId, Reach, prefetch};

const VISITS: usize = 3;

/// Requests, of which the next few can be seen.
pub struct Arrivals<I> {
    near: VecDeque<Request>,
    far: I,
}

impl<I: Iterator<Item = Request>> Arrivals<I> {
    pub fn new(mut requests: I) -> Self {
        Self { near: requests.by_ref().take(VISITS).collect(), far: requests }
    }

    pub fn next_time(&self) -> Option<Duration> {
        self.near.front().map(|request| request.at)
    }

    pub fn pop(&mut self) -> Option<Request> {
        let next = self.near.pop_front()?;
        if let Some(request) = self.far.next() {
            self.near.push_back(request);
        }
        Some(next)
    }

    /// The models of the next requests, the nearest first.
    pub fn models(&self) -> [Option<usize>; VISITS] {
        std::array::from_fn(|index| self.near.get(index).map(|request| request.model))
    }
}

impl World<'_> {
    pub(super) fn prefetch_arrivals(&self, [near, middle, far]: [Option<usize>; VISITS]) {
        let Some(pool) = &self.pool else { return };
        if let Some(model) = far {
            self.prefetch_model(model, Reach::Demand);
        }
        if let Some(model) = middle {
            match self.lanes[model].first_slot() {
                Some(slot) => prefetch(&self.workers[slot]),
                None => prefetch(&pool.models()[model]),
            }
        }
        if let Some(model) = near {
            match self.lanes[model].first_slot() {
                Some(slot) => self.workers[slot].iter().for_each(|worker| worker.prefetch_work()),
                None => pool.prefetch_wake(ModelId(model)),
            }
        }
    }

    /// After the device in `slot` has finished a request. The order of the next finishes is not known, so
    /// this goes by devices that are likely to be among them.
    pub(super) fn prefetch_finishes(&mut self, slot: usize) {
        let ([near, middle], far) = (self.finishers, self.finishes.leader_near(slot));
        self.finishers = [middle, far];
        if let Some(slot) = far {
            prefetch(&self.workers[slot]);
        }
        if let Some(worker) = middle.and_then(|slot| self.workers[slot].as_ref()) {
            worker.prefetch_work();
        }
        if let Some(model) = near.and_then(|slot| self.workers[slot].as_ref()?.next_model()) {
            self.prefetch_model(model, Reach::Grace);
        }
    }

    fn prefetch_model(&self, model: usize, reach: Reach) {
        prefetch(&self.lanes[model]);
        if let Some(pool) = &self.pool {
            pool.models()[model].prefetch(reach);
        }
    }
}
