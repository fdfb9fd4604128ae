//! Makes room for a replica that has outgrown its plan: one with a long request, or made exclusive.

use std::cmp::Reverse;

use super::{Machine, Replica, State, no_later_than};

impl Replica {
    pub(super) fn growth(&self) -> u64 {
        self.bytes.saturating_sub(self.allowance.device_bytes)
    }
}

impl Machine {
    pub(super) fn relieve_overfull(&mut self) {
        for slot in self.workers.overfull.clone() {
            let worker = &self.workers[slot];
            // A claim that no longer fits would never be met. Its model goes back to its place in line.
            if let Some(claimed) = worker.active().filter(|it| it.claim.is_some()).max_by_key(|it| it.claim) {
                self.retire(worker.at(claimed));
                continue;
            }
            let mut grown: Vec<&Replica> = worker.active().filter(|it| it.growth() > 0).collect();
            grown.sort_by_key(|it| Reverse((self.models[it.model.0].spec.priority, it.growth())));
            match grown.iter().find_map(|it| self.candidates(slot, it.model).into_iter().next()) {
                Some(victim) if victim.ready_at <= self.now => {
                    self.workers[slot].is_making_room = true;
                    self.retire(victim.at);
                }
                Some(victim) => no_later_than(&mut self.retry_at, victim.ready_at),
                None => {}
            }
        }
    }

    /// A grown replica's turn begins anew once it has its room. Otherwise whoever made way could evict
    /// it before its long request had started.
    pub(super) fn end_making_room(&mut self, slot: usize) {
        let (now, worker) = (self.now, &mut self.workers[slot]);
        if worker.is_making_room && worker.replicas.iter().all(|it| it.is_active() || !it.state.holds_device()) {
            worker.is_making_room = false;
            let grown = worker.replicas.iter_mut().filter(|it| it.state == State::Serving && it.growth() > 0);
            grown.for_each(|replica| replica.since = now);
        }
    }
}
