//! What has been worked out from parts of requests, by their hash, up to a total size.

use std::sync::{Mutex, MutexGuard, PoisonError};

use lru::LruCache;

struct Kept<T> {
    entries: LruCache<blake3::Hash, (T, usize)>,
    size: usize,
}

pub struct Memo<T> {
    /// Beyond it, the entries least recently used are forgotten.
    max_size: usize,
    kept: Mutex<Kept<T>>,
}

/// Of one tenant's part. No other finds it known, or the time would tell of what others have sent.
pub fn key(tenant: &str, part: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(blake3::hash(tenant.as_bytes()).as_bytes(), part)
}

impl<T: Clone> Memo<T> {
    pub fn new(max_size: usize) -> Self {
        Self { max_size, kept: Mutex::new(Kept { entries: LruCache::unbounded(), size: 0 }) }
    }

    fn kept(&self) -> MutexGuard<'_, Kept<T>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, key: &blake3::Hash) -> Option<T> {
        self.kept().entries.get(key).map(|(value, _)| value.clone())
    }

    pub fn keep(&self, key: blake3::Hash, value: T, own_size: usize) {
        if own_size > self.max_size {
            return;
        }
        let Kept { entries, size } = &mut *self.kept();
        *size += own_size;
        *size -= entries.put(key, (value, own_size)).map_or(0, |(_, replaced)| replaced);
        while *size > self.max_size {
            *size -= entries.pop_lru().map_or(*size, |(_, (_, oldest))| oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stalest_entries_make_room_but_not_for_one_that_could_never_fit() {
        let (memo, keys) = (Memo::new(10), ["a", "b", "c", "d"].map(|tenant| key(tenant, b"same")));
        [0, 0, 1].into_iter().for_each(|index| memo.keep(keys[index], index, 4));
        memo.get(&keys[0]);
        memo.keep(keys[2], 2, 4);
        memo.keep(keys[3], 3, 11);
        assert_eq!(keys.map(|key| memo.get(&key)), [Some(0), None, Some(2), None]);
    }
}
