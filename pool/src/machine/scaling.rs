//! How many replicas a model should have, and when an idle one is parked or released.

use std::time::Duration;

use rouse_api::Scaling;
use rouse_api::rpc::Tier;

use super::forecast::STABLE_WINDOW;
use super::model::Reading;
use super::update::Stage;
use super::worker::{At, Life, Worker};
use super::{Action, Machine, ModelId, Replica, State, later};

/// A request waits out a pause this short. In a longer one it is failed at once, with the last cause.
const BACKOFF_PATIENCE: Duration = Duration::from_secs(2);
/// Files that could not be read are tried again unasked, so that a model which is mended says so. The
/// pause is then longer by this.
const UNASKED_PAUSE: Duration = Duration::from_secs(15);
/// How often a model whose replicas may have to change in number is looked at.
const SCALING_PERIOD: Duration = Duration::from_secs(1);
/// A burst is this many times the concurrency that the replicas are meant for.
const PANIC_FACTOR: f64 = 2.0;
/// A replica is taken away only once the others would be this far below their target.
const SHRINK_FACTOR: f64 = 0.7;

impl Machine {
    pub(super) fn step_model(&mut self, id: ModelId) {
        self.models[id.0].calm_up_to = None;
        let model = &self.models[id.0];
        let is_outdated = |replica: &Replica| match model.allowance {
            _ if replica.is_staged => model.update.stage != Stage::Staging(replica.allowance),
            Some(allowance) => allowance.version != replica.allowance.version,
            // After a failure, nothing more is started.
            None => !model.is_defined || replica.state == State::Planned,
        };
        let outdated = self.replicas(id).find(|(_, replica)| !replica.is_leaving() && is_outdated(replica));
        if let Some(at) = outdated.map(|(worker, replica)| worker.at(replica)) {
            return self.dismiss(at);
        }
        if !model.is_defined {
            return self.leave_queue(id);
        }
        if !model.update.is_settled() {
            let before = model.allowance;
            self.step_update(id);
            // Its next step begins with the replicas that are now outdated.
            if self.models[id.0].allowance != before {
                return;
            }
        }
        let is_wanted = self.read_if_due(id);

        let active = self.replicas(id).filter(|(_, replica)| self.counts(replica)).count() as u32;
        let (needed, desired) = self.desired(id, is_wanted, active);
        let model = &mut self.models[id.0];
        if model.serving >= needed {
            model.waiting_since = None;
        }
        let may_wake = model.reading == Reading::Done && model.allowance.is_some();
        if may_wake && active < needed {
            self.join_queue(id);
        } else {
            self.leave_queue(id);
            if may_wake && active < desired {
                self.grow(id);
            } else if active > desired {
                self.shrink(id, desired);
            }
        }
        self.release_parked(id, active);
        if active == 1 && desired == 1 {
            self.note_calm(id);
        }
    }

    /// A replica that is to take over from another is not one more.
    fn counts(&self, replica: &Replica) -> bool {
        replica.is_active() && replica.replaces.and_then(|old| self.find(old)).is_none_or(|old| !old.is_active())
    }

    /// Most requests come to a model that has one replica and needs no other, and cost no more than their count.
    fn note_calm(&mut self, id: ModelId) {
        let (now, model) = (self.now, &mut self.models[id.0]);
        let Scaling { target_concurrency, park_after, release_after, .. } = model.spec.scaling;
        let idle_time = park_after.min(release_after);
        let is_steady =
            model.serving == 1 && model.reading == Reading::Done && model.panic_until.is_none_or(|time| time <= now);
        if is_steady && idle_time >= SCALING_PERIOD && model.requests <= target_concurrency.get() {
            model.calm_up_to = Some(target_concurrency);
            self.remind(id, later(now, idle_time));
        }
    }

    /// Returns whether a request waits for a replica.
    fn read_if_due(&mut self, id: ModelId) -> bool {
        let (now, model) = (self.now, &mut self.models[id.0]);
        let (is_wanted, is_asked_about) = model.fresh_demand();
        let has_waiters = is_wanted || is_asked_about;
        let is_needed = has_waiters || model.spec.scaling.min_replicas > 0;
        if model.reading == Reading::Due && (is_needed || !model.has_failed_to_load) {
            let pause = if is_needed { Duration::ZERO } else { UNASKED_PAUSE };
            match model.retry_at.map(|time| time + pause).filter(|time| *time > now) {
                None => {
                    model.reading = Reading::UnderWay;
                    self.actions.push(Action::Describe(id));
                }
                Some(time) if has_waiters && model.serving == 0 && time > now + BACKOFF_PATIENCE => {
                    self.change(id, |model| model.failures += 1);
                }
                Some(time) => self.remind(id, time),
            }
        }
        is_wanted
    }

    /// The replicas that it cannot do without, and those that it should have.
    fn desired(&mut self, id: ModelId, is_wanted: bool, active: u32) -> (u32, u32) {
        let model = &self.models[id.0];
        let Scaling { min_replicas, max_replicas, park_after, release_after, .. } = model.spec.scaling;
        let limit = max_replicas.get().min(self.fleet.max_workers.max(1).try_into().unwrap_or(u32::MAX));
        let needed = min_replicas.max(is_wanted.into()).min(limit);
        let idle_at = later(model.last_active, park_after.min(release_after));
        if model.serving == 0 || model.requests == 0 && (idle_at <= self.now || model.is_told_to_park()) {
            return (needed, needed);
        }
        if model.requests == 0 {
            self.remind(id, idle_at);
        }
        (needed, self.autoscale(id, active.max(1), limit).clamp(needed.max(1), limit))
    }

    fn autoscale(&mut self, id: ModelId, active: u32, limit: u32) -> u32 {
        let (now, model) = (self.now, &mut self.models[id.0]);
        let (activity, requests) = (model.activity(now), model.requests);
        let target = f64::from(model.spec.scaling.target_concurrency.get());
        if activity.panic >= PANIC_FACTOR * target * f64::from(model.serving) {
            model.panic_until = Some(now + STABLE_WINDOW);
        }
        let is_panicking = model.panic_until.is_some_and(|time| time > now);
        if active > model.spec.scaling.min_replicas.max(1)
            || active < limit && f64::from(requests) > target * f64::from(active)
        {
            self.remind(id, now + SCALING_PERIOD);
        }
        let replicas = |concurrency: f64| (concurrency / target).ceil() as u32;
        let steady = replicas(activity.stable).max(active.min(replicas(activity.stable / SHRINK_FACTOR)));
        if !is_panicking {
            return steady;
        }
        // For a burst, another replica is of use only if it is there before the burst is over.
        let is_parked = self.replicas(id).any(|(_, replica)| replica.is_resting());
        let from = if is_parked {
            Tier::Parked
        } else if self.models[id.0].cached_on.is_empty() {
            Tier::Remote
        } else {
            Tier::Cached
        };
        let is_worth_waking = self.load_seconds(id, from) < self.request_seconds(id, requests, active);
        steady.max(active).max(if is_worth_waking { replicas(activity.panic) } else { 0 })
    }

    /// A further replica is a luxury: it waits in no line, and takes only room that is easily had.
    fn grow(&mut self, id: ModelId) {
        let (now, model) = (self.now, &mut self.models[id.0]);
        if model.grow_at.is_none_or(|time| time <= now) {
            model.grow_at = Some(now + SCALING_PERIOD);
            if self.place_gently(id).is_some() {
                self.models[id.0].grow_at = None;
            }
        }
        self.remind(id, now + SCALING_PERIOD);
    }

    /// Takes one replica away: one that has not started if there is any, and else the least used.
    /// Loading is not idling, so a load is never called off. Nor is the start of a worker for a model's
    /// only replica: a client that gives up before then would never see it wake, however often it tried.
    fn shrink(&mut self, id: ModelId, desired: u32) {
        let has_enough = self.models[id.0].serving > desired;
        let is_first_wake = |worker: &Worker| worker.life == Life::Starting && self.models[id.0].serving == 0;
        let surplus = self.replicas(id).filter(|(worker, it)| {
            it.claim.is_some() && !is_first_wake(worker) || has_enough && it.state == State::Serving
        });
        let least_used = surplus.filter(|(_, it)| self.counts(it)).min_by_key(|(worker, it)| {
            (it.claim.is_none(), it.usage.map_or(0, |usage| usage.requests), worker.replicas.len())
        });
        if let Some(at) = least_used.map(|(worker, replica)| worker.at(replica)) {
            self.retire(at);
        }
    }

    /// Takes a replica off the device, or calls off its claim: to host memory if it is worth the room.
    pub(super) fn retire(&mut self, at: At) {
        let replica = self.replica(at);
        let model = &self.models[replica.model.0];
        let is_expired = model.requests == 0 && later(model.last_active, model.spec.scaling.release_after) <= self.now;
        let displaced = if is_expired || replica.state == State::Planned { None } else { self.room_to_park(at) };
        let Some(displaced) = displaced else { return self.dismiss(at) };
        displaced.into_iter().for_each(|other| self.dismiss(other));
        let replica = self.edit(at);
        (replica.claim, replica.replaces) = (None, None);
        if replica.state == State::Serving {
            self.set_state(at, State::Parking);
        }
    }

    /// The parked replicas that must leave for this one, unless they would be missed more.
    fn room_to_park(&self, at: At) -> Option<Vec<At>> {
        let (worker, replica) = (&self.workers[at.slot], self.replica(at));
        let needed = worker.parked_bytes() + replica.allowance.host_bytes;
        let Some(mut missing) = needed.checked_sub(self.fleet.host_bytes) else { return Some(Vec::new()) };
        let worth = |it: &Replica| {
            let is_last = !self
                .replicas(it.model)
                .any(|(_, other)| other.placement != it.placement && other.tier >= Tier::Parked);
            (self.models[it.model.0].spec.priority, if is_last { self.loss(it.model, Tier::Cached) } else { 0.0 })
        };
        let (priority, mut budget) = worth(replica);
        let others = worker.replicas.iter().filter(|it| it.is_resting()).map(|it| (worth(it), it));
        let mut others: Vec<_> = others.filter(|((other, _), _)| *other <= priority).collect();
        others.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let mut displaced = Vec::new();
        for ((other_priority, loss), other) in others {
            if missing == 0 {
                break;
            }
            budget -= if other_priority == priority { loss } else { 0.0 };
            missing = missing.saturating_sub(other.allowance.host_bytes);
            displaced.push(worker.at(other));
        }
        (missing == 0 && budget >= 0.0).then_some(displaced)
    }

    /// A parked replica leaves once its model has been idle for `releaseAfter`, or once others have
    /// done its work for that long.
    fn release_parked(&mut self, id: ModelId, active: u32) {
        let model = &self.models[id.0];
        if active == 0 && model.requests > 0 {
            return;
        }
        let parked = self.replicas(id).filter(|(_, it)| it.is_resting() && it.state == State::Parked);
        let unused_since = |replica: &Replica| if active > 0 { replica.since } else { model.last_active };
        let due = parked.map(|(worker, it)| (later(unused_since(it), model.spec.scaling.release_after), worker.at(it)));
        match due.min_by_key(|(time, _)| *time) {
            Some((time, at)) if time <= self.now => self.dismiss(at),
            Some((time, _)) => self.remind(id, time),
            None => {}
        }
    }
}
