//! Deals out a machine's devices to its workers, as a cluster's scheduler does to pods.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::watch;

use crate::machine::{Condition, Stall};
use crate::{Clearing, Group, Link};

const NODE: &str = "this machine";
const STALL: &str = "the other engine's workers hold the devices, and cannot give way yet; raise --workers";

#[derive(Clone)]
pub struct Devices {
    /// The places that are taken on each.
    taken: Arc<Mutex<Vec<usize>>>,
    places: usize,
    /// Kept current with where their workers are.
    groups: watch::Sender<Vec<Group>>,
    clearing: watch::Receiver<Option<Clearing>>,
}

/// A worker's devices until it is dropped, or else its wait for them.
pub struct Lease {
    all: Devices,
    group: String,
    number: u64,
    pub vllm_gpus: Option<u32>,
    /// By their indexes.
    pub devices: Vec<usize>,
}

impl Devices {
    /// Each has `places` for native workers. One that runs vLLM takes whole devices.
    pub fn new(
        count: usize,
        places: usize,
        mut groups: Vec<Group>,
        clearing: watch::Receiver<Option<Clearing>>,
    ) -> Self {
        groups.iter_mut().for_each(|group| group.nodes = [(NODE.to_owned(), count * places)].into());
        Self { taken: Arc::new(vec![0; count].into()), places, groups: watch::Sender::new(groups), clearing }
    }

    pub fn groups(&self) -> watch::Receiver<Vec<Group>> {
        self.groups.subscribe()
    }

    /// It has its devices at once, if they are free.
    pub(super) fn lease(&self, link: &Link) -> Lease {
        let vllm_gpus = self.groups.borrow().iter().find(|it| it.name == link.group).and_then(|it| it.vllm_gpus);
        let mut lease =
            Lease { all: self.clone(), group: link.group.clone(), number: link.number, vllm_gpus, devices: Vec::new() };
        lease.try_take();
        lease
    }
}

impl Lease {
    fn places_on_each(&self) -> usize {
        self.vllm_gpus.map_or(1, |_| self.all.places)
    }

    fn try_take(&mut self) {
        let is_for_another = |it: &Clearing| (&it.group, it.number) != (&self.group, self.number);
        let must_wait = self.all.clearing.borrow_and_update().as_ref().is_some_and(is_for_another);
        let (count, each) = (self.vllm_gpus.unwrap_or(1) as usize, self.places_on_each());
        let mut taken = self.all.taken.lock().unwrap_or_else(PoisonError::into_inner);
        let mut free: Vec<usize> = (0..taken.len()).filter(|it| taken[*it] + each <= self.all.places).collect();
        free.sort_by_key(|device| taken[*device]);
        if let Some(devices) = free.get(..count).filter(|_| !must_wait) {
            devices.iter().for_each(|device| taken[*device] += each);
            self.devices = devices.to_vec();
        }
        drop(taken);
        self.tell(Some(!self.devices.is_empty()));
    }

    /// `None` once it is gone.
    fn tell(&self, is_placed: Option<bool>) {
        self.all.groups.send_if_modified(|groups| {
            let Some(group) = groups.iter_mut().find(|it| it.name == self.group) else { return false };
            let before = (group.hosts.remove(&self.number).is_some(), group.unplaced.remove(&self.number));
            group.hosts.extend((is_placed == Some(true)).then(|| (self.number, NODE.to_owned())));
            group.unplaced.extend((is_placed == Some(false)).then_some(self.number));
            let stalled = Condition { stall: Some(Stall::NoRoom), ..Condition::default() };
            group.conditions = group.unplaced.iter().map(|number| (*number, stalled)).collect();
            group.stall = group.unplaced.first().map(|_| STALL.to_owned());
            before != (is_placed == Some(true), is_placed == Some(false))
        });
    }

    pub async fn granted(&mut self) {
        let mut groups = self.all.groups.subscribe();
        while self.devices.is_empty() {
            self.try_take();
            if self.devices.is_empty() {
                tokio::select! { _ = groups.changed() => {}, Ok(()) = self.all.clearing.changed() => {} }
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut taken = self.all.taken.lock().unwrap_or_else(PoisonError::into_inner);
        self.devices.iter().for_each(|device| taken[*device] -= self.places_on_each());
        drop(taken);
        self.tell(None);
    }
}
