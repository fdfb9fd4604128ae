//! Which KV blocks are held, cached or free. It deals in block numbers, and never sees a tensor.
//!
//! A full block is published under a hash of its tenant and every token up to its end. It stays
//! findable after its last holder leaves, until its place is needed.

mod prefixes;

use std::collections::{BTreeMap, HashMap, HashSet};

use rouse_backend::BLOCK_TOKENS;

pub use prefixes::Prefixes;

pub type Key = blake3::Hash;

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
    /// Blocks that host memory has, and the places that have been given to some of them.
    in_host: HashSet<Key>,
    restores: Vec<(Key, u32)>,
}

fn next_key(chain: &Key, tokens: &[u32; BLOCK_TOKENS]) -> Key {
    blake3::keyed_hash(chain.as_bytes(), tokens.map(u32::to_le_bytes).as_flattened())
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
            restores: Vec::new(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn cached_blocks(&self) -> usize {
        self.cached.len()
    }

    /// The cached blocks, most recently used first, and each prefix from its start.
    pub fn hottest(&self) -> impl Iterator<Item = (Key, u32)> {
        self.cached.values().rev().filter_map(|number| Some((self.blocks[*number as usize].key?, *number)))
    }

    /// The blocks that must be filled from host memory before anything else happens to the KV.
    pub fn take_restores(&mut self) -> Vec<(Key, u32)> {
        std::mem::take(&mut self.restores)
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
        for block_tokens in tokens[..tokens.len() - 1].as_chunks().0 {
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
        let computed = lease.published * BLOCK_TOKENS;
        assert!(self.grow(&mut lease, tokens.len()), "the room was counted above");
        Some((lease, computed))
    }

    fn restore(&mut self, key: Key) -> u32 {
        let number = self.take();
        self.blocks[number as usize].key = Some(key);
        self.index.insert(key, number);
        self.restores.push((key, number));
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
            self.blocks[number as usize].key.take().and_then(|key| self.index.remove(&key));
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
        for tokens in &computed.as_chunks().0[lease.published..] {
            let number = lease.blocks[lease.published];
            lease.chain = next_key(&lease.chain, tokens);
            lease.published += 1;
            // Two sequences may have computed the same block at once. The first copy stands.
            if *self.index.entry(lease.chain).or_insert(number) == number {
                self.blocks[number as usize].key = Some(lease.chain);
            }
        }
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
mod tests {
    use super::*;

    /// Computes a prompt to its end, and returns how much of it was cached.
    fn run(cache: &mut KvCache, tenant: &str, tokens: &[u32]) -> usize {
        let (mut lease, cached) = cache.acquire(tenant, tokens).unwrap();
        cache.publish(&mut lease, tokens);
        cache.release(lease);
        assert_eq!(cache.held_blocks(), 0);
        cached
    }

    #[test]
    fn a_prefix_is_found_only_whole_and_by_its_own_tenant() {
        let prompt: Vec<u32> = (0..48).collect();
        let changed =
            |at: usize| prompt.iter().map(|token| token + u32::from(*token as usize == at)).collect::<Vec<_>>();
        for (tenant, tokens, want) in
            [("a", prompt.clone(), 32), ("b", prompt.clone(), 0), ("a", changed(20), 16), ("a", changed(0), 0)]
        {
            let mut cache = KvCache::new(8, HashSet::new());
            assert_eq!(run(&mut cache, "a", &prompt), 0);
            assert_eq!(run(&mut cache, tenant, &tokens), want);
        }
    }

    #[test]
    fn the_stalest_prefix_is_evicted_from_its_end() {
        let mut cache = KvCache::new(7, HashSet::new());
        let (old, recent) = ([1; 49], [2; 33]);
        run(&mut cache, "", &old);
        run(&mut cache, "", &recent);
        run(&mut cache, "", &[3; 33]);
        assert_eq!([run(&mut cache, "", &recent), run(&mut cache, "", &old)], [32, 32]);
    }

    #[test]
    fn held_blocks_are_shared_but_never_given_away() {
        let mut cache = KvCache::new(4, HashSet::new());
        let (mut first, _) = cache.acquire("", &[1; 33]).unwrap();
        cache.publish(&mut first, &[1; 33]);
        assert!(cache.acquire("", &[2; 17]).is_none());
        let (mut second, _) = cache.acquire("", &[1; 33]).unwrap();
        assert_eq!(first.blocks()[..2], second.blocks()[..2]);
        assert!(!cache.grow(&mut second, 49));
        cache.release(first);
        assert!(cache.grow(&mut second, 49));
        cache.release(second);
        assert_eq!(cache.held_blocks(), 0);
    }

    #[test]
    fn shrinking_moves_what_is_held_and_the_freshest_prefixes_down() {
        let mut cache = KvCache::new(12, HashSet::new());
        run(&mut cache, "", &[1; 65]);
        run(&mut cache, "", &[2; 33]);
        let (mut lease, _) = cache.acquire("", &[3; 33]).unwrap();
        let before = lease.blocks().to_vec();
        let moves = cache.resize(5, [&mut lease].into_iter());
        assert_eq!(lease.blocks(), before.iter().map(|block| moves[block]).collect::<Vec<_>>());
        assert!(moves.values().all(|to| *to < 5) && !cache.grow(&mut lease, 81));
        cache.release(lease);
        assert_eq!([run(&mut cache, "", &[2; 33]), run(&mut cache, "", &[1; 33])], [32, 0]);
    }
}
