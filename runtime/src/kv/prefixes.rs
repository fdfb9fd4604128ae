//! The hottest blocks of a model's KV, in host memory. They outlast parking, and go back onto the
//! device one by one, when a request begins with them.

use std::collections::{HashMap, HashSet};

use super::Key;

#[derive(Default)]
pub struct Prefixes {
    hottest_first: Vec<Key>,
    blocks: HashMap<Key, Vec<u8>>,
}

impl Prefixes {
    pub fn keys(&self) -> HashSet<Key> {
        self.hottest_first.iter().copied().collect()
    }

    /// `key` is one of [`Self::keys`].
    pub fn content(&self, key: &Key) -> &[u8] {
        &self.blocks[key]
    }

    /// Keeps `limit` blocks: those on the device, hottest first, and then its own.
    pub fn renew(
        mut self,
        on_device: impl Iterator<Item = (Key, u32)>,
        mut read: impl FnMut(u32) -> Option<Vec<u8>>,
        limit: usize,
    ) -> Self {
        let mut kept = Self::default();
        let older = self.hottest_first.into_iter().map(|key| (key, None));
        for (key, block) in on_device.map(|(key, block)| (key, Some(block))).chain(older) {
            if kept.blocks.len() == limit {
                break;
            }
            if let Some(content) = self.blocks.remove(&key).or_else(|| read(block?)) {
                kept.hottest_first.push(key);
                kept.blocks.insert(key, content);
            }
        }
        kept
    }
}
