//! Which KV blocks are held, cached or free. It deals in block numbers, and never sees a tensor.
//!
//! A full block is published under a hash of its tenant and every token up to its end. It stays
//! findable after its last holder leaves, until its place is needed. A prompt that shares only the start
//! of a block gets a copy of it.

mod prefixes;
mod siblings;

use std::collections::{BTreeMap, HashMap, HashSet};

use rouse_backend::BLOCK_TOKENS;

pub use prefixes::Prefixes;
use siblings::{Place, Siblings};

pub type Key = blake3::Hash;

/// Where a block's first content comes from.
#[derive(Debug, PartialEq)]
pub enum Fill {
    FromHost(Key),
    FromBlock(u32),
}

/// A sequence's blocks, in order. It cannot be cloned, so it cannot be released twice.
#[must_use = "return it with KvCache::release"]
pub struct Lease {
    blocks: Vec<u32>,
    published: usize,
    /// The key of the last published block, or of the tenant if there is none.
    chain: Key,
}

impl Lease {
    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }
}

#[derive(Default)]
struct Block {
    holders: u32,
    key: Option<Key>,
    place: Option<Place>,
    /// Its place in `cached`, while nobody holds it.
    released_at: u64,
}

pub struct KvCache {
    capacity: usize,
    /// Grows on demand, so that memory which is never needed is never touched.
    blocks: Vec<Block>,
    empty: Vec<u32>,
    /// Published blocks that nobody holds, stalest first.
    cached: BTreeMap<u64, u32>,
    index: HashMap<Key, u32>,
    releases: u64,
    siblings: Siblings,
    /// Blocks that host memory has.
    in_host: HashSet<Key>,
    fills: Vec<(u32, Fill)>,
}

fn next_key(chain: &Key, tokens: &[u32]) -> Key {
    let mut bytes = [[0; 4]; BLOCK_TOKENS];
    bytes.iter_mut().zip(tokens).for_each(|(bytes, token)| *bytes = token.to_le_bytes());
    blake3::keyed_hash(chain.as_bytes(), bytes[..tokens.len()].as_flattened())
}

impl KvCache {
    pub fn new(capacity: usize, in_host: HashSet<Key>) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            empty: Vec::new(),
            cached: BTreeMap::new(),
            index: HashMap::new(),
            releases: 0,
            in_host,
            siblings: Siblings::default(),
            fills: Vec::new(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn cached_blocks(&self) -> usize {
        self.cached.len()
    }

    /// The full cached blocks, most recently used first, and each prefix from its start.
    pub fn hottest(&self) -> impl Iterator<Item = (Key, u32)> {
        let is_full = |block: &&Block| block.place.as_ref().is_none_or(|(_, tokens)| tokens.len() == BLOCK_TOKENS);
        let key = move |number: u32| Some(&self.blocks[number as usize]).filter(is_full)?.key;
        self.cached.values().rev().filter_map(move |number| Some((key(*number)?, *number)))
    }

    /// The blocks that must be filled, in this order, before anything else happens to the KV.
    pub fn take_fills(&mut self) -> Vec<(u32, Fill)> {
        std::mem::take(&mut self.fills)
    }

    pub fn held_blocks(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.cached.len()
    }

    fn has_room(&self, blocks: usize) -> bool {
        self.held_blocks() + blocks <= self.capacity
    }

    /// Takes room for all of `tokens`, if there is that much, and says how many of them are already
    /// computed. The last one never is, since its logits are needed.
    pub fn acquire(&mut self, tenant: &str, tokens: &[u32]) -> Option<(Lease, usize)> {
        let mut chain = blake3::hash(tenant.as_bytes());
        let mut found: Vec<(Key, Option<u32>)> = Vec::new();
        for block_tokens in tokens[..tokens.len() - 1].chunks_exact(BLOCK_TOKENS) {
            let key = next_key(&chain, block_tokens);
            let number = self.index.get(&key).copied();
            if number.is_none() && !self.in_host.contains(&key) {
                break;
            }
            found.push((key, number));
            chain = key;
        }
        let on_device = || found.iter().filter_map(|(_, number)| *number).map(|number| number as usize);
        let shared = on_device().filter(|number| self.blocks[*number].holders > 0).count();
        if !self.has_room(tokens.len().div_ceil(BLOCK_TOKENS) - shared) {
            return None;
        }
        for number in on_device() {
            let block = &mut self.blocks[number];
            if block.holders == 0 {
                self.cached.remove(&block.released_at);
            }
            block.holders += 1;
        }
        let blocks: Vec<u32> = found.iter().map(|(key, number)| number.unwrap_or_else(|| self.restore(*key))).collect();
        let mut lease = Lease { published: blocks.len(), blocks, chain };
        let whole = lease.published * BLOCK_TOKENS;
        // Growing may evict that block, but nothing is written to it before the copy.
        let next = &tokens[whole..(whole + BLOCK_TOKENS).min(tokens.len() - 1)];
        let (shared, from) =
            self.siblings.nearest(&chain, next).map(|(shared, key)| (shared, self.index[&key])).unzip();
        assert!(self.grow(&mut lease, tokens.len()), "the room was counted above");
        let to = lease.blocks[lease.published];
        self.fills.extend(from.filter(|from| *from != to).map(|from| (to, Fill::FromBlock(from))));
        Some((lease, whole + shared.unwrap_or_default()))
    }

    fn restore(&mut self, key: Key) -> u32 {
        let number = self.take();
        self.blocks[number as usize].key = Some(key);
        self.index.insert(key, number);
        self.fills.push((number, Fill::FromHost(key)));
        number
    }

    /// Changes the capacity, to no less than is held. Returns the blocks whose content must be copied
    /// from beyond it, and where to; `leases`, which must be all there are, already say so.
    pub fn resize<'a>(&mut self, capacity: usize, leases: impl Iterator<Item = &'a mut Lease>) -> BTreeMap<u32, u32> {
        self.capacity = capacity;
        let mut moves = BTreeMap::new();
        if self.blocks.len() <= capacity {
            return moves;
        }
        self.keep_cached(capacity - self.held_blocks());
        self.empty.retain(|number| (*number as usize) < capacity);
        for (from, block) in (capacity as u32..).zip(self.blocks.split_off(capacity)) {
            if block.holders > 0 || block.key.is_some() {
                let to = self.empty.pop().expect("what is held or cached fits");
                self.index.extend(block.key.map(|key| (key, to)));
                self.cached.extend((block.holders == 0).then_some((block.released_at, to)));
                self.blocks[to as usize] = block;
                moves.insert(from, to);
            }
        }
        leases.flat_map(|lease| &mut lease.blocks).for_each(|number| *number = *moves.get(number).unwrap_or(number));
        moves
    }

    /// Empties the stalest cached blocks, until `count` are left.
    pub fn keep_cached(&mut self, count: usize) {
        while self.cached.len() > count
            && let Some((_, number)) = self.cached.pop_first()
        {
            let Block { key, place, .. } = std::mem::take(&mut self.blocks[number as usize]);
            key.and_then(|key| self.index.remove(&key));
            place.inspect(|place| self.siblings.remove(place));
            self.empty.push(number);
        }
    }

    /// Makes the lease cover `tokens` positions. Without room for that, it changes nothing.
    pub fn grow(&mut self, lease: &mut Lease, tokens: usize) -> bool {
        let missing = tokens.div_ceil(BLOCK_TOKENS).saturating_sub(lease.blocks.len());
        let fits = self.has_room(missing);
        if fits {
            lease.blocks.extend((0..missing).map(|_| self.take()));
        }
        fits
    }

    fn take(&mut self) -> u32 {
        if self.empty.is_empty() && self.blocks.len() == self.capacity {
            self.keep_cached(self.cached.len().saturating_sub(1));
        } else if self.empty.is_empty() {
            self.empty.push(self.blocks.len() as u32);
            self.blocks.push(Block::default());
        }
        let number = self.empty.pop().expect("the caller checked for room");
        self.blocks[number as usize].holders = 1;
        number
    }

    /// Lets other sequences find the blocks that `computed` fills.
    pub fn publish(&mut self, lease: &mut Lease, computed: &[u32]) {
        for tokens in computed.chunks_exact(BLOCK_TOKENS).skip(lease.published) {
            self.publish_next(lease, tokens);
        }
    }

    /// And the one that it only begins, of a sequence that has ended.
    pub fn publish_rest(&mut self, lease: &mut Lease, computed: &[u32]) {
        let rest = &computed[lease.published * BLOCK_TOKENS..];
        if self.siblings.nearest(&lease.chain, rest).map_or(0, |(shared, _)| shared) < rest.len() {
            self.publish_next(lease, rest);
        }
    }

    fn publish_next(&mut self, lease: &mut Lease, tokens: &[u32]) {
        let (number, key) = (lease.blocks[lease.published], next_key(&lease.chain, tokens));
        // Two sequences may have computed the same block at once. The first copy stands.
        if *self.index.entry(key).or_insert(number) == number {
            let block = &mut self.blocks[number as usize];
            (block.key, block.place) = (Some(key), Some(self.siblings.insert(&lease.chain, tokens, key)));
        }
        (lease.chain, lease.published) = (key, lease.published + 1);
    }

    pub fn release(&mut self, lease: Lease) {
        // Last block first, so that a prefix is evicted from its end and its start stays of use.
        for number in lease.blocks.into_iter().rev() {
            let block = &mut self.blocks[number as usize];
            block.holders -= 1;
            if block.holders == 0 && block.key.is_some() {
                self.releases += 1;
                block.released_at = self.releases;
                self.cached.insert(self.releases, number);
            } else if block.holders == 0 {
                self.empty.push(number);
            }
        }
    }
}

#[cfg(test)]
mod tests;
