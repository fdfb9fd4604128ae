//! Workers and the replicas on them, and the one way in which a replica changes its state.
//!
//! Device memory is counted twice. It is *promised* to the replicas that serve or are to, and *held* by
//! those that a worker may still have on its device. A replica is ordered to load only when what is
//! held leaves it room, so a device is never overcommitted, however late reports are.

use std::time::Instant;

use rouse_api::rpc::{Allowance, Tier, Usage, Wake};

use super::prefetch::prefetch_start;
use super::{Action, Condition, Machine, ModelId, Order, Stall, WorkerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The worker has not been told of it.
    Planned,
    Loading,
    Serving,
    Parking,
    /// Being read into host memory alone.
    Fetching,
    Parked,
    Leaving {
        holds_device: bool,
    },
}

/// Where a replica is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct At {
    pub slot: usize,
    pub placement: u64,
}

/// What a search of a worker's replicas reads comes first, and so lies in few cache lines.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Replica {
    pub placement: u64,
    pub model: ModelId,
    pub state: State,
    /// It is of the model's next version, and may not be woken yet.
    pub is_staged: bool,
    /// Whether serving again takes a wake, rather than only calling off a drain.
    pub(super) was_off_device: bool,
    /// Serving or parked, once it has got there, and else remote.
    pub(super) tier: Tier,
    /// The device memory that it is counted with.
    pub bytes: u64,
    /// Its place in line and since when, while it waits for room that is promised to it.
    pub(super) claim: Option<(u64, Instant)>,
    pub allowance: Allowance,
    /// The replica that it is to take over from.
    pub(super) replaces: Option<At>,

    /// When it entered its state, and the orders that told the worker so.
    pub(super) since: Instant,
    pub(super) sequence: u64,
    pub usage: Option<Usage>,
    pub wake: Wake,
}

impl State {
    pub fn holds_device(self) -> bool {
        matches!(self, Self::Loading | Self::Serving | Self::Parking | Self::Leaving { holds_device: true })
    }

    fn order(self) -> Option<Tier> {
        match self {
            Self::Loading | Self::Serving => Some(Tier::Serving),
            Self::Parking | Self::Fetching | Self::Parked => Some(Tier::Parked),
            Self::Planned | Self::Leaving { .. } => None,
        }
    }
}

impl Replica {
    /// Whether it serves, or is on its way to.
    pub fn is_active(&self) -> bool {
        self.claim.is_some() || self.state.order() == Some(Tier::Serving)
    }

    /// Whether it is parked, or is on its way to be.
    pub(super) fn is_resting(&self) -> bool {
        self.claim.is_none() && !self.is_staged && self.state.order() == Some(Tier::Parked)
    }

    pub(super) fn is_leaving(&self) -> bool {
        matches!(self.state, State::Leaving { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Life {
    Found,
    Starting,
    Ready,
    Stopping,
}

#[derive(Debug)]
pub struct Worker {
    pub id: WorkerId,
    pub replicas: Vec<Replica>,
    pub(super) life: Life,
    /// When it was started, and once it is ready, when it became so.
    pub(super) started: Instant,
    /// Of the last orders sent, and of the last report heard.
    pub(super) sequence: u64,
    pub(super) version: u64,
    /// Its replicas are moving to other workers, so that it can stop.
    pub(super) is_closing: bool,
    /// A neighbour is draining for a replica that has grown.
    pub(super) is_making_room: bool,
    pub(super) condition: Condition,
    /// Of the workers that go one at a time, it is the one.
    pub(super) has_turn: bool,
    /// While it cannot start: when somebody last would have used it.
    pub(super) wanted_at: Instant,
}

impl Worker {
    pub(super) fn new(id: WorkerId, life: Life, now: Instant) -> Self {
        Self {
            id,
            replicas: Vec::new(),
            life,
            started: now,
            sequence: 0,
            version: 0,
            is_closing: false,
            is_making_room: false,
            condition: Condition::default(),
            has_turn: false,
            wanted_at: now,
        }
    }

    pub fn waits_for_device(&self) -> bool {
        self.life != Life::Ready && self.condition.stall == Some(Stall::NoRoom)
    }

    pub fn held_bytes(&self) -> u64 {
        self.replicas.iter().filter(|it| it.state.holds_device()).map(|it| it.bytes).sum()
    }

    pub fn parked_bytes(&self) -> u64 {
        self.replicas.iter().filter(|it| it.is_resting()).map(|it| it.allowance.host_bytes).sum()
    }

    pub(super) fn prefetch_replicas(&self) {
        self.replicas.iter().for_each(|it| prefetch_start(it, std::mem::offset_of!(Replica, since)));
    }

    pub(super) fn promised_bytes(&self) -> u64 {
        self.active().map(|it| it.bytes).sum()
    }

    pub(super) fn active(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(|it| it.is_active())
    }

    pub(super) fn replica_of(&self, model: ModelId) -> Option<&Replica> {
        self.replicas.iter().find(|it| it.model == model && !it.is_leaving() && !it.is_staged)
    }

    pub(super) fn at(&self, replica: &Replica) -> At {
        At { slot: self.id.slot, placement: replica.placement }
    }

    pub(super) fn next_orders(&mut self) -> Option<Action> {
        let order = |it: &Replica| {
            Some(Order { placement: it.placement, model: it.model, tier: it.state.order()?, allowance: it.allowance })
        };
        (self.life == Life::Ready).then(|| {
            self.sequence += 1;
            Action::Place {
                worker: self.id,
                sequence: self.sequence,
                orders: self.replicas.iter().filter_map(order).collect(),
            }
        })
    }
}

impl Machine {
    pub(super) fn find(&self, at: At) -> Option<&Replica> {
        self.workers.by_slot[at.slot].as_ref()?.replicas.iter().find(|it| it.placement == at.placement)
    }

    pub(super) fn replica(&self, at: At) -> &Replica {
        self.find(at).expect("a replica that is referred to exists")
    }

    /// Whatever changes is followed up.
    pub(super) fn edit(&mut self, at: At) -> &mut Replica {
        let model = self.replica(at).model;
        self.todo.models.push(model);
        self.todo.to_publish.insert(model);
        self.todo.workers.push(at.slot);
        self.todo.room_changed = true;
        let replicas = &mut self.workers[at.slot].replicas;
        replicas.iter_mut().find(|it| it.placement == at.placement).expect("it was just found")
    }

    pub(super) fn set_state(&mut self, at: At, state: State) {
        let (now, sequence, before) = (self.now, self.workers[at.slot].sequence + 1, self.replica(at).state);
        let replica = self.edit(at);
        (replica.state, replica.since) = (state, now);
        replica.tier = match state {
            State::Serving => Tier::Serving,
            State::Parking | State::Parked => Tier::Parked,
            State::Leaving { .. } => Tier::Remote,
            State::Planned | State::Loading | State::Fetching => replica.tier,
        };
        let id = replica.model;
        if state.order() != before.order() {
            replica.sequence = sequence;
            self.todo.to_order.insert(at.slot);
        }
        let model = &mut self.models[id.0];
        model.activity = model.activity(now);
        model.serving = model.serving + u32::from(state == State::Serving) - u32::from(before == State::Serving);
    }

    pub(super) fn add_replica(&mut self, at: At, model: ModelId, allowance: Allowance) {
        let replica = Replica {
            placement: at.placement,
            model,
            allowance,
            state: State::Planned,
            usage: None,
            wake: Wake::default(),
            tier: Tier::Remote,
            bytes: self.bytes_for(model, &allowance, None),
            claim: None,
            since: self.now,
            sequence: 0,
            was_off_device: true,
            replaces: None,
            is_staged: false,
        };
        self.workers[at.slot].replicas.push(replica);
        self.workers.empty.remove(&at.slot);
        self.models[model.0].replicas.push(at);
        self.edit(at);
    }

    /// For a replica that the worker does not have.
    pub(super) fn drop_replica(&mut self, at: At) {
        self.set_state(at, State::Leaving { holds_device: false });
        let model = self.replica(at).model;
        self.models[model.0].replicas.retain(|other| *other != at);
        self.workers[at.slot].replicas.retain(|it| it.placement != at.placement);
    }

    /// Sends a replica away.
    pub(super) fn dismiss(&mut self, at: At) {
        let replica = self.edit(at);
        (replica.claim, replica.replaces) = (None, None);
        match replica.state {
            State::Planned => self.drop_replica(at),
            State::Leaving { .. } => {}
            state => self.set_state(at, State::Leaving { holds_device: state.holds_device() }),
        }
    }

    /// A model that wants a device to itself is counted as filling it.
    pub(super) fn bytes_for(&self, model: ModelId, allowance: &Allowance, usage: Option<&Usage>) -> u64 {
        let needed = allowance.device_bytes.max(usage.map_or(0, |usage| usage.needed_bytes));
        if self.models[model.0].spec.exclusive { self.fleet.device_bytes } else { needed.min(self.fleet.device_bytes) }
    }

    /// Counts the model's replicas anew, after a change of its spec or their usage.
    pub(super) fn refit(&mut self, model: ModelId) {
        for at in self.models[model.0].replicas.clone() {
            let replica = self.replica(at);
            let usage = replica.usage.as_ref().filter(|_| replica.state.holds_device());
            let bytes = self.bytes_for(model, &replica.allowance, usage);
            if bytes != replica.bytes {
                self.edit(at).bytes = bytes;
            }
        }
    }

    /// Gives claims their room as it comes free, strictly in turn.
    pub(super) fn step_worker(&mut self, slot: usize) {
        let Some(worker) =
            self.workers.by_slot[slot].as_ref().filter(|it| matches!(it.life, Life::Starting | Life::Ready))
        else {
            return;
        };
        let (is_empty, is_overfull) =
            (worker.replicas.is_empty() && worker.is_open(), worker.promised_bytes() > self.fleet.device_bytes);
        let next = worker.replicas.iter().filter_map(|it| Some((it.claim?, it))).min_by_key(|(claim, _)| *claim);
        let has_room = |(_, it): &(_, &Replica)| {
            let more = if it.state.holds_device() { 0 } else { it.bytes };
            worker.life == Life::Ready && worker.is_open() && worker.held_bytes() + more <= self.fleet.device_bytes
        };
        if let Some(((_, claimed), replica)) = next.filter(has_room) {
            let (at, start) = (worker.at(replica), worker.started.saturating_duration_since(claimed));
            let replica = self.edit(at);
            (replica.claim, replica.wake) = (None, Wake { start_seconds: start.as_secs_f32(), ..Wake::default() });
            self.set_state(at, State::Loading);
        }
        for (index, holds) in [(&mut self.workers.empty, is_empty), (&mut self.workers.overfull, is_overfull)] {
            let _ = if holds { index.insert(slot) } else { index.remove(&slot) };
        }
        self.end_making_room(slot);
    }
}
