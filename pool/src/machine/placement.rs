//! Where a model wakes, and who makes room for it.
//!
//! Each worker makes an offer, priced in the seconds of waiting that it is expected to cause, now and
//! later, to this model and others. Models that find no room wait in line, by priority and then by
//! age. The first in line holds the worker that will have room soonest, so none is passed for ever. A tenant has one place
//! in that line at a time, and its other models come behind everybody's.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use rouse_api::rpc::Tier;

use super::worker::{At, Life, Worker};
use super::{Machine, ModelId, Reach, Replica, State, no_later_than, seconds};

/// Beyond this load, a model goes to another worker if one can be had.
pub const CROWDED: f64 = 1.25;
/// Workers that are asked for an offer, besides those that have the model. A sample keeps the cost of
/// a wake the same in any fleet.
const SAMPLE: usize = 24;
/// Of the nodes whose disks hold a model, the latest that are tried.
const CACHES: usize = 8;
/// Models in line that may hold a worker. Those behind them wait to move up.
const MAX_HOLDS: usize = 8;
/// A model that holds a worker looks for a better one at every change, but in a large fleet, where
/// something always changes, only once in this time for each sample of workers.
const REVIEW_PER_SAMPLE: Duration = Duration::from_millis(20);
/// Between equal offers the fuller worker wins by up to this, so that the emptier ones can run dry.
const PACKING_SECONDS: f64 = 0.01;

/// The least that is expected of anything that has yet to happen.
const SOON: Duration = Duration::from_millis(100);

/// With whether it yields.
pub type Turn = (Reverse<i32>, bool, Instant, ModelId);

struct Offer {
    slot: usize,
    from: Tier,
    victims: Vec<At>,
    /// When the last of the victims may be evicted.
    ready_at: Instant,
    /// Whether it takes a device from a model that has requests, or awaits one.
    is_harsh: bool,
    is_crowded: bool,
    cost: f64,
}

pub(super) struct Victim {
    pub at: At,
    bytes: u64,
    pub ready_at: Instant,
    is_harsh: bool,
    cost: f64,
}

enum Choice {
    Take(Offer),
    /// A worker that is empty, or a free slot.
    Fresh(usize),
    Wait(Offer),
}

impl Machine {
    pub(super) fn join_queue(&mut self, id: ModelId) {
        let yields = self.models[id.0].yields();
        if self.models[id.0].turn.is_some_and(|turn| turn.1 != yields) {
            self.leave_queue(id);
            self.models[id.0].waiting_since.take_if(|_| !yields);
        }
        let model = &mut self.models[id.0];
        if model.turn.is_none() {
            let since = *model.waiting_since.get_or_insert(self.now);
            self.queue.insert(*model.turn.insert((Reverse(model.spec.priority), yields, since, id)));
            self.is_contested = true;
            self.todo.to_publish.insert(id);
            self.todo.room_changed = true;
        }
    }

    pub(super) fn leave_queue(&mut self, id: ModelId) {
        if let Some(turn) = self.models[id.0].turn.take() {
            let waited = self.recent_waiting(id) + (self.now - turn.2).as_secs_f64();
            (self.models[id.0].hold, self.models[id.0].waited) = (None, (waited, self.now));
            self.queue.remove(&turn);
            self.todo.to_publish.insert(id);
            self.todo.room_changed = true;
        }
    }

    /// The workers that have the model are the first to be asked for an offer.
    pub(crate) fn prefetch_wake(&self, id: ModelId) {
        self.models[id.0].replicas.iter().for_each(|at| self.workers[at.slot].prefetch_replicas());
    }

    /// Places the first model in line that can be placed. That changes the room, and so brings it here again.
    pub(super) fn place_waiting(&mut self) {
        let (mut held, mut turn) = (Vec::new(), self.queue.first().copied());
        self.homeless.clear();
        while let Some(current @ (.., id)) = turn.filter(|_| held.len() < MAX_HOLDS) {
            turn = self.queue.range(current..).nth(1).copied();
            let stands = |(slot, until): &(usize, Instant)| *until > self.now && !held.contains(slot);
            if let Some((slot, until)) = self.models[id.0].hold.filter(stands) {
                no_later_than(&mut self.retry_at, until);
                held.push(slot);
                continue;
            }
            match self.choose(id, &held, false) {
                Some(Choice::Wait(offer)) => {
                    let review_at = self.now + REVIEW_PER_SAMPLE * (self.workers.live.len() / SAMPLE) as u32;
                    self.models[id.0].hold = Some((offer.slot, offer.ready_at.min(review_at)));
                    no_later_than(&mut self.retry_at, offer.ready_at);
                    held.push(offer.slot);
                }
                Some(choice) => {
                    self.leave_queue(id);
                    self.act(id, choice);
                    return;
                }
                None => self.homeless.extend((held.is_empty() && self.models[id.0].serving == 0).then_some(id)),
            }
        }
        self.is_contested = !held.is_empty();
    }

    /// Adds a replica where that harms nobody, if there is such a place and nobody in line could use it.
    pub(super) fn place_gently(&mut self, id: ModelId) -> Option<At> {
        let choice = if !self.is_contested && self.workers.unheard == 0 { self.choose(id, &[], true) } else { None };
        self.act(id, choice?)
    }

    fn act(&mut self, id: ModelId, choice: Choice) -> Option<At> {
        match choice {
            Choice::Take(Offer { slot, victims, .. }) => {
                // The claim comes first, since it frees the host memory that the victims will park in.
                let at = self.claim(id, slot);
                victims.into_iter().for_each(|victim| self.retire(victim));
                at
            }
            Choice::Fresh(slot) => {
                if self.workers.free_slots.contains(&slot) {
                    self.start_worker(slot);
                }
                self.claim(id, slot)
            }
            Choice::Wait(_) => None,
        }
    }

    /// Promises the model room on a worker.
    pub(super) fn claim(&mut self, id: ModelId, slot: usize) -> Option<At> {
        let (worker, allowance) = (&self.workers[slot], self.models[id.0].allowance?);
        let parked = worker.replica_of(id).map(|replica| worker.at(replica));
        let number = self.next_number();
        let at = parked.unwrap_or(At { slot, placement: number });
        if parked.is_none() {
            self.add_replica(at, id, allowance);
        }
        let (now, replica) = (self.now, self.edit(at));
        (replica.claim, replica.replaces) = (Some((number, now)), None);
        self.workers[slot].is_closing = false;
        Some(at)
    }

    fn choose(&mut self, id: ModelId, held: &[usize], is_gentle: bool) -> Option<Choice> {
        let (now, model, workers) = (self.now, &self.models[id.0], &self.workers);
        let best_of = |slots: &mut dyn Iterator<Item = usize>| {
            let offers = slots.filter(|slot| !held.contains(slot)).filter_map(|slot| self.offer(id, slot));
            let offers = offers.filter(|it| !is_gentle || it.ready_at <= now && !it.is_harsh && !it.is_crowded);
            offers.min_by(|a, b| a.cost.total_cmp(&b.cost))
        };
        let is_easy = |it: &Offer| it.ready_at <= now && !it.is_harsh && (!it.is_crowded || it.from == Tier::Parked);
        let homes = || model.replicas.iter().map(|at| at.slot);
        if let Some(offer) = best_of(&mut homes()).filter(is_easy) {
            return Some(Choice::Take(offer));
        }

        let per_node = self.fleet.workers_per_node;
        let near_cache = || {
            model.cached_on.iter().rev().take(CACHES).map(|node| node * per_node..(node + 1).saturating_mul(per_node))
        };
        let cached = near_cache().flat_map(|slots| workers.live.range(slots)).take(SAMPLE);
        let nearest = best_of(&mut homes().chain(cached.copied()));
        if nearest.as_ref().is_some_and(is_easy) {
            return nearest.map(Choice::Take);
        }

        let sample = || workers.live.range(workers.cursor..).chain(workers.live.range(..workers.cursor));
        let cursor = sample().nth(SAMPLE).copied().unwrap_or_default();
        let sampled = best_of(&mut sample().take(SAMPLE).copied());
        let mut best = nearest.into_iter().chain(sampled).min_by(|a, b| a.cost.total_cmp(&b.cost));

        let free = near_cache().find_map(|slots| workers.free_slots.range(slots).next()).or(workers.free_slots.first());
        let fresh = workers.empty.first().or(free.filter(|_| self.may_start_worker())).copied();
        let is_worker_missed = fresh.is_none() && !best.as_ref().is_some_and(is_easy);
        if best.is_none() && fresh.is_none() && !is_gentle {
            best = best_of(&mut sample().skip(SAMPLE).copied());
        }
        let fresh_cost = |slot: usize| self.start_seconds(slot) + self.load_seconds(id, self.tier_on_node(id, slot));
        let choice = match (best, fresh) {
            (Some(offer), _) if is_easy(&offer) => Some(Choice::Take(offer)),
            (offer, Some(slot))
                if offer.as_ref().is_none_or(|it| {
                    it.from < Tier::Parked || fresh_cost(slot) < it.cost + self.recent_waiting(id)
                }) =>
            {
                Some(Choice::Fresh(slot))
            }
            (offer, _) => offer.map(|it| if it.ready_at <= now { Choice::Take(it) } else { Choice::Wait(it) }),
        };
        self.workers.cursor = cursor;
        if is_worker_missed {
            self.want_stalled();
        }
        choice
    }

    fn tier_on_node(&self, id: ModelId, slot: usize) -> Tier {
        let is_cached = self.models[id.0].is_cached_on(slot / self.fleet.workers_per_node);
        if is_cached { Tier::Cached } else { Tier::Remote }
    }

    /// Until a worker is ready in that slot.
    fn start_seconds(&self, slot: usize) -> f64 {
        let start = self.fleet.speeds.worker_start;
        match &self.workers.by_slot[slot] {
            Some(worker) if worker.life == Life::Ready => 0.0,
            Some(worker) => start.saturating_sub(self.now - worker.started).as_secs_f64(),
            None => start.as_secs_f64(),
        }
    }

    /// Of a worker that holds something. `None` if it can never make room, as things stand.
    fn offer(&self, id: ModelId, slot: usize) -> Option<Offer> {
        let (model, worker) = (&self.models[id.0], &self.workers[slot]);
        let from = match worker.replica_of(id) {
            _ if !worker.is_open() => return None,
            Some(replica) if replica.is_active() => return None,
            Some(replica) if replica.state != State::Fetching => Tier::Parked,
            None if worker.is_closing || worker.replicas.is_empty() => return None,
            _ => self.tier_on_node(id, slot),
        };
        let (allowance, promised) = (model.allowance?, worker.promised_bytes());
        // One that is still draining may be larger than its plan.
        let bytes = worker.replica_of(id).map_or_else(|| self.bytes_for(id, &allowance, None), |replica| replica.bytes);
        let missing = (promised + bytes).saturating_sub(self.fleet.device_bytes);
        let victims = self.victims(slot, id, missing)?;
        let ready_at = victims.iter().map(|victim| victim.ready_at).fold(self.now, Instant::max);

        let relief: f64 = victims.iter().map(|victim| self.busy(self.replica(victim.at).model)).sum();
        let (others, own) = (self.load(slot) - relief, self.busy(id));
        let slowing = (others + own - 1.0).clamp(0.0, others.max(0.0)) * self.request_seconds(id, 1, 1);
        // Once all that it holds outgrows it, each newcomer costs some model its place.
        let staying = || worker.replicas.iter().filter(|it| !it.is_leaving()).map(|it| it.allowance.host_bytes);
        let is_brimming =
            from < Tier::Parked && staying().sum::<u64>() + allowance.host_bytes > self.fleet.host_bytes + promised;
        let parked = worker.replicas.iter().filter(|it| is_brimming && it.is_resting());
        let displacing = parked.map(|it| self.loss(it.model, Tier::Cached)).min_by(f64::total_cmp).unwrap_or_default();
        let emptiness =
            1.0 - staying().sum::<u64>() as f64 / (self.fleet.host_bytes as f64 + self.fleet.device_bytes as f64);
        let waiting = (ready_at - self.now).as_secs_f64() + self.start_seconds(slot) + self.load_seconds(id, from);
        Some(Offer {
            slot,
            from,
            ready_at,
            is_harsh: victims.iter().any(|victim| victim.is_harsh),
            is_crowded: others + own > CROWDED && others > CROWDED - 1.0,
            cost: waiting
                + victims.iter().map(|it| it.cost).sum::<f64>()
                + slowing
                + displacing
                + PACKING_SECONDS * emptiness,
            victims: victims.into_iter().map(|victim| victim.at).collect(),
        })
    }

    /// All who may ever make room for `id` on a worker: those who are ready first, and then the cheapest to lose.
    pub(super) fn candidates(&self, slot: usize, id: ModelId) -> Vec<Victim> {
        let worker = &self.workers[slot];
        worker.active().for_each(|replica| self.models[replica.model.0].prefetch(Reach::Eviction));
        let may_go = |replica: &&Replica| {
            let spec = &self.models[replica.model.0].spec;
            let active = self.replicas(replica.model).filter(|(_, it)| it.is_active() && it.replaces.is_none());
            replica.model != id
                && spec.priority <= self.models[id.0].spec.priority
                && (replica.replaces.is_some() || active.count() > spec.scaling.min_replicas as usize)
        };
        let mut all: Vec<Victim> = worker.active().filter(may_go).map(|it| self.as_victim(worker.at(it), it)).collect();
        all.sort_by(|a, b| a.ready_at.cmp(&b.ready_at).then(a.cost.total_cmp(&b.cost)));
        all
    }

    /// If the whole worker may give way now to a model of that priority: the seconds of waiting that it would cause.
    /// Those for which `is_beside` holds may have to go with it.
    pub fn cost_of_ending(&self, worker: &Worker, priority: i32, is_beside: impl Fn(&Worker) -> bool) -> Option<f64> {
        let of_replica = |replica: &Replica| {
            let (id, spec) = (replica.model, &self.models[replica.model.0].spec);
            if !replica.is_active() {
                return Some(self.loss(id, Tier::Cached));
            }
            let victim = self.as_victim(worker.at(replica), replica);
            let mut hosts: Vec<&Worker> = self.replicas(id).filter(|(_, it)| it.is_active()).map(|it| it.0).collect();
            hosts.sort_by_key(|host| is_beside(host));
            let is_spare = hosts.iter().take(spec.scaling.min_replicas as usize).all(|host| host.id != worker.id);
            (spec.priority <= priority && is_spare && victim.ready_at <= self.now).then_some(victim.cost)
        };
        worker.replicas.iter().filter(|it| !it.is_leaving()).map(of_replica).sum()
    }

    fn victims(&self, slot: usize, id: ModelId, missing: u64) -> Option<Vec<Victim>> {
        let (mut victims, mut freed) = (Vec::new(), 0);
        let mut candidates = if missing > 0 { self.candidates(slot, id) } else { Vec::new() }.into_iter();
        while freed < missing {
            let victim = candidates.next()?;
            freed += victim.bytes;
            victims.push(victim);
        }
        // A large one that came last may make the small ones before it needless.
        victims.retain(|victim| {
            let is_needed = freed - victim.bytes < missing;
            freed -= if is_needed { 0 } else { victim.bytes };
            is_needed
        });
        Some(victims)
    }

    fn as_victim(&self, at: At, replica: &Replica) -> Victim {
        let (id, now) = (replica.model, self.now);
        let model = &self.models[id.0];
        let ready_at = match replica.state {
            _ if self.workers[at.slot].is_making_room && replica.growth() > 0 => now + self.residency(id).max(SOON),
            State::Serving if model.requests > 0 => self.turn_end(id, replica.since),
            State::Serving => {
                let idle_at = (model.last_active + self.grace(id)).max(model.awaited_until(now).unwrap_or(now));
                idle_at.min(self.turn_end(id, replica.since))
            }
            // It must first serve. Its report brings the line here again, so this need only lie ahead.
            _ => now + seconds(self.load_seconds(id, self.tier(id).min(Tier::Parked))) + self.residency(id).max(SOON),
        };
        let requests = model.expected_requests(now);
        let is_harsh = requests > 0 || replica.state != State::Serving;
        let draining = if is_harsh { self.request_seconds(id, requests, model.serving) } else { 0.0 };
        // The last replica of a busy model must then find room itself, and its requests wait for that.
        let loss = if model.serving > 1 { 0.0 } else { self.loss(id, self.fallback(id)) + draining };
        Victim { at, bytes: replica.bytes, ready_at: ready_at.max(now), is_harsh, cost: draining + loss }
    }
}
