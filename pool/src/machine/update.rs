//! How a model goes from one version to the next.
//!
//! Beside each replica that serves, the new version is first *staged* in host memory. Then the old ones
//! drain and the new ones wake: at once if both fit the device, and else while requests queue. Until the
//! new version has served, any failure leads back to the old.

use std::time::{Duration, Instant};

use rouse_api::rpc::Allowance;

use super::worker::At;
use super::{Action, Machine, Model, ModelId, State};

/// The pause before a failed update is tried again doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const MAX_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Stage {
    #[default]
    Idle,
    Reading,
    Staging(Allowance),
    PausedUntil(Instant),
}

#[derive(Debug, Default)]
pub struct Update {
    pub(super) stage: Stage,
    /// What to go back to, while the current version has not served.
    pub(super) former: Option<Allowance>,
    /// Why the latest spec is not in use.
    pub failure: Option<String>,
    failures_in_a_row: u32,
    /// A version that has failed to load. It is tried again only by staging, which holds up no request.
    rejected: Option<u64>,
}

impl Update {
    /// Whether a new version is being read or staged.
    pub fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::Reading | Stage::Staging(_))
    }

    pub(super) fn is_settled(&self) -> bool {
        self.stage == Stage::Idle
    }

    /// The current version is the latest.
    pub(super) fn settle(&mut self) {
        *self = Self { former: self.former, ..Self::default() };
    }

    /// The current version serves.
    pub(super) fn prove(&mut self) {
        self.former = None;
        if self.is_settled() {
            self.settle();
        }
    }

    fn pause(&mut self, now: Instant) {
        self.stage = Stage::PausedUntil(now + (FIRST_PAUSE * (1 << self.failures_in_a_row.min(16))).min(MAX_PAUSE));
        self.failures_in_a_row += 1;
    }
}

impl Model {
    /// The version that last served, or else the one that is to.
    pub fn proven(&self) -> Option<Allowance> {
        self.update.former.or(self.allowance)
    }

    fn use_version(&mut self, allowance: Allowance) -> Option<Allowance> {
        (self.rates, self.wake_seconds) = (None, [None; 3]);
        self.cached_on.clear();
        self.allowance.replace(allowance)
    }
}

impl Machine {
    /// Whether a replica of that version exists, or may yet be ordered.
    pub fn uses_version(&self, id: ModelId, version: u64) -> bool {
        let Model { allowance, update, .. } = &self.models[id.0];
        let next = if let Stage::Staging(next) = update.stage { Some(next) } else { None };
        let held = self.replicas(id).map(|(_, replica)| replica.allowance);
        [*allowance, update.former, next].into_iter().flatten().chain(held).any(|it| it.version == version)
    }

    pub(super) fn begin_update(&mut self, id: ModelId) {
        self.change(id, |model| {
            model.update.settle();
            model.update.stage = Stage::Reading;
        });
        self.actions.push(Action::Describe(id));
    }

    /// `version` is the one that did not load, if it came that far.
    pub(super) fn fail_update(&mut self, id: ModelId, version: Option<u64>, cause: String) {
        let now = self.now;
        self.change(id, |model| {
            model.load_failures += 1;
            (model.update.failure, model.update.rejected) = (Some(cause), version.or(model.update.rejected));
            // A reading that is under way is of a still newer spec.
            if version.is_none() || model.update.stage != Stage::Reading {
                model.update.pause(now);
            }
        });
    }

    /// Returns whether there was an earlier version to go back to.
    pub(super) fn fall_back(&mut self, id: ModelId, cause: &str) -> bool {
        let model = &mut self.models[id.0];
        let Some(former) = model.update.former.take() else { return false };
        model.deaths_while_loading = 0;
        let failed = model.use_version(former).map(|it| it.version);
        self.fail_update(id, failed, cause.to_owned());
        true
    }

    pub(super) fn step_update(&mut self, id: ModelId) {
        match self.models[id.0].update.stage {
            Stage::Idle | Stage::Reading => {}
            Stage::PausedUntil(time) if time > self.now => self.remind(id, time),
            Stage::PausedUntil(_) => {
                self.models[id.0].update.stage = Stage::Reading;
                self.actions.push(Action::Describe(id));
            }
            Stage::Staging(next) if self.models[id.0].serving > 0 => self.stage(id, next),
            Stage::Staging(next) if self.models[id.0].update.rejected == Some(next.version) => {
                let now = self.now;
                self.change(id, |model| model.update.pause(now));
            }
            Stage::Staging(next) => self.switch(id, next),
        }
    }

    fn staged(&self, id: ModelId) -> impl Iterator<Item = (At, State)> {
        let staged = self.replicas(id).filter(|(_, it)| it.is_staged && !it.is_leaving());
        staged.map(|(worker, replica)| (worker.at(replica), replica.state))
    }

    fn stage(&mut self, id: ModelId, next: Allowance) {
        let serving = self.replicas(id).filter(|(worker, it)| it.state == State::Serving && worker.is_open());
        let bare = serving.map(|(worker, _)| worker.id.slot).find(|slot| self.staged(id).all(|it| it.0.slot != *slot));
        if let Some(slot) = bare {
            let at = At { slot, placement: self.next_number() };
            self.add_replica(at, id, next);
            self.edit(at).is_staged = true;
            self.set_state(at, State::Fetching);
        } else if self.staged(id).next().is_some() && self.staged(id).all(|(_, state)| state == State::Parked) {
            self.switch(id, next);
        }
    }

    /// The old replicas are outdated from here on, and so are sent away.
    fn switch(&mut self, id: ModelId, next: Allowance) {
        self.change(id, |model| {
            let old = model.use_version(next);
            (model.update.stage, model.update.former) = (Stage::Idle, model.update.former.or(old));
        });
        for (at, _) in self.staged(id).collect::<Vec<_>>() {
            self.edit(at).is_staged = false;
            if self.models[id.0].requests == 0 && self.workers[at.slot].parked_bytes() > self.fleet.host_bytes {
                self.dismiss(at);
            }
        }
    }
}
