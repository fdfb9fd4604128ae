//! Keeps a machine for each group, as groups come, change and go.

use std::time::{Duration, Instant};

use rouse_api::Device;

use super::{Driver, Unit};
use crate::Group;
use crate::machine::{Condition, Event, Fleet, Machine, Retirement, Speeds, WorkerId};

/// The group at [`super::NOWHERE`].
pub fn nowhere() -> Group {
    let fleet = Fleet {
        min_workers: 0,
        max_workers: 0,
        spare_workers: 0,
        workers_per_node: 1,
        device_bytes: 0,
        host_bytes: 0,
        min_residency: Duration::ZERO,
        speeds: Speeds::OF_A_CPU,
    };
    Group::new("", Device::Cpu, fleet)
}

impl Driver {
    pub(super) fn add_unit(&mut self, group: Group) -> usize {
        let found = self.pool.found.iter().filter(|it| it.group == group.name);
        let found: Vec<WorkerId> = found.enumerate().map(|(slot, it)| WorkerId { slot, number: it.number }).collect();
        let (index, machine) = (self.units.len(), Machine::new(Instant::now(), group.fleet, self.pool.epoch, &found));
        self.units.push(Unit { group, machine });
        found.into_iter().for_each(|id| self.hire((index, id), true));
        index
    }

    pub(super) fn unit_of(&self, group: &str) -> Option<usize> {
        self.units.iter().position(|unit| unit.group.name == group)
    }

    /// Groups come first, since definitions name them.
    pub(super) fn take_setup(&mut self, have_models_changed: bool) {
        let have_models_changed = have_models_changed || self.pool.models.has_changed().unwrap_or_default();
        let definitions = have_models_changed.then(|| self.pool.models.borrow_and_update().clone());
        let groups = self.pool.groups.borrow_and_update().clone();
        let removed = self.units.iter().skip(1).filter(|unit| groups.iter().all(|it| it.name != unit.group.name));
        let gone = Condition { retirement: Some(Retirement::AtOnce), ..Condition::default() };
        let closed = |Unit { group, machine }: &Unit| Group {
            fleet: Fleet { min_workers: 0, max_workers: 0, ..group.fleet },
            conditions: machine.workers().map(|worker| (worker.id.number, gone)).collect(),
            ..group.clone()
        };
        for group in removed.map(closed).collect::<Vec<_>>().into_iter().chain(groups) {
            let unit = self.unit_of(&group.name).unwrap_or_else(|| self.add_unit(group.clone()));
            let workers = self.units[unit].machine.workers().map(|worker| worker.id);
            let conditions = workers.map(|id| (id, self.clearer.condition(&group, (unit, id)))).collect();
            self.events.push_back((unit, Event::Conditions(conditions)));
            let fleet = group.fleet;
            let is_resized = std::mem::replace(&mut self.units[unit].group, group).fleet != fleet;
            self.tell(unit, if is_resized { Event::Fleet(fleet) } else { Event::Tick });
        }
        if let Some(definitions) = definitions {
            let (adapters, models) = definitions.into_iter().partition(|it| it.spec.base.is_some());
            self.take_definitions(models);
            self.define_adapters(adapters);
        }
        self.must_publish = true;
    }
}
