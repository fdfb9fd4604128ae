//! Which KV blocks are held, cached or free. It deals in block numbers, and never sees a tensor.
//!
//! A full block is published under a hash of its tenant and every token up to its end. It stays
//! findable after its last holder leaves, until its place is needed.

use std::collections::{BTreeMap, HashMap};

use rouse_backend::BLOCK_TOKENS;

type Key = blake3::Hash;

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
}

fn next_key(chain: &Key, tokens: &[u32; BLOCK_TOKENS]) -> Key {
    blake3::keyed_hash(chain.as_bytes(), tokens.map(u32::to_le_bytes).as_flattened())
}

impl KvCache {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            empty: Vec::new(),
            cached: BTreeMap::new(),
            index: HashMap::new(),
            releases: 0,
        }
    }

    pub fn touched_blocks(&self) -> usize {
        self.blocks.len()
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
        let mut lease = Lease { blocks: Vec::new(), published: 0, chain: blake3::hash(tenant.as_bytes()) };
        for block_tokens in tokens[..tokens.len() - 1].as_chunks().0 {
            let key = next_key(&lease.chain, block_tokens);
            let Some(block) = self.index.get(&key) else { break };
            lease.blocks.push(*block);
            lease.chain = key;
        }
        lease.published = lease.blocks.len();
        let shared = lease.blocks.iter().filter(|block| self.blocks[**block as usize].holders > 0).count();
        if !self.has_room(tokens.len().div_ceil(BLOCK_TOKENS) - shared) {
            return None;
        }
        for block in &lease.blocks {
            let block = &mut self.blocks[*block as usize];
            if block.holders == 0 {
                self.cached.remove(&block.released_at);
            }
            block.holders += 1;
        }
        let computed = lease.published * BLOCK_TOKENS;
        assert!(self.grow(&mut lease, tokens.len()), "the room was counted above");
        Some((lease, computed))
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
        let number = self.empty.pop().unwrap_or_else(|| {
            if self.blocks.len() == self.capacity {
                return self.cached.pop_first().expect("the caller checked for room").1;
            }
            self.blocks.push(Block::default());
            self.blocks.len() as u32 - 1
        });
        let block = &mut self.blocks[number as usize];
        if let Some(key) = block.key.take() {
            self.index.remove(&key);
        }
        block.holders = 1;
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
            let mut cache = KvCache::new(8);
            assert_eq!(run(&mut cache, "a", &prompt), 0);
            assert_eq!(run(&mut cache, tenant, &tokens), want);
        }
    }

    #[test]
    fn the_stalest_prefix_is_evicted_from_its_end() {
        let mut cache = KvCache::new(7);
        let (old, recent) = ([1; 49], [2; 33]);
        run(&mut cache, "", &old);
        run(&mut cache, "", &recent);
        run(&mut cache, "", &[3; 33]);
        assert_eq!([run(&mut cache, "", &recent), run(&mut cache, "", &old)], [32, 32]);
    }

    #[test]
    fn held_blocks_are_shared_but_never_given_away() {
        let mut cache = KvCache::new(4);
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
}
