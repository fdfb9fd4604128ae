//! What the pool learns from workers and from reading checkpoints, failures included.

use std::time::Duration;

use rouse_api::ModelSpec;
use rouse_api::rpc::{Allowance, Phase, Resident, Tier, Wake, WorkerState};

use super::model::{Model, Reading};
use super::update::{Stage, Update};
use super::worker::{At, Life};
use super::{Action, Condition, Machine, ModelId, Retirement, State, WorkerId};

/// Workers that may die under one load before its waiters are failed.
pub const MAX_LOAD_ATTEMPTS: u32 = 3;
/// The pause after a failure doubles from the first of these to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// So that workers which cannot start are not started in a loop. It doubles, up to about five minutes.
const SPARE_BACKOFF: Duration = Duration::from_secs(5);
const DEATH_REMEDY: &str = "see the log, and check that the machine has the memory that its workers are promised";

impl Model {
    /// The length of the pause after its last failure.
    pub fn backoff(&self) -> Duration {
        let doublings = self.failures_in_a_row.checked_sub(1);
        doublings.map_or(Duration::ZERO, |count| (FIRST_BACKOFF * (1 << count.min(16))).min(MAX_BACKOFF))
    }
}

impl Machine {
    /// For a model whose files or limits are new. One that can serve does so meanwhile.
    pub(super) fn read_anew(&mut self, id: ModelId) {
        if self.models[id.0].allowance.is_some() {
            return self.begin_update(id);
        }
        self.change(id, |model| {
            (model.reading, model.failures_in_a_row, model.retry_at) = (Reading::UnderWay, 0, None)
        });
        self.actions.push(Action::Describe(id));
    }

    pub(super) fn retry(&mut self, id: ModelId) {
        let model = &self.models[id.0];
        if model.is_defined && (model.allowance.is_none() || !model.update.is_settled()) {
            self.read_anew(id);
        }
    }

    /// The files are read again before the next try, which finds a checkpoint that has been mended.
    /// While a replica serves, nobody is failed.
    pub(super) fn fail(&mut self, id: ModelId, cause: String, is_load: bool) {
        if is_load && self.fall_back(id, &cause) {
            return;
        }
        let now = self.now;
        self.change(id, |model| {
            (model.failure, model.has_failed_to_load, model.deaths_while_loading) = (Some(cause), is_load, 0);
            model.load_failures += 1;
            model.failures_in_a_row += 1;
            model.retry_at = Some(now + model.backoff());
            if model.reading == Reading::Done {
                model.reading = if model.update.stage == Stage::Reading { Reading::UnderWay } else { Reading::Due };
            }
            if model.serving == 0 {
                (model.allowance, model.update, model.failures) = (None, Update::default(), model.failures + 1);
            }
        });
    }

    pub(super) fn record_description(&mut self, id: ModelId, outcome: Result<Allowance, String>) {
        let model = &mut self.models[id.0];
        let is_update = model.update.stage == Stage::Reading || model.update.failure.is_some();
        if model.reading != Reading::UnderWay && model.update.stage != Stage::Reading || !model.is_defined {
            return;
        }
        model.reading = Reading::Done;
        match outcome {
            Ok(new) => self.change(id, |model| {
                if model.allowance.get_or_insert(new).version == new.version {
                    model.update.settle();
                } else {
                    model.update.stage = Stage::Staging(new);
                }
                // Otherwise the cause stands until a load has shown that it is gone.
                if model.serving > 0 || model.failures_in_a_row == 0 || !model.has_failed_to_load {
                    model.failure = None;
                }
            }),
            Err(cause) if is_update => self.fail_update(id, None, cause),
            Err(cause) => self.fail(id, cause, false),
        }
    }

    pub(super) fn life_of(&self, id: WorkerId) -> Option<Life> {
        self.workers.by_slot.get(id.slot)?.as_ref().filter(|worker| worker.id == id).map(|worker| worker.life)
    }

    pub(super) fn record_report(&mut self, id: WorkerId, state: WorkerState) {
        let (slot, Some(life)) = (id.slot, self.life_of(id)) else { return };
        let worker = &mut self.workers[slot];
        if life == Life::Stopping || state.epoch != self.epoch || state.version <= worker.version {
            return;
        }
        worker.version = state.version;
        if life != Life::Ready {
            let (took, stall) = (self.now - std::mem::replace(&mut worker.started, self.now), worker.condition.stall);
            self.change_worker(slot, |worker| (worker.life, worker.condition.stall) = (Life::Ready, None));
            self.todo.workers.push(slot);
            self.todo.room_changed = true;
            self.young_deaths_in_a_row = 0;
            if stall.is_some() {
                self.offer_to_all();
            } else if life == Life::Starting {
                self.fleet.speeds.worker_start = (self.fleet.speeds.worker_start + took) / 2;
            }
            state.residents.iter().for_each(|resident| self.adopt(slot, resident));
        }
        if state.is_ending {
            self.record_condition(
                id,
                Condition { retirement: Some(Retirement::AtOnce), ..self.workers[slot].condition },
            );
        }
        // A report says nothing of a replica whose latest order it has not seen.
        let worker = &self.workers[slot];
        let told = worker.replicas.iter().filter(|it| it.state != State::Planned && it.sequence <= state.sequence);
        for at in told.map(|replica| worker.at(replica)).collect::<Vec<_>>() {
            match state.residents.iter().find(|resident| resident.placement == at.placement) {
                Some(resident) if self.replica(at).sequence <= state.sequence => self.observe(at, resident),
                Some(_) => {}
                None => self.drop_replica(at),
            }
        }
    }

    /// Takes over a replica that an earlier pool ordered.
    fn adopt(&mut self, slot: usize, resident: &Resident) {
        let id = self.id_for(&resident.model.parse().unwrap_or_else(|_| ModelSpec::default().name));
        let (at, holds_device) = (At { slot, placement: resident.placement }, resident.phase().holds_device());
        self.add_replica(at, id, resident.allowance.unwrap_or_default());
        let state = match resident.tier() {
            Tier::Serving => State::Loading,
            Tier::Parked if holds_device => State::Parking,
            Tier::Parked => State::Fetching,
            Tier::Cached | Tier::Remote => State::Leaving { holds_device },
        };
        self.set_state(at, state);
        self.edit(at).sequence = 0;
    }

    fn observe(&mut self, at: At, resident: &Resident) {
        let replica = self.replica(at);
        let (id, state, staged) =
            (replica.model, replica.state, replica.is_staged.then_some(replica.allowance.version));
        if replica.usage != resident.usage {
            let replica = self.workers[at.slot].replicas.iter_mut().find(|it| it.placement == at.placement);
            replica.into_iter().for_each(|replica| replica.usage = resident.usage);
            let model = &mut self.models[id.0];
            model.rates = resident.usage.and_then(|usage| usage.rates).or(model.rates);
            self.todo.to_publish.insert(id);
            self.refit(id);
        }
        match (state, resident.phase()) {
            (State::Leaving { .. }, _) => {}
            (_, Phase::Failed) => {
                self.dismiss(at);
                match staged {
                    Some(_) => self.fail_update(id, staged, resident.failure.clone()),
                    None => self.fail(id, resident.failure.clone(), true),
                }
            }
            (State::Loading, Phase::Serving) => {
                let (now, replica) = (self.now, self.edit(at));
                let (wake, bytes) = (resident.wake.unwrap_or_default(), replica.allowance.weights_bytes);
                // A park that was called off is no wake.
                if std::mem::replace(&mut replica.was_off_device, false) {
                    replica.wake = Wake { start_seconds: replica.wake.start_seconds, ..wake };
                    self.learn_wake(id, wake.from(), f64::from(wake.fetch_seconds + wake.load_seconds), bytes);
                }
                let is_move = self.replica(at).replaces.is_some();
                self.set_state(at, State::Serving);
                self.change(id, |model| {
                    // Loading is not idling, so the idle clock starts here.
                    if !is_move {
                        model.last_active = now;
                    }
                    model.update.prove();
                    if model.reading == Reading::Done {
                        (model.failure, model.failures_in_a_row, model.deaths_while_loading) = (None, 0, 0);
                    }
                });
                self.take_over(at);
            }
            (State::Parking | State::Fetching, Phase::Parked) => {
                self.set_state(at, State::Parked);
                self.edit(at).was_off_device = true;
                self.refit(id);
                self.take_over(at);
            }
            _ => {}
        }
    }

    pub(super) fn record_exit(&mut self, id: WorkerId, cause: &str) {
        let (slot, Some(life)) = (id.slot, self.life_of(id)) else { return };
        while let Some(replica) = self.workers[slot].replicas.last() {
            let (at, model) = (self.workers[slot].at(replica), replica.model);
            let was_loading = replica.state == State::Loading || life == Life::Starting;
            let staging = (replica.is_staged && replica.state == State::Fetching).then_some(replica.allowance.version);
            self.drop_replica(at);
            self.models[model.0].deaths_while_loading += u32::from(was_loading);
            if staging.is_some() {
                self.fail_update(model, staging, format!("its worker ended while loading ({cause}); {DEATH_REMEDY}"));
            } else if self.models[model.0].deaths_while_loading >= MAX_LOAD_ATTEMPTS {
                let cause =
                    format!("its worker ended {MAX_LOAD_ATTEMPTS} times while loading ({cause}); {DEATH_REMEDY}");
                self.fail(model, cause, true);
            }
        }
        if life == Life::Starting {
            self.spares_at = Some(self.now + SPARE_BACKOFF * (1 << self.young_deaths_in_a_row.min(6)));
            self.young_deaths_in_a_row += 1;
        }
        self.workers.remove(slot);
        self.todo.room_changed = true;
    }
}
