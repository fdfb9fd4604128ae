//! Which workers there are: spares, those that cannot start, and those that must go.

use std::collections::BTreeSet;
use std::time::Duration;

use rouse_api::FOREVER;

use super::model::Reading;
use super::worker::{At, Life, Worker};
use super::{Action, Fleet, Machine, ModelId, State, WorkerId, no_later_than, tidy};

/// A worker that cannot start is kept this long after it was last of use, so that a node may be added for it.
const STALL_PATIENCE: Duration = Duration::from_secs(60);
/// One that is broken is replaced at this age however much it is wanted, since the fault may be its node's.
const BROKEN_PATIENCE: Duration = Duration::from_secs(900);
/// How often a replica that must move looks for a place.
const MOVE_PERIOD: Duration = Duration::from_secs(1);

/// How a worker is to go. Each of its models that serves is first started elsewhere, where that is possible.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retirement {
    /// One worker at a time. If there is no other place, its models drain and wait for its successor.
    InTurn,
    /// If there is no other place, its models go on serving.
    OnceReplaced,
    /// Its device is wanted. If there is no other place, its models drain.
    Displaced,
    /// Its models drain without waiting for anything.
    AtOnce,
}

/// Why a worker does not start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stall {
    /// No device is free. Ending another worker may mend that.
    NoRoom,
    Broken,
}

/// What is known of a worker from outside it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Condition {
    pub retirement: Option<Retirement>,
    pub stall: Option<Stall>,
    /// Its device is going too, so it does not count against the limit.
    pub is_on_leaving_node: bool,
}

/// The workers by slot, with indexes that spare a search of them all.
#[derive(Default)]
pub(super) struct Workers {
    pub by_slot: Vec<Option<Worker>>,
    pub free_slots: BTreeSet<usize>,
    /// Those that take models, and those among them that hold nothing.
    pub live: BTreeSet<usize>,
    pub empty: BTreeSet<usize>,
    pub overfull: BTreeSet<usize>,
    /// Those that have a condition, or whose turn to go has come.
    troubled: BTreeSet<usize>,
    /// The models that the last worker to go in turn was serving.
    displaced: Vec<ModelId>,
    /// Found, and yet to report.
    pub unheard: usize,
    /// Where the next sample of them begins.
    pub cursor: usize,
}

impl std::ops::Index<usize> for Workers {
    type Output = Worker;

    fn index(&self, slot: usize) -> &Worker {
        self.by_slot[slot].as_ref().expect("a slot that is referred to has a worker")
    }
}

impl std::ops::IndexMut<usize> for Workers {
    fn index_mut(&mut self, slot: usize) -> &mut Worker {
        self.by_slot[slot].as_mut().expect("a slot that is referred to has a worker")
    }
}

impl Workers {
    pub fn make_slots(&mut self, count: usize) {
        self.free_slots.extend(self.by_slot.len()..count);
        self.by_slot.resize_with(count.max(self.by_slot.len()), || None);
    }

    fn troubled(&self) -> impl Iterator<Item = &Worker> {
        self.troubled.iter().map(|slot| &self[*slot])
    }

    fn cordoned(&self) -> usize {
        self.troubled().filter(|it| it.condition.is_on_leaving_node).count()
    }

    /// Against [`Fleet::max_workers`].
    fn counted(&self) -> usize {
        self.by_slot.len() - self.free_slots.len() - self.cordoned()
    }

    fn has_stall(&self, stall: Stall) -> bool {
        self.troubled().any(|it| it.condition.stall == Some(stall))
    }

    pub fn remove(&mut self, slot: usize) {
        self.unheard -= usize::from(self[slot].life == Life::Found);
        self.by_slot[slot] = None;
        self.free_slots.insert(slot);
        for index in [&mut self.live, &mut self.empty, &mut self.overfull, &mut self.troubled] {
            index.remove(&slot);
        }
    }
}

impl Worker {
    fn is_retiring(&self) -> bool {
        self.has_turn || self.condition.retirement.is_some_and(|it| it != Retirement::InTurn)
    }

    /// Whether it takes models.
    pub(super) fn is_open(&self) -> bool {
        self.life != Life::Stopping && self.condition.stall.is_none() && !self.is_retiring()
    }
}

impl Machine {
    pub(super) fn add_worker(&mut self, id: WorkerId, life: Life) {
        self.workers.make_slots(id.slot + 1);
        self.workers.by_slot[id.slot] = Some(Worker::new(id, life, self.now));
        self.workers.free_slots.remove(&id.slot);
        self.workers.live.insert(id.slot);
        self.workers.unheard += usize::from(life == Life::Found);
        no_later_than(&mut self.tidy_at, self.now + tidy::PERIOD);
    }

    /// While one worker cannot start, neither could another.
    pub(super) fn may_start_worker(&self) -> bool {
        self.workers.counted() < self.fleet.max_workers
            && self.workers.troubled().all(|it| it.condition.stall.is_none())
    }

    pub(super) fn start_worker(&mut self, slot: usize) {
        let id = WorkerId { slot, number: self.next_number() };
        self.add_worker(id, Life::Starting);
        self.workers.empty.insert(slot);
        self.actions.push(Action::StartWorker(id));
    }

    fn stop_worker(&mut self, slot: usize) {
        self.change_worker(slot, |worker| worker.life = Life::Stopping);
        self.actions.push(Action::StopWorker(self.workers[slot].id));
    }

    /// For a change of its life or condition, which the indexes must follow.
    pub(super) fn change_worker(&mut self, slot: usize, change: impl FnOnce(&mut Worker)) {
        let (workers, was_found) = (&mut self.workers, |worker: &Worker| usize::from(worker.life == Life::Found));
        workers.unheard -= was_found(&workers[slot]);
        change(&mut workers[slot]);
        workers.unheard += was_found(&workers[slot]);
        let worker = &workers[slot];
        let (is_open, is_troubled) = (worker.is_open(), worker.has_turn || worker.condition != Condition::default());
        let is_empty = is_open && worker.life != Life::Found && worker.replicas.is_empty();
        for (index, holds) in
            [(&mut workers.live, is_open), (&mut workers.empty, is_empty), (&mut workers.troubled, is_troubled)]
        {
            let _ = if holds { index.insert(slot) } else { index.remove(&slot) };
        }
        workers.make_slots(self.fleet.max_workers + workers.cordoned());
        if is_open {
            no_later_than(&mut self.tidy_at, self.now + tidy::PERIOD);
        }
    }

    pub(super) fn record_condition(&mut self, id: WorkerId, mut condition: Condition) {
        let (slot, now, Some(life)) = (id.slot, self.now, self.life_of(id)) else { return };
        let known = self.workers[slot].condition;
        condition.stall.take_if(|_| life == Life::Ready);
        // There is no way back from it.
        condition.retirement = known.retirement.filter(|it| *it == Retirement::AtOnce).or(condition.retirement);
        if condition == known {
            return;
        }
        self.change_worker(slot, |worker| {
            worker.has_turn &= known.retirement != Some(Retirement::InTurn) || condition.retirement.is_some();
            worker.condition = condition;
            if life == Life::Found && condition.stall.is_some() {
                worker.life = Life::Starting;
            }
            if known.stall.is_none() {
                worker.wanted_at = now;
            }
        });
        while let Some(claim) = self.workers[slot].replicas.last().filter(|_| condition.stall.is_some()) {
            self.drop_replica(self.workers[slot].at(claim));
        }
        if known.stall.is_some() && condition.stall.is_none() {
            self.offer_to_all();
        }
        self.todo.room_changed = true;
    }

    /// So that a worker which starts after all is taken by whoever wanted it, before it is stopped as a spare.
    pub(super) fn offer_to_all(&mut self) {
        for (index, model) in self.models.iter_mut().enumerate() {
            self.todo.models.extend(model.grow_at.take().map(|_| ModelId(index)));
        }
    }

    /// Somebody would have used a new worker.
    pub(super) fn want_stalled(&mut self) {
        for slot in self.workers.troubled.clone() {
            self.workers[slot].wanted_at = self.now;
        }
    }

    pub(super) fn record_fleet(&mut self, fleet: Fleet) {
        let before = self.fleet;
        self.fleet = Fleet { speeds: before.speeds, ..fleet };
        self.workers.make_slots(fleet.max_workers + self.workers.cordoned());
        for id in (0..self.models.len()).map(ModelId) {
            if fleet.device_bytes != before.device_bytes && self.models[id.0].is_defined {
                self.read_anew(id);
            }
            self.todo.models.push(id);
        }
        self.todo.room_changed = true;
    }

    /// Takes each worker that has a condition a step further.
    pub(super) fn step_troubled(&mut self) {
        for slot in self.workers.troubled.clone() {
            let worker = &self.workers[slot];
            if matches!(worker.life, Life::Found | Life::Stopping) {
                continue;
            }
            let is_outdated = worker.condition.stall.is_some() && worker.condition.retirement.is_some();
            if worker.replicas.is_empty() && (worker.is_retiring() || is_outdated) {
                self.stop_worker(slot);
            } else if worker.has_turn && self.workers.has_stall(Stall::Broken) {
                // Its successor would do no better, so it takes models again.
                self.change_worker(slot, |worker| worker.has_turn = false);
                self.todo.room_changed = true;
            } else if worker.is_retiring() {
                let held: Vec<At> =
                    worker.replicas.iter().filter(|it| !it.is_leaving()).map(|it| worker.at(it)).collect();
                held.into_iter().for_each(|at| self.move_out(at));
            } else if let Some(stall) = worker.condition.stall {
                let limit = worker.started + if stall == Stall::Broken { BROKEN_PATIENCE } else { FOREVER };
                if !self.queue.is_empty() || self.lacks_spares() {
                    self.want_stalled();
                }
                match limit.min(self.workers[slot].wanted_at + STALL_PATIENCE) {
                    end if end <= self.now => self.stop_worker(slot),
                    end => no_later_than(&mut self.retry_at, end.min(self.now + STALL_PATIENCE / 2)),
                }
            }
        }
    }

    fn move_out(&mut self, at: At) {
        let (replica, retirement) = (self.replica(at), self.workers[at.slot].condition.retirement);
        let (id, model) = (replica.model, &self.models[replica.model.0]);
        if retirement == Some(Retirement::AtOnce) || !matches!(replica.state, State::Serving | State::Loading) {
            return self.dismiss(at);
        }
        if replica.state == State::Loading || self.replicas(id).any(|(_, it)| it.replaces == Some(at)) {
            return;
        }
        let may_load = model.reading == Reading::Done && model.allowance == Some(replica.allowance);
        if may_load && let Some(new) = self.place_gently(id) {
            self.edit(new).replaces = Some(at);
        } else if retirement == Some(Retirement::Displaced) || may_load && retirement != Some(Retirement::OnceReplaced)
        {
            self.dismiss(at);
        } else {
            no_later_than(&mut self.retry_at, self.now + MOVE_PERIOD);
        }
    }

    /// Gives the emptiest worker that is outdated, or beyond the limit, its turn, once the last turn is over.
    pub(super) fn pass_turn(&mut self) {
        let is_due = |it: &&Worker| it.condition.retirement == Some(Retirement::InTurn);
        let is_over_limit = self.workers.counted() > self.fleet.max_workers;
        if !is_over_limit && !self.workers.troubled().any(|it| is_due(&it)) {
            return;
        }
        let is_changing = |it: &Worker| match it.life {
            _ if it.condition.is_on_leaving_node => false,
            Life::Found | Life::Stopping => true,
            Life::Starting => it.condition.stall.is_none(),
            Life::Ready => it.is_retiring(),
        };
        let is_waking = |id: &ModelId| self.replicas(*id).any(|(_, it)| it.is_active() && it.state != State::Serving);
        if self.workers.has_stall(Stall::Broken)
            || self.workers().any(is_changing)
            || self.workers.displaced.iter().any(is_waking)
        {
            return;
        }
        let able = self.workers().filter(|it| it.life != Life::Stopping && !it.is_retiring());
        let next =
            able.filter(|it| is_over_limit || is_due(it)).min_by_key(|it| (it.active().count(), it.replicas.len()));
        if let Some((slot, displaced)) = next.map(|it| (it.id.slot, it.active().map(|it| it.model).collect())) {
            self.workers.displaced = displaced;
            self.change_worker(slot, |worker| worker.has_turn = true);
            self.todo.room_changed = true;
        }
    }

    fn lacks_spares(&self) -> bool {
        self.workers.empty.len() < self.fleet.spare_workers || self.workers.live.len() < self.fleet.min_workers
    }

    /// Stops the empty workers beyond the spares, or starts spares.
    pub(super) fn keep_spares(&mut self) {
        while self.workers.empty.len() > self.fleet.spare_workers
            && self.workers.live.len() > self.fleet.min_workers
            && let Some(&slot) = self.workers.empty.last()
        {
            self.stop_worker(slot);
        }
        while self.lacks_spares()
            && (self.spares_at, self.workers.unheard) == (None, 0)
            && self.may_start_worker()
            && let Some(&slot) = self.workers.free_slots.first()
        {
            self.start_worker(slot);
        }
    }
}
