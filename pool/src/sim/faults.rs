//! What goes wrong in a simulation.

use std::time::Duration;

use rand::Rng;
use rand::seq::IteratorRandom;
use rouse_api::ModelSpec;

use super::{Happening, World};
use crate::machine::{Condition, Event, Retirement, Stall, WorkerId};

const MAX_STALL: Duration = Duration::from_secs(90);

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
    /// That a worker finds no device at first.
    pub stall_chance: f64,
    /// The most time between two mishaps: the pool restarts, or else a model gets a new source, or else a
    /// worker dies or is retired.
    pub max_calm: Duration,
    pub restart_chance: f64,
    pub update_chance: f64,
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
        stall_chance: 0.0,
        restart_chance: 0.0,
        update_chance: 0.0,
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

    /// How much later than usual the worker starts.
    pub(super) fn stall(&mut self, id: WorkerId) -> Duration {
        if !self.is_stormy() || !self.rng.random_bool(self.faults.stall_chance) {
            return Duration::ZERO;
        }
        let stalled = Condition { stall: Some(Stall::NoRoom), ..Condition::default() };
        self.send(Happening::ToPool(Event::Conditions(vec![(id, stalled)])));
        self.up_to(MAX_STALL)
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
        } else if self.rng.random_bool(self.faults.update_chance) {
            let model = self.rng.random_range(0..self.profiles.len());
            self.updates[model] += 1;
            let spec = ModelSpec { source: self.updates[model].to_string(), ..self.profiles[model].spec.clone() };
            self.due.push_back(Happening::ToPool(Event::Define(Box::new(spec))));
        } else if let Some(id) = self.workers.iter().flatten().map(|worker| worker.id).choose(&mut self.rng) {
            match [None, None, Some(Retirement::InTurn), Some(Retirement::AtOnce)][self.rng.random_range(0..4)] {
                None => self.remove_worker(id),
                retirement => {
                    let retired = Condition { retirement, ..Condition::default() };
                    self.send(Happening::ToPool(Event::Conditions(vec![(id, retired)])))
                }
            }
        }
        self.plan_mishap();
    }
}
