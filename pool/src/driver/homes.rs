//! Which group serves each model.
//!
//! A model lives in the first of its groups that it fits and that can give it a worker. One that has
//! replicas moves only if it must, and is served by its old group until the new one serves too,
//! unless the old one is outside its regions.

use std::collections::{BTreeMap, BTreeSet};

use rouse_api::ModelName;
use rouse_api::rpc::{Allowance, ModelDemand, Tier};
use tokio::task::AbortHandle;

use super::reading::Version;
use super::{Driver, NOWHERE};
use crate::machine::{Event, GatewayId, Model, ModelId};
use crate::needs::Needs;
use crate::{Definition, Pinned};

/// A model in one group's machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seat {
    pub unit: usize,
    pub id: ModelId,
}

pub struct Tracked {
    pub definition: Definition,
    /// The version that last served. A machine that has no version of the model begins with this one.
    pub pinned: Option<Pinned>,
    /// Added to its home's count of failures, so that the count which gateways see outlasts a move.
    pub failure_shift: u64,
    /// Where gateways are sent, and where the model is moving.
    pub home: Seat,
    pub next_home: Option<Seat>,
    /// By [`Allowance::version`].
    pub versions: BTreeMap<u64, Version>,
    /// From its latest reading.
    pub needs: Option<Needs>,
    /// The latest reading of its files, by unit. Any other is out of date.
    pub readings: BTreeMap<usize, AbortHandle>,
    pub cached_by: Vec<String>,
}

impl Tracked {
    pub fn seats(&self) -> impl Iterator<Item = Seat> + use<> {
        std::iter::once(self.home).chain(self.next_home)
    }

    pub fn version(&self, allowance: Option<Allowance>) -> Option<&Version> {
        self.versions.get(&allowance?.version)
    }
}

impl Driver {
    pub(super) fn model_at(&self, seat: Seat) -> &Model {
        &self.units[seat.unit].machine.models()[seat.id.0]
    }

    pub(super) fn take_definitions(&mut self, definitions: Vec<Definition>) {
        let names: BTreeSet<&ModelName> = definitions.iter().map(|it| &it.spec.name).collect();
        let removed: Vec<_> = self.models.extract_if(.., |name, _| !names.contains(name)).collect();
        removed.into_iter().for_each(|(_, tracked)| self.remove(tracked));
        for definition in definitions {
            let name = definition.spec.name.clone();
            // A name that passes to another namespace takes nothing along.
            if self.models.get(&name).is_some_and(|it| it.definition.spec.namespace != definition.spec.namespace) {
                self.models.remove(&name).into_iter().for_each(|tracked| self.remove(tracked));
            }
            let Some(tracked) = self.models.get_mut(&name) else {
                self.add(definition);
                continue;
            };
            let old = std::mem::replace(&mut tracked.definition, definition);
            let Definition { spec, access, problem, .. } = &tracked.definition;
            if old.access != *access && problem.is_none() {
                let of_source = tracked.versions.values_mut().filter(|it| it.described.spec.source == spec.source);
                of_source.for_each(|version| version.access = access.clone());
            }
            let (is_changed, may_work_now) = (old.spec != *spec, (&old.access, &old.problem) != (access, problem));
            tracked.needs.take_if(|needs| needs.is_vllm() != spec.vllm.is_some());
            let seats = tracked.seats();
            if is_changed {
                self.define(&name);
            }
            seats.filter(|_| may_work_now).for_each(|seat| self.tell(seat.unit, Event::Retry(seat.id)));
        }
    }

    fn add(&mut self, definition: Definition) {
        let pinned = definition.pinned.as_ref().and_then(|it| self.unit_of(&it.group));
        let pinned = pinned.filter(|unit| *unit != NOWHERE && self.is_in_region(&definition, *unit));
        let (name, unit) = (definition.spec.name.clone(), pinned.unwrap_or_else(|| self.best_unit(&definition, None)));
        let tracked = Tracked {
            home: Seat { unit, id: self.units[unit].machine.id_for(&name) },
            pinned: definition.pinned.clone(),
            failure_shift: 0,
            definition,
            next_home: None,
            versions: BTreeMap::new(),
            needs: None,
            readings: BTreeMap::new(),
            cached_by: Vec::new(),
        };
        self.models.insert(name.clone(), tracked);
        self.define(&name);
    }

    fn remove(&mut self, tracked: Tracked) {
        tracked.readings.values().for_each(AbortHandle::abort);
        tracked.seats().for_each(|seat| self.tell(seat.unit, Event::Remove(seat.id)));
    }

    /// Tells its machines of its spec, and of the demand that they may have missed.
    fn define(&mut self, name: &ModelName) {
        for seat in self.models[name].seats() {
            let tracked = &self.models[name];
            let mut spec = Box::new(tracked.definition.spec.clone());
            // Its requests are answered elsewhere, so they would come and go before a replica had started.
            spec.scaling.min_replicas = spec.scaling.min_replicas.max((seat != tracked.home).into());
            // Its successor may need these very devices.
            let shares_pool = |next: Seat| self.units[next.unit].group.pool == self.units[seat.unit].group.pool;
            if seat == tracked.home && tracked.next_home.is_some_and(shares_pool) {
                spec.scaling.min_replicas = 0;
            }
            let mut events = vec![(seat.unit, Event::Define(spec))];
            for (gateway, demand) in self.demands.iter().filter(|_| !self.model_at(seat).is_defined) {
                let own = demand.models.iter().filter(|it| it.model == name.as_str());
                events.extend(own.map(|it| self.demand_at(tracked, seat, *gateway, it)));
            }
            self.events.extend(events);
            self.tell(seat.unit, Event::Tick);
        }
    }

    /// Gateways hear only of the failures at a model's home, so elsewhere all their demand is fresh.
    pub(super) fn demand_at(
        &self,
        tracked: &Tracked,
        seat: Seat,
        gateway: GatewayId,
        demand: &ModelDemand,
    ) -> (usize, Event) {
        let at_home = demand.failures_seen.wrapping_sub(tracked.failure_shift);
        let failures_seen = if seat == tracked.home { at_home } else { self.model_at(seat).failures };
        (seat.unit, Event::Demand(gateway, seat.id, ModelDemand { failures_seen, ..demand.clone() }))
    }

    fn is_in_region(&self, definition: &Definition, unit: usize) -> bool {
        definition.spec.may_be_in(self.units[unit].group.region.as_deref())
    }

    fn allowed(&self, definition: &Definition) -> impl Iterator<Item = usize> {
        definition
            .groups
            .iter()
            .filter_map(|name| self.unit_of(name))
            .filter(|unit| self.is_in_region(definition, *unit))
    }

    /// If it fits none, the largest, which then says by how much.
    pub(super) fn best_unit(&self, definition: &Definition, needs: Option<&Needs>) -> usize {
        let size = |unit: &usize| self.units[*unit].group.fleet.device_bytes;
        let fitting = || self.allowed(definition).filter(|unit| self.units[*unit].group.fits(needs));
        let able = fitting().find(|unit| !self.units[*unit].group.is_hopeless);
        able.or_else(|| fitting().next()).or_else(|| self.allowed(definition).max_by_key(size)).unwrap_or(NOWHERE)
    }

    /// Whether only a new worker could help it, and none will come.
    fn is_stranded(&self, Seat { unit, id }: Seat) -> bool {
        self.units[unit].group.is_hopeless && self.units[unit].machine.homeless().contains(&id)
    }

    /// Where it is to be, as things stand.
    fn wanted_unit(&self, tracked: &Tracked) -> usize {
        let Tracked { definition, needs, .. } = tracked;
        let (seat, best) = (tracked.next_home.unwrap_or(tracked.home), self.best_unit(definition, needs.as_ref()));
        let (unit, model) = (&self.units[seat.unit], self.model_at(seat));
        let fits = |unit: usize| self.units[unit].group.fits(needs.as_ref());
        let may_stay = self.allowed(definition).any(|it| it == seat.unit) && (fits(seat.unit) || !fits(best));
        let is_rooted = model.is_busy() || unit.machine.replicas(seat.id).next().is_some();
        let is_first_reading = needs.is_none() && tracked.pinned.is_some() && !tracked.readings.is_empty();
        let is_unknown = is_first_reading || !unit.machine.has_taken_over();
        let stays = is_unknown || may_stay && is_rooted && !self.is_stranded(seat);
        if stays && self.is_in_region(definition, seat.unit) { seat.unit } else { best }
    }

    pub(super) fn settle_homes(&mut self) {
        for tracked in self.models.values_mut() {
            let unit = &self.units[tracked.home.unit];
            let proven = tracked.version(unit.machine.models()[tracked.home.id.0].proven());
            tracked.pinned = proven.map(|it| it.pinned(&unit.group.name)).or(tracked.pinned.take());
        }
        let is_restless = |it: &Tracked| {
            it.next_home.is_some()
                || it.versions.len() > 1
                || self.is_stranded(it.home)
                || self.wanted_unit(it) != it.home.unit
        };
        let restless: Vec<ModelName> =
            self.models.iter().filter(|(_, it)| is_restless(it)).map(|it| it.0.clone()).collect();
        restless.iter().for_each(|name| self.settle_home(name));
    }

    pub(super) fn tracked(&mut self, name: &ModelName) -> &mut Tracked {
        self.models.get_mut(name).expect("only a model that is defined is looked at")
    }

    fn leave(&mut self, name: &ModelName, seat: Seat) {
        self.tracked(name).readings.remove(&seat.unit).inspect(|task| task.abort());
        self.tell(seat.unit, Event::Remove(seat.id));
    }

    pub(super) fn settle_home(&mut self, name: &ModelName) {
        let (wanted, home) = (self.wanted_unit(&self.models[name]), self.models[name].home);
        if let Some(abandoned) = self.tracked(name).next_home.take_if(|seat| seat.unit != wanted) {
            self.leave(name, abandoned);
            self.define(name);
        }
        if wanted != home.unit {
            let next = Seat { unit: wanted, id: self.units[wanted].machine.id_for(name) };
            let is_new = self.tracked(name).next_home.replace(next).is_none();
            let is_serving = |seat: Seat| self.units[seat.unit].machine.tier(seat.id) == Tier::Serving;
            let must_go = wanted == NOWHERE || !self.is_in_region(&self.models[name].definition, home.unit);
            if is_serving(next) || !is_serving(home) || must_go {
                let difference = self.model_at(home).failures.wrapping_sub(self.model_at(next).failures);
                let tracked = self.tracked(name);
                tracked.failure_shift = tracked.failure_shift.wrapping_add(difference);
                (tracked.home, tracked.next_home) = (next, None);
                self.leave(name, home);
                self.define(name);
            } else if is_new {
                self.define(name);
            }
        }
        let home = self.models[name].home;
        if self.is_stranded(home) {
            let cause = self.units[home.unit].group.stall.clone().unwrap_or_default();
            self.tell(home.unit, Event::Fail(home.id, cause));
        }
        if let Some(tracked) = self.models.get_mut(name) {
            let seats: Vec<Seat> = tracked.seats().collect();
            let is_used =
                |version: u64| seats.iter().any(|it| self.units[it.unit].machine.uses_version(it.id, version));
            tracked.versions.retain(|version, _| is_used(*version));
        }
    }
}
