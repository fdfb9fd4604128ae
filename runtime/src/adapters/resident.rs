//! The adapters on the device. They claim spare memory as KV does: those of running requests stay, those that requests
//! wait for come in turn, and the rest are kept for as long as nobody needs their room.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rouse_backend::{Allocation, Backend};

use super::Adapter;
use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::serving::failure;
use crate::share::Claim;

struct Resident<B: Backend> {
    adapter: Adapter,
    on_device: B::Adapter,
    last_used: u64,
}

pub struct Residents<B: Backend> {
    all: BTreeMap<Arc<str>, Resident<B>>,
    rounds: u64,
}

impl<B: Backend> Default for Residents<B> {
    fn default() -> Self {
        Self { all: BTreeMap::new(), rounds: 0 }
    }
}

fn bytes(adapter: &Adapter) -> usize {
    adapter.loaded().device_bytes as usize
}

/// Some adapters, each counted once.
#[derive(Default)]
struct Choice {
    ids: BTreeSet<Arc<str>>,
    bytes: usize,
}

impl Choice {
    fn of<'a>(sequences: impl Iterator<Item = &'a Sequence>) -> Self {
        let mut choice = Self::default();
        sequences.flat_map(|it| &it.adapter).for_each(|adapter| _ = choice.add(adapter, usize::MAX));
        choice
    }

    /// Returns whether it is among them now.
    fn add(&mut self, adapter: &Adapter, limit: usize) -> bool {
        if self.bytes + bytes(adapter) <= limit && self.ids.insert(adapter.id.clone()) {
            self.bytes += bytes(adapter);
        }
        self.ids.contains(&adapter.id)
    }
}

impl<B: Backend> Residents<B> {
    /// In blocks of one byte.
    pub fn claim(&self, scheduler: &Scheduler) -> Claim {
        let running = Choice::of(scheduler.running());
        let is_new = |it: &&Sequence| it.adapter.as_ref().is_some_and(|it| !running.ids.contains(&it.id));
        let working = Choice::of(scheduler.running().chain(scheduler.waiting()));
        let idle = self.all.values().filter(|it| !working.ids.contains(&it.adapter.id));
        Claim {
            block_bytes: 1,
            limit: usize::MAX,
            current: self.all.values().map(|it| bytes(&it.adapter)).sum(),
            running: running.bytes,
            waiting: running.bytes + Choice::of(scheduler.waiting().find(is_new).into_iter()).bytes,
            working: working.bytes,
            cached: idle.map(|it| bytes(&it.adapter)).sum(),
            ..Claim::default()
        }
    }

    /// Its requests can take turns, so it cannot do without the largest.
    pub fn needed_bytes(scheduler: &Scheduler) -> u64 {
        let adapters = scheduler.running().chain(scheduler.waiting()).flat_map(|it| &it.adapter);
        adapters.map(bytes).max().unwrap_or_default() as u64
    }

    /// Fits them into `limit`, and tells each waiting request whether it may start. None passes an earlier one that
    /// lacks room, or starts while a neighbour `is_waking`, so that those which hold the room run out.
    pub fn resize(&mut self, backend: &B, scheduler: &mut Scheduler, limit: usize, is_waking: bool) {
        let (mut kept, mut is_open) = (Choice::of(scheduler.running()), !is_waking);
        let waiting = scheduler.waiting_mut();
        for sequence in waiting.iter_mut() {
            if let Some(adapter) = &sequence.adapter {
                is_open = is_open && kept.add(adapter, limit);
                sequence.awaits_adapter = !is_open;
            }
        }
        self.rounds += 1;
        let (used, mut idle): (Vec<_>, Vec<_>) =
            self.all.values_mut().partition(|it| kept.ids.contains(&it.adapter.id));
        used.into_iter().for_each(|it| it.last_used = self.rounds);
        idle.sort_by_key(|it| std::cmp::Reverse(it.last_used));
        idle.into_iter().for_each(|it| _ = kept.add(&it.adapter, limit));
        self.all.retain(|id, _| kept.ids.contains(id));
        self.load(backend, waiting);
    }

    fn load(&mut self, backend: &B, waiting: &mut VecDeque<Sequence>) {
        waiting.retain(|sequence| {
            let is_due = |it: &&Adapter| !sequence.awaits_adapter && !self.all.contains_key(&it.id);
            let Some(adapter) = sequence.adapter.as_ref().filter(is_due).cloned() else { return true };
            match backend.adapter(&adapter.loaded().packed) {
                Ok(on_device) => {
                    self.all.insert(adapter.id.clone(), Resident { adapter, on_device, last_used: self.rounds });
                    true
                }
                Err(error) => {
                    failure(backend, &error).into_iter().for_each(|status| sequence.fail(status));
                    false
                }
            }
        });
    }

    /// Of a sequence that runs.
    pub fn of(&self, sequence: &Sequence) -> Option<&B::Adapter> {
        sequence.adapter.as_ref().map(|adapter| &self.all[&adapter.id].on_device)
    }

    pub fn measured_bytes(&self) -> u64 {
        self.all.values().map(|it| it.on_device.measured_bytes()).sum()
    }
}
