//! The KV of awaited conversations that has had to leave the device. A worker's models share the host memory that
//! their weights leave for it, and the block that is awaited least long goes first.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rouse_backend::Bytes;

use super::{Key, Rank};

#[derive(Default)]
struct Store {
    /// By placement.
    blocks: HashMap<(u64, Key), (Rank, Bytes)>,
    order: BTreeMap<(Rank, u64), Key>,
    bytes: u64,
    room: u64,
}

impl Store {
    fn remove(&mut self, placement: u64, key: Key) -> Option<(Rank, Bytes)> {
        let (rank, content) = self.blocks.remove(&(placement, key))?;
        self.order.remove(&(rank, placement));
        self.bytes -= content.len() as u64;
        Some((rank, content))
    }

    fn drop_first_while(&mut self, must_go: impl Fn(&Self, Rank) -> bool) {
        while let Some((&(rank, placement), &key)) = self.order.first_key_value()
            && must_go(self, rank)
        {
            self.remove(placement, key);
        }
    }
}

/// One placement's view of the worker's.
#[derive(Clone, Default)]
pub struct Spill {
    store: Arc<Mutex<Store>>,
    placement: u64,
}

impl Spill {
    fn lock(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn of(&self, placement: u64) -> Self {
        Self { store: self.store.clone(), placement }
    }

    pub fn set_room(&self, bytes: u64) {
        let mut store = self.lock();
        store.room = bytes;
        store.drop_first_while(|store, _| store.bytes > store.room);
    }

    /// Frees what nobody has come back for.
    pub fn lapse(&self, now: Instant) {
        self.lock().drop_first_while(|_, rank| rank.awaited_until <= Some(now));
    }

    pub fn clear(&self) {
        let mut store = self.lock();
        let own: Vec<_> = store.blocks.keys().filter(|(placement, _)| *placement == self.placement).copied().collect();
        own.into_iter().for_each(|(placement, key)| drop(store.remove(placement, key)));
    }

    pub fn get(&self, key: &Key) -> Option<Bytes> {
        self.lock().blocks.get(&(self.placement, *key)).map(|(_, content)| content.clone())
    }

    /// `read` gives the block, of that many bytes. It is not called for one that is here already, or would not stay.
    pub fn put(&self, key: Key, rank: Rank, bytes: u64, read: impl FnOnce() -> Option<Bytes>) {
        let (known, would_stay) = {
            let mut store = self.lock();
            let known = store.remove(self.placement, key);
            let outranks = store.order.first_key_value().is_some_and(|((first, _), _)| *first < rank);
            (known, store.bytes + bytes <= store.room || outranks)
        };
        let Some((earlier, content)) = known.or_else(|| Some((rank, would_stay.then(read)??))) else { return };
        let (mut store, rank) = (self.lock(), rank.max(earlier));
        // A replica that has woken anew counts its releases anew.
        if let Some(rival) = store.order.get(&(rank, self.placement)).copied() {
            store.remove(self.placement, rival);
        }
        store.bytes += content.len() as u64;
        store.order.insert((rank, self.placement), key);
        store.blocks.insert((self.placement, key), (rank, content));
        store.drop_first_while(|store, _| store.bytes > store.room);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn what_is_awaited_longest_stays_within_the_room_and_with_its_own_placement() {
        let (spill, now, keys) = (Spill::default(), Instant::now(), [0u8, 1, 2, 3].map(|it| blake3::hash(&[it])));
        let at = |second: u64| now + Duration::from_secs(second);
        let put = |index: usize, second| {
            let (rank, mut was_read) = (Rank { awaited_until: Some(at(second)), release: index as u64 }, false);
            spill.put(keys[index], rank, 4, || Some(Bytes::from(vec![0; 4])).inspect(|_| was_read = true));
            was_read
        };
        let held = || keys.map(|key| spill.get(&key).is_some());
        spill.set_room(8);
        assert_eq!([put(0, 5), put(1, 6), put(2, 4), put(0, 9), put(3, 7)], [true, true, false, false, true]);
        spill.of(1).clear();
        assert_eq!((held(), spill.of(1).get(&keys[0])), ([true, false, false, true], None));
        spill.lapse(at(7));
        assert_eq!(held(), [true, false, false, false]);
        spill.set_room(3);
        assert_eq!((held(), spill.lock().bytes), ([false; 4], 0));
    }
}
