//! What goes wrong in a simulation.

use std::time::Duration;

use rand::Rng;
use rand::seq::IteratorRandom;

use super::{Happening, World};
use crate::machine::Event;

#[derive(Clone, Copy, Debug)]
pub struct Faults {
    /// From then on nothing fails.
    pub until: Duration,
    /// Each message takes up to this long, so they overtake each other.
    pub max_delay: Duration,
    pub repeat_chance: f64,
    pub load_failure_chance: f64,
    /// That a request makes its replica ask for half as much memory again, until it is next idle.
    pub growth_chance: f64,
    /// The most time between two mishaps: a worker dies, or else the pool restarts.
    pub max_calm: Duration,
    pub restart_chance: f64,
    /// Changes what the pool is told, to show that the checks catch a pool that errs.
    pub tamper: fn(&mut Event),
}

impl Faults {
    pub const NONE: Self = Self {
        until: Duration::ZERO,
        max_delay: Duration::ZERO,
        repeat_chance: 0.0,
        load_failure_chance: 0.0,
        growth_chance: 0.0,
        max_calm: Duration::ZERO,
        restart_chance: 0.0,
        tamper: |_| {},
    };
}

impl World<'_> {
    pub(super) fn is_stormy(&self) -> bool {
        self.now < self.faults.until
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.rng.random())
    }

    pub(super) fn send(&mut self, message: Happening) {
        if !self.is_stormy() {
            return self.due.push_back(message);
        }
        if self.rng.random_bool(self.faults.repeat_chance) {
            let delay = self.up_to(4 * self.faults.max_delay);
            self.plan(delay, message.clone());
        }
        let delay = self.up_to(self.faults.max_delay);
        self.plan(delay, message);
    }

    pub(super) fn load_fails(&mut self) -> bool {
        self.is_stormy() && self.rng.random_bool(self.faults.load_failure_chance)
    }

    pub(super) fn plan_mishap(&mut self) {
        let calm = self.up_to(self.faults.max_calm);
        if self.now + calm < self.faults.until {
            self.plan(calm, Happening::Mishap);
        }
    }

    pub(super) fn mishap(&mut self) {
        if self.rng.random_bool(self.faults.restart_chance) {
            if self.pool.take().is_some() {
                let downtime = self.up_to(self.faults.max_calm);
                self.plan(downtime, Happening::PoolBack);
            }
        } else if let Some(worker) = self.workers.iter().flatten().choose(&mut self.rng) {
            self.remove_worker(worker.id);
        }
        self.plan_mishap();
    }
}
