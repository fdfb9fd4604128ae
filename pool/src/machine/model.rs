//! What the pool knows of one model.

use std::mem::offset_of;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use rouse_api::rpc::{Allowance, ModelDemand, Rates};
use rouse_api::{ModelName, ModelSpec};
use smallvec::SmallVec;

use super::forecast::Activity;
use super::placement::Turn;
use super::prefetch::prefetch_start;
use super::update::Update;
use super::worker::At;
use super::{GatewayId, later};

/// Whether its files must be read before it can wake.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reading {
    Done,
    Due,
    UnderWay,
}

/// One gateway's demand for a model.
#[derive(Clone, Copy, Debug)]
struct Asked {
    gateway: GatewayId,
    requests: u32,
    describing: u32,
    queued_total: u64,
    failures_seen: u64,
    yields: bool,
    awaits: bool,
    parks: bool,
}

/// What a model is about to be read for. Each takes in more of its fields than the one before.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Demand,
    Grace,
    Eviction,
}

/// The fields are in the order of [`Reach`], so that what is read together lies in few cache lines.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Model {
    demand: SmallVec<[Asked; 1]>,
    pub(super) activity: Activity,
    pub(super) last_active: Instant,
    /// Queued or running, at all gateways.
    pub(super) requests: u32,
    /// How many of its replicas serve.
    pub(super) serving: u32,
    /// While it has no more requests than this, a change in their number decides nothing before its timer.
    pub(super) calm_up_to: Option<NonZeroU32>,
    /// False once it is removed, and for a name that only a worker has told of.
    pub is_defined: bool,

    /// Absent until its files have been read, and again after a failure.
    pub allowance: Option<Allowance>,
    /// Measured, by the tier that the wake began in.
    pub(super) wake_seconds: [Option<f64>; 3],

    pub(super) replicas: SmallVec<[At; 2]>,
    /// The latest that any gateway has said.
    awaited_until: Instant,
    pub rates: Option<Rates>,
    pub spec: ModelSpec,

    /// Rises each time that its waiters are to be failed.
    pub failures: u64,
    pub load_failures: u64,
    /// The cause of the last failure, until the model next serves.
    pub failure: Option<String>,
    /// Whether that was a load, so that only another can show the cause to be gone.
    pub has_failed_to_load: bool,
    pub update: Update,
    pub(super) reading: Reading,
    pub(super) failures_in_a_row: u32,
    /// The end of the pause after a failure.
    pub(super) retry_at: Option<Instant>,
    pub(super) deaths_while_loading: u32,

    pub(super) cached_on: Vec<usize>,

    /// Until then a burst governs its replicas, and none is taken away.
    pub(super) panic_until: Option<Instant>,
    /// No further replica is looked for before this.
    pub(super) grow_at: Option<Instant>,
    pub(super) turn: Option<Turn>,
    /// The slot that it waits for, and until when it looks at no other.
    pub(super) hold: Option<(usize, Instant)>,
    /// Since when it lacks a replica. It keeps that place in line if a claim comes to nothing.
    pub(super) waiting_since: Option<Instant>,
    /// Its recent seconds in line, as they stood at that time.
    pub(super) waited: (f64, Instant),
    pub(super) timer: Option<Instant>,
}

impl Model {
    pub(super) fn new(now: Instant, name: ModelName) -> Self {
        Self {
            spec: ModelSpec { name, ..ModelSpec::default() },
            is_defined: false,
            allowance: None,
            failures: 0,
            load_failures: 0,
            failure: None,
            has_failed_to_load: false,
            update: Update::default(),
            awaited_until: now,
            rates: None,
            reading: Reading::Due,
            failures_in_a_row: 0,
            retry_at: None,
            deaths_while_loading: 0,
            replicas: SmallVec::new(),
            serving: 0,
            cached_on: Vec::new(),
            wake_seconds: [None; 3],
            demand: SmallVec::new(),
            calm_up_to: None,
            requests: 0,
            last_active: now,
            activity: Activity::new(now),
            panic_until: None,
            grow_at: None,
            turn: None,
            hold: None,
            waiting_since: None,
            waited: (0.0, now),
            timer: None,
        }
    }

    /// If it is defined again, gateways must not take its old failures for new ones.
    pub(super) fn forget(&mut self) {
        (self.is_defined, self.allowance, self.update) = (false, None, Update::default());
        (self.failures, self.failure, self.has_failed_to_load) = (0, None, false);
    }

    pub(crate) fn prefetch(&self, reach: Reach) {
        let end = match reach {
            Reach::Demand => offset_of!(Self, allowance),
            Reach::Grace => offset_of!(Self, replicas),
            Reach::Eviction => offset_of!(Self, failures),
        };
        prefetch_start(self, end);
    }

    pub fn is_busy(&self) -> bool {
        self.requests > 0
    }

    /// Until when a caller is expected back with the results of its tools.
    pub(super) fn awaited_until(&self, now: Instant) -> Option<Instant> {
        (self.demand.iter().any(|it| it.awaits) && self.awaited_until > now).then_some(self.awaited_until)
    }

    pub(super) fn was_awaited_after(&self, time: Instant) -> bool {
        self.awaited_until > time
    }

    /// A caller that is expected back counts as one.
    pub(super) fn expected_requests(&self, now: Instant) -> u32 {
        self.requests.max(self.awaited_until(now).is_some().into())
    }

    pub fn is_cached_on(&self, node: usize) -> bool {
        self.cached_on.contains(&node)
    }

    /// Whether it is wanted, and no worker has room for it yet.
    pub fn lacks_room(&self) -> bool {
        self.turn.is_some()
    }

    /// `None` forgets the gateway.
    pub(super) fn record_demand(&mut self, now: Instant, gateway: GatewayId, demand: Option<ModelDemand>) {
        self.activity = self.activity(now);
        let old = self.demand.iter().position(|it| it.gateway == gateway).map(|at| self.demand.swap_remove(at));
        let (old_requests, old_total) = old.map_or((0, 0), |old| (old.requests, old.queued_total));
        let (requests, total) = demand.as_ref().map_or((0, old_total), |new| (new.requests, new.queued_total));
        if old_requests > 0 || total != old_total {
            self.last_active = now;
        }
        self.activity.count_arrivals(total.saturating_sub(old_total));
        self.requests = self.requests - old_requests + requests;
        if let Some(demand) = demand {
            let ModelDemand { requests, describing, queued_total, failures_seen, yields, awaited_ms, parks, .. } =
                demand;
            let awaits = awaited_ms > 0;
            if awaits {
                self.awaited_until = self.awaited_until.max(later(now, Duration::from_millis(awaited_ms)));
            }
            self.demand.push(Asked {
                gateway,
                requests,
                describing,
                queued_total,
                failures_seen,
                yields,
                awaits,
                parks,
            });
        }
    }

    /// Whether anybody waits for a replica, and whether for the description. Demand from before the
    /// last failure belongs to waiters who are about to be told of it.
    pub(super) fn fresh_demand(&self) -> (bool, bool) {
        let fresh = || self.demand.iter().filter(|it| it.failures_seen == self.failures);
        (fresh().any(|it| it.requests > 0), fresh().any(|it| it.describing > 0))
    }

    pub(super) fn is_told_to_park(&self) -> bool {
        self.demand.iter().any(|it| it.parks)
    }

    /// Whether all who want it have another model further up in line.
    pub(super) fn yields(&self) -> bool {
        self.requests > 0 && self.demand.iter().all(|it| it.yields || it.requests == 0)
    }

    /// Requests that wait for a wake say nothing of how many replicas it takes, so they do not count.
    pub(super) fn activity(&self, now: Instant) -> Activity {
        self.activity.after(now, if self.serving > 0 { self.requests } else { 0 })
    }
}
