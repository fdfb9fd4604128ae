//! The hottest blocks of a model's KV, in host memory. They outlast parking, and go back onto the
//! device one by one, when a request begins with them.

use std::collections::HashMap;

use rouse_backend::Bytes;

use super::Key;

#[derive(Default)]
pub struct Prefixes {
    hottest_first: Vec<Key>,
    blocks: HashMap<Key, Bytes>,
}

impl Prefixes {
    pub fn get(&self, key: &Key) -> Option<Bytes> {
        self.blocks.get(key).cloned()
    }

    /// Keeps `limit` blocks: those on the device, hottest first, and then its own.
    pub fn renew(
        mut self,
        on_device: impl Iterator<Item = (Key, u32)>,
        mut read: impl FnMut(Key, u32) -> Option<Bytes>,
        limit: usize,
    ) -> Self {
        let mut kept = Self::default();
        let older = self.hottest_first.into_iter().map(|key| (key, None));
        for (key, block) in on_device.map(|(key, block)| (key, Some(block))).chain(older) {
            if kept.blocks.len() == limit {
                break;
            }
            if !kept.blocks.contains_key(&key)
                && let Some(content) = self.blocks.remove(&key).or_else(|| read(key, block?))
            {
                kept.hottest_first.push(key);
                kept.blocks.insert(key, content);
            }
        }
        kept
    }
}
