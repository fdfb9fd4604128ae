//! Evens out the workers: models that slow each other move apart, and those that are lightly used
//! move together, so that whole devices go back. A replica leaves only once its successor is there.

use std::time::Duration;

use super::model::{Reach, Reading};
use super::worker::{At, Life};
use super::{Machine, ModelId, Replica, State};

pub const PERIOD: Duration = Duration::from_secs(10);
/// Models are gathered up to the first load and spread beyond the second. New ones are placed up to a
/// load between the two, so that nothing moves back and forth.
const GATHERED: f64 = 0.9;
const SPREAD: f64 = 1.6;
/// A worker this young has yet to show its load.
const SETTLED: Duration = Duration::from_secs(30);
/// The emptiest workers that are found impossible to close, before the rest are taken to be so too.
const MAX_REFUSALS: usize = 3;
/// Models are gathered within groups of up to this many workers, so that the work grows only as the fleet does.
const CELL: usize = 128;

/// What a worker could take on.
#[derive(Clone, Copy)]
struct Room {
    slot: usize,
    device_bytes: u64,
    /// For replicas that come to be parked, leaving room for half of those that serve to park too.
    host_bytes: u64,
    load: f64,
}

impl Machine {
    pub(super) fn tidy(&mut self) {
        if self.workers.live.is_empty() || self.fleet.max_workers == 1 {
            return;
        }
        self.tidy_at = Some(self.now + PERIOD);
        let replicas = self.workers().flat_map(|worker| &worker.replicas);
        let mut unsettled: Vec<usize> = replicas.filter_map(|it| Some(it.replaces?.slot)).collect();
        unsettled.sort_unstable();

        let mut rooms = Vec::new();
        let live: Vec<usize> = self.workers.live.iter().copied().collect();
        for (index, &slot) in live.iter().enumerate() {
            self.prefetch_rooms(&live[index + 1..]);
            let is_moving_out = unsettled.binary_search(&slot).is_ok();
            let worker = &mut self.workers[slot];
            self.todo.room_changed |= worker.is_closing && !is_moving_out;
            worker.is_closing &= is_moving_out;
            if worker.life == Life::Ready && !is_moving_out && !worker.replicas.is_empty() {
                rooms.push(self.room(slot));
            }
        }
        if self.is_contested || self.workers.unheard > 0 {
            return;
        }
        let crowded: Vec<usize> = rooms.iter().filter(|room| room.load > SPREAD).map(|room| room.slot).collect();
        let mut has_spread = false;
        for slot in crowded {
            has_spread |= self.spread(slot).is_some();
        }
        if has_spread {
            rooms = rooms.into_iter().map(|room| self.room(room.slot)).collect();
        }
        rooms
            .chunks(rooms.len().div_ceil(rooms.len().div_ceil(CELL).max(1)).max(1))
            .for_each(|cell| self.gather(cell.to_vec()));
    }

    /// A worker's models can be found only once its replicas have come.
    fn prefetch_rooms(&self, upcoming: &[usize]) {
        if let [next, after, ..] = *upcoming {
            self.workers[after].prefetch_replicas();
            self.workers[next].active().for_each(|replica| self.models[replica.model.0].prefetch(Reach::Demand));
        }
    }

    fn room(&self, slot: usize) -> Room {
        let worker = &self.workers[slot];
        let to_park: u64 = worker.active().map(|replica| replica.allowance.host_bytes).sum();
        Room {
            slot,
            device_bytes: self.fleet.device_bytes.saturating_sub(worker.promised_bytes()),
            host_bytes: self.fleet.host_bytes.saturating_sub(worker.parked_bytes() + to_park / 2),
            load: self.load(slot),
        }
    }

    /// Whether another replica of it may be made, and is not being made already.
    fn may_move(&self, replica: &Replica) -> bool {
        let model = &self.models[replica.model.0];
        matches!(replica.state, State::Serving | State::Parked)
            && model.reading == Reading::Done
            && model.allowance == Some(replica.allowance)
            && !model.update.is_under_way()
            && self.replicas(replica.model).all(|(_, it)| it.claim.is_none() && it.replaces.is_none())
    }

    /// Moves the second busiest model away. The busiest would take its crowding along.
    fn spread(&mut self, slot: usize) -> Option<()> {
        let worker = &self.workers[slot];
        let mut movable: Vec<&Replica> = worker.active().filter(|it| self.may_move(it)).collect();
        movable.sort_by(|a, b| self.busy(b.model).total_cmp(&self.busy(a.model)));
        let (old, id) = movable.get(1).map(|replica| (worker.at(replica), replica.model))?;
        let new = self.place_gently(id)?;
        self.edit(new).replaces = Some(old);
        Some(())
    }

    fn gather(&mut self, mut rooms: Vec<Room>) {
        let weight =
            |room: &Room| self.workers[room.slot].replicas.iter().map(|it| it.allowance.host_bytes).sum::<u64>();
        rooms.sort_by_cached_key(|room| std::cmp::Reverse(weight(room)));
        let mut refusals = 0;
        let mut index = rooms.len();
        while refusals < MAX_REFUSALS && index > 0 {
            index -= 1;
            let slot = rooms[index].slot;
            let Some((moves, mut left)) = self.find_homes(slot, &rooms) else {
                refusals += 1;
                continue;
            };
            left.remove(index);
            rooms = left;
            self.workers[slot].is_closing = true;
            for (old, id, home) in moves {
                self.start_move(old, id, home);
            }
        }
    }

    /// For each replica of a worker, the fullest other that has room to spare, and the rooms that remain.
    /// A parked replica of a model that has another needs no home.
    #[expect(clippy::type_complexity)]
    fn find_homes(&self, slot: usize, rooms: &[Room]) -> Option<(Vec<(At, ModelId, Option<usize>)>, Vec<Room>)> {
        let worker = &self.workers[slot];
        if self.now < worker.started + SETTLED || !worker.replicas.iter().all(|it| self.may_move(it)) {
            return None;
        }
        let (mut rooms, mut moves) = (rooms.to_vec(), Vec::new());
        for replica in &worker.replicas {
            let (id, is_parked) = (replica.model, replica.state == State::Parked);
            if is_parked && self.replicas(id).any(|(other, it)| other.id != worker.id && !it.is_leaving()) {
                moves.push((worker.at(replica), id, None));
                continue;
            }
            let (device_bytes, host_bytes, load) =
                if is_parked { (0, replica.allowance.host_bytes, 0.0) } else { (replica.bytes, 0, self.busy(id)) };
            let home = rooms.iter_mut().find(|room| {
                room.slot != slot
                    && room.device_bytes >= device_bytes
                    && room.host_bytes >= host_bytes
                    && (is_parked || room.load + load <= GATHERED)
                    && self.workers[room.slot].replica_of(id).is_none_or(|it| !it.is_active())
            })?;
            home.device_bytes -= device_bytes;
            home.host_bytes =
                home.host_bytes.saturating_sub(replica.allowance.host_bytes / if is_parked { 1 } else { 2 });
            home.load += load;
            moves.push((worker.at(replica), id, Some(home.slot)));
        }
        Some((moves, rooms))
    }

    fn start_move(&mut self, old: At, id: ModelId, home: Option<usize>) {
        let (Some(slot), &Replica { state, allowance, .. }) = (home, self.replica(old)) else {
            return self.dismiss(old);
        };
        let new = if state == State::Serving {
            self.claim(id, slot)
        } else {
            let new = At { slot, placement: self.next_number() };
            self.add_replica(new, id, allowance);
            self.set_state(new, State::Fetching);
            Some(new)
        };
        new.into_iter().for_each(|new| self.edit(new).replaces = Some(old));
    }

    /// Ends a move, when the new replica has reached its tier.
    pub(super) fn take_over(&mut self, new: At) {
        let Some(old) = self.edit(new).replaces.take().filter(|old| self.find(*old).is_some()) else { return };
        match (self.replica(new).state, self.replica(old)) {
            (State::Parked, woken) if woken.is_active() => self.dismiss(new),
            // A wake of the old one is not called off. Whichever is then surplus is parked.
            (_, waking) if waking.state == State::Loading => {}
            _ => self.dismiss(old),
        }
    }
}
