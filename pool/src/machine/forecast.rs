//! What the pool expects: how long a wake or a request takes, and how much a model will be asked for.

use std::time::{Duration, Instant};

use rouse_api::rpc::{Rates, Tier};

use super::{Machine, ModelId, seconds};

/// The autoscaler's windows, as the time constants of moving averages.
pub const STABLE_WINDOW: Duration = Duration::from_secs(60);
const PANIC_WINDOW: Duration = Duration::from_secs(6);
/// How far back arrivals tell how likely a model is to be asked for again.
const ARRIVAL_WINDOW: Duration = Duration::from_secs(1800);
/// A model is at risk of being missed for about this long.
const HORIZON: Duration = Duration::from_secs(120);
/// A client that sends one request after another pauses for less than this.
const MIN_GRACE: Duration = Duration::from_millis(100);
/// A busy replica serves this many times as long as its wake took, so swapping takes little of a device.
const RESIDENCY_PER_WAKE: f64 = 4.0;
/// One whose callers run tools stays this many times as long, so that several of their turns fit.
const LOOP_RESIDENCIES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speeds {
    /// Bytes per second onto the device: from host memory, the node's disk, and the source.
    pub host: f64,
    pub disk: f64,
    pub source: f64,
    pub worker_start: Duration,
}

impl Speeds {
    /// What is assumed of child processes that compute on the CPU. Parked weights are only mapped again.
    pub const OF_A_CPU: Self = Self { host: 100e9, disk: 3e9, source: 1e9, worker_start: Duration::from_millis(20) };

    /// On a worker that is running.
    pub fn load_seconds(&self, from: Tier, bytes: u64) -> f64 {
        bytes as f64
            / match from {
                Tier::Serving => f64::INFINITY,
                Tier::Parked => self.host,
                Tier::Cached => self.disk,
                Tier::Remote => self.source,
            }
    }
}

/// Moving averages of one model's demand.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    at: Instant,
    /// Requests queued or running, over each window.
    pub stable: f64,
    pub panic: f64,
    /// The share of the time in which it had any.
    pub busy: f64,
    arrivals_per_second: f64,
}

impl Activity {
    pub fn new(at: Instant) -> Self {
        Self { at, stable: 0.0, panic: 0.0, busy: 0.0, arrivals_per_second: 0.0 }
    }

    /// As it is at `now`, with `requests` all the while since.
    pub fn after(&self, now: Instant, requests: u32) -> Self {
        if now <= self.at {
            return *self;
        }
        let elapsed = (now - self.at).as_secs_f64();
        let kept = |window: Duration| (-elapsed / window.as_secs_f64()).exp();
        let blend = |old: f64, new: u32, kept: f64| f64::from(new) + (old - f64::from(new)) * kept;
        let stable = kept(STABLE_WINDOW);
        Self {
            at: now,
            stable: blend(self.stable, requests, stable),
            panic: blend(self.panic, requests, kept(PANIC_WINDOW)),
            busy: blend(self.busy, requests.min(1), stable),
            arrivals_per_second: self.arrivals_per_second * kept(ARRIVAL_WINDOW),
        }
    }

    pub fn count_arrivals(&mut self, count: u64) {
        self.arrivals_per_second += count as f64 / ARRIVAL_WINDOW.as_secs_f64();
    }
}

impl Machine {
    /// How long a request that came now would wait for the model, if a worker had room.
    pub fn wake_seconds(&self, id: ModelId) -> f64 {
        let tier = self.tier(id);
        let needs_worker = tier < Tier::Parked && self.workers.live.is_empty();
        self.load_seconds(id, tier) + if needs_worker { self.fleet.speeds.worker_start.as_secs_f64() } else { 0.0 }
    }

    /// As this model has been measured, or else at the speeds that the latest wakes of any have shown.
    pub(super) fn load_seconds(&self, id: ModelId, from: Tier) -> f64 {
        let model = &self.models[id.0];
        let assumed = || self.fleet.speeds.load_seconds(from, model.allowance.map_or(0, |it| it.weights_bytes));
        model.wake_seconds.get(from as usize).copied().flatten().unwrap_or_else(assumed)
    }

    pub(super) fn learn_wake(&mut self, id: ModelId, from: Tier, took: f64, bytes: u64) {
        let Speeds { host, disk, source, .. } = &mut self.fleet.speeds;
        let speed = match from {
            Tier::Parked => host,
            Tier::Cached => disk,
            Tier::Remote => source,
            Tier::Serving => return,
        };
        if took > 0.0 && bytes > 0 {
            // By time, so that a small model, whose wake is all overhead, moves it little.
            let weight = took / (took + 4.0);
            *speed += (bytes as f64 / took - *speed) * weight;
            let known = &mut self.models[id.0].wake_seconds[from as usize];
            *known = Some(known.unwrap_or(took).midpoint(took));
        }
    }

    /// How long `replicas` of the model take over `requests`, with a device each.
    pub(super) fn request_seconds(&self, id: ModelId, requests: u32, replicas: u32) -> f64 {
        let model = &self.models[id.0];
        model.rates.unwrap_or(Rates::UNMEASURED).seconds_for(requests, replicas, model.spec.max_batch.get())
    }

    /// The seconds of waiting that it is expected to cost if the model falls to `tier`.
    pub(super) fn loss(&self, id: ModelId, tier: Tier) -> f64 {
        let model = &self.models[id.0];
        let arrivals = model.activity(self.now).arrivals_per_second * HORIZON.as_secs_f64();
        let chance = if model.expected_requests(self.now) > 0 { 1.0 } else { 1.0 - (-arrivals).exp() };
        chance * self.load_seconds(id, tier)
    }

    /// The seconds that it has lately spent in line. Each turn on a shared device may be nearer than a new
    /// worker, but once they add up to more, taking turns has been the worse choice.
    pub(super) fn recent_waiting(&self, id: ModelId) -> f64 {
        let (seconds, at) = self.models[id.0].waited;
        seconds * (-(self.now - at).as_secs_f64() / HORIZON.as_secs_f64()).exp()
    }

    /// How long an idle replica is left alone: as long as it would take to bring it back.
    pub(super) fn grace(&self, id: ModelId) -> Duration {
        seconds(self.load_seconds(id, self.fallback(id))).max(MIN_GRACE).min(self.fleet.min_residency)
    }

    /// How long a busy one is.
    pub(super) fn residency(&self, id: ModelId) -> Duration {
        seconds(RESIDENCY_PER_WAKE * self.load_seconds(id, self.fallback(id))).max(self.fleet.min_residency)
    }

    /// When one that has served from `since` on must give way at the latest.
    pub(super) fn turn_end(&self, id: ModelId, since: Instant) -> Instant {
        let (model, usual) = (&self.models[id.0], self.residency(id));
        let tool_wait = || Duration::from_millis(model.spec.handling.tool_wait_ms);
        let in_loop = model.was_awaited_after(since).then(|| (LOOP_RESIDENCIES * usual).min(tool_wait()));
        since + usual.max(in_loop.unwrap_or_default())
    }

    /// The tier to which the model is evicted.
    pub(super) fn fallback(&self, id: ModelId) -> Tier {
        let can_park = self.models[id.0].allowance.is_some_and(|it| it.host_bytes <= self.fleet.host_bytes);
        if can_park { Tier::Parked } else { Tier::Cached }
    }

    /// The models that a worker is expected to be stepping at any moment. Above 1, they slow each other.
    pub(super) fn load(&self, slot: usize) -> f64 {
        self.workers[slot].active().map(|replica| self.busy(replica.model)).sum()
    }

    pub(super) fn busy(&self, id: ModelId) -> f64 {
        self.models[id.0].activity(self.now).busy
    }
}
