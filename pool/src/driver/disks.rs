//! Which disks hold which models. A cache on this machine is looked at. Of any other, only what its
//! workers have said is known.

use rouse_api::rpc::WorkerState;
use tokio::task::spawn_blocking;

use super::{Driver, WorkerKey};
use crate::machine::{Event, ModelId};

/// The latest pods that are remembered to have had a model on their disks.
const MAX_CACHED_BY: usize = 8;

impl Driver {
    pub(super) fn note_cached(&mut self, key @ (unit, id): WorkerKey, state: &WorkerState) {
        let Some(worker) = self.workers.get_mut(&key) else { return };
        let cached = || state.residents.iter().filter(|it| it.cached);
        let before = std::mem::replace(&mut worker.told_cached, cached().map(|it| it.placement).collect());
        if self.pool.cache.is_some() {
            self.must_scan |= before != worker.told_cached;
            return;
        }
        let machine = &self.units[unit].machine;
        for resident in cached().filter(|it| !before.contains(&it.placement)) {
            let (Some(model), Some(tracked)) =
                (machine.id_of(&resident.model), self.models.get_mut(resident.model.as_str()))
            else {
                continue;
            };
            tracked.cached_by.insert(0, worker.pod.clone());
            tracked.cached_by.truncate(MAX_CACHED_BY);
            let node = id.slot / machine.fleet().workers_per_node;
            self.events.push_back((unit, Event::Cached { model, node, is_cached: true }));
        }
    }

    /// A disk that is a worker's own goes with it.
    pub(super) fn forget_disk(&mut self, (unit, id): WorkerKey) {
        let machine = &self.units[unit].machine;
        self.must_scan = true;
        if self.pool.cache.is_none() && machine.fleet().workers_per_node == 1 {
            let lost =
                (0..machine.models().len()).map(ModelId).filter(|it| machine.models()[it.0].is_cached_on(id.slot));
            self.events.extend(lost.map(|model| (unit, Event::Cached { model, node: id.slot, is_cached: false })));
        }
    }

    pub(super) async fn scan_cache(&mut self) {
        let Some(cache) = self.pool.cache.clone() else { return };
        let revisions = spawn_blocking(move || cache.revisions()).await.unwrap_or_default();
        self.note_cached_adapters(&revisions);
        for tracked in self.models.values() {
            let (seat, model) = (tracked.home, self.model_at(tracked.home));
            let is_cached =
                tracked.version(model.allowance).is_some_and(|it| revisions.contains(&it.described.recipe.id()));
            if is_cached != model.is_cached_on(0) {
                self.events.push_back((seat.unit, Event::Cached { model: seat.id, node: 0, is_cached }));
            }
        }
        self.tell_all(&Event::Tick);
    }
}
