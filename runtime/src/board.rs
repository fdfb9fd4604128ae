//! What the worker has been ordered to hold, and how far each placement has come. Orders and progress
//! change it under one lock, so a report never contradicts the orders that it says were taken.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::Stream;
use rouse_api::rpc::{AdapterOrder, Order, Orders, Phase, Resident, Tier, WorkerState};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;

struct Placement<Door> {
    report: Resident,
    door: Option<Arc<Door>>,
    /// By their ids.
    adapters: BTreeMap<String, AdapterOrder>,
    tier: watch::Sender<Tier>,
    sent_away: CancellationToken,
}

struct State<Door> {
    version: u64,
    epoch: u64,
    sequence: u64,
    is_ending: bool,
    placements: BTreeMap<u64, Placement<Door>>,
}

/// A new placement, and the orders for it from here on.
pub struct Assignment {
    pub order: Order,
    pub tier: watch::Receiver<Tier>,
    /// Once it is sent away, no order brings it back.
    pub sent_away: CancellationToken,
}

/// A `Door` is what admits requests to a placement that serves.
pub struct Board<Door>(watch::Sender<State<Door>>);

impl<Door> Clone for Board<Door> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Door> Default for Board<Door> {
    fn default() -> Self {
        Self(watch::Sender::new(State { version: 0, epoch: 0, sequence: 0, is_ending: false, placements: [].into() }))
    }
}

impl<Door> Board<Door> {
    fn change<T: Default>(&self, change: impl FnOnce(&mut State<Door>) -> T) -> T {
        let mut outcome = T::default();
        self.0.send_modify(|state| {
            state.version += 1;
            outcome = change(state);
        });
        outcome
    }

    /// Returns the placements that are new. Orders that are not the newest change nothing.
    pub fn take(&self, Orders { epoch, sequence, mut orders }: Orders) -> Vec<Assignment> {
        self.change(|state| {
            if state.is_ending || (epoch, sequence) <= (state.epoch, state.sequence) {
                return Vec::new();
            }
            (state.epoch, state.sequence) = (epoch, sequence);
            for (number, placement) in state.placements.iter_mut().filter(|(_, it)| !it.sent_away.is_cancelled()) {
                let order = orders.iter_mut().find(|it| it.placement == *number);
                placement.order(order.as_deref().map_or(Tier::Remote, Order::tier));
                order.into_iter().for_each(|order| placement.offer(order));
            }
            orders.retain(|order| !state.placements.contains_key(&order.placement));
            let assign = |mut order: Order| {
                let Order { placement, tier, allowance, .. } = order;
                let phase = Phase::Fetching.ordered(order.tier()).into();
                let report =
                    Resident { placement, phase, tier, model: order.model.clone(), allowance, ..Resident::default() };
                let ((sender, tier), sent_away) = (watch::channel(order.tier()), CancellationToken::new());
                let mut new =
                    Placement { report, door: None, adapters: [].into(), tier: sender, sent_away: sent_away.clone() };
                new.offer(&mut order);
                state.placements.insert(placement, new);
                Assignment { order, tier, sent_away }
            };
            orders.into_iter().map(assign).collect()
        })
    }

    /// Sends every placement away, and waits until they have finished their requests.
    pub async fn end(&self) {
        self.change(|state| {
            state.is_ending = true;
            state.placements.values_mut().for_each(|placement| placement.order(Tier::Remote));
        });
        self.0.subscribe().wait_for(|state| state.placements.is_empty()).await.ok();
    }

    /// Fences off the pools before `epoch`.
    pub fn watch(&self, epoch: u64) -> impl Stream<Item = WorkerState> + use<Door> {
        let mut states = self.0.subscribe();
        self.change(|state| (state.epoch, state.sequence) = (state.epoch, state.sequence).max((epoch, 0)));
        async_stream::stream! {
            while states.changed().await.is_ok() {
                let report = {
                    let State { version, epoch, sequence, is_ending, ref placements } = *states.borrow_and_update();
                    let residents = placements.values().map(|it| it.report.clone()).collect();
                    WorkerState { version, epoch, sequence, residents, is_ending }
                };
                yield report;
            }
        }
    }

    /// What the placements that are ordered to these tiers may take of host memory.
    pub fn host_bytes(&self, tiers: &[Tier]) -> u64 {
        let state = self.0.borrow();
        let reports = state.placements.values().map(|it| &it.report).filter(|it| tiers.contains(&it.tier()));
        reports.filter_map(|it| it.allowance).map(|it| it.host_bytes).sum()
    }

    pub fn door(&self, placement: u64) -> Result<Arc<Door>, Status> {
        let door = self.0.borrow().placements.get(&placement).and_then(|it| it.door.clone());
        door.ok_or_else(|| Status::unavailable("the model is not serving here"))
    }

    pub fn adapter(&self, placement: u64, id: &str) -> Option<AdapterOrder> {
        self.0.borrow().placements.get(&placement)?.adapters.get(id).cloned()
    }

    pub fn report(&self, placement: u64, change: impl FnOnce(&mut Resident)) {
        self.change(|state| state.placements.get_mut(&placement).map(|it| change(&mut it.report)));
    }

    /// Reports it as serving through `door`, or else as parked, if that is still what is ordered.
    pub fn arrive(&self, placement: u64, door: Option<Arc<Door>>) {
        let (tier, phase) =
            if door.is_some() { (Tier::Serving, Phase::Serving) } else { (Tier::Parked, Phase::Parked) };
        self.change(|state| {
            if let Some(placement) = state.placements.get_mut(&placement).filter(|it| it.report.tier() == tier) {
                (placement.report.phase, placement.door) = (phase.into(), door);
            }
        });
    }

    /// Ends a stay. A failure is shown until the pool has sent the placement away.
    pub async fn remove(&self, placement: u64, failure: Option<String>, sent_away: &CancellationToken) {
        if let Some(failure) = failure {
            self.report(placement, |it| (it.phase, it.failure) = (Phase::Failed.into(), failure));
            sent_away.cancelled().await;
        }
        self.change(|state| drop(state.placements.remove(&placement)));
    }
}

impl<Door> Placement<Door> {
    /// Takes the order's adapters.
    fn offer(&mut self, order: &mut Order) {
        self.adapters =
            order.adapters.drain(..).filter_map(|it| Some((it.revision.as_ref()?.id.clone(), it))).collect();
        self.report.adapter_failures.retain(|id, _| self.adapters.contains_key(id));
    }

    fn order(&mut self, tier: Tier) {
        if tier != self.report.tier() {
            (self.report.phase, self.report.tier) = (self.report.phase().ordered(tier).into(), tier.into());
            self.door = None;
            self.tier.send_replace(tier);
        }
        if tier == Tier::Remote {
            self.sent_away.cancel();
        }
    }
}
