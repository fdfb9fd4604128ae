//! Which KV blocks are held, cached or free. It deals in block numbers, and never sees a tensor.
//!
//! A full block is published under a hash of its tenant and every token up to its end. It stays
//! findable after its last holder leaves, until its place is needed. A prompt that shares only the start
//! of a block gets a copy of it. The blocks of a conversation that is awaited go last, and then to host memory.

mod prefixes;
mod siblings;
mod spill;
mod window;

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use rouse_backend::{BLOCK_TOKENS, Bytes};

pub use prefixes::Prefixes;
use siblings::{Place, Siblings};
pub use spill::Spill;
pub use window::Window;
use window::{Recent, key_beside};

pub type Key = blake3::Hash;
/// A block by its number, or its content.
type Found = (Key, Result<u32, Bytes>);

/// What must be copied into a block, or out of it.
#[derive(Debug, PartialEq)]
pub enum Fill {
    FromHost(Bytes),
    FromBlock(u32),
    ToHost(Key, Rank),
}

/// The lowest is evicted first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    awaited_until: Option<Instant>,
    release: u64,
}

/// The blocks that host memory has.
#[derive(Default)]
pub struct InHost {
    pub prefixes: Prefixes,
    pub spill: Spill,
}

/// A sequence's blocks, in order. It cannot be cloned, so it cannot be released twice.
#[must_use = "return it with KvCache::release"]
pub struct Lease {
    blocks: Vec<u32>,
    published: usize,
    /// The key of the last published block, or of the tenant if there is none.
    chain: Key,
    /// Of its blocks that another sequence has published first.
    outdone: Vec<Key>,
    /// If the cache has a window.
    recent: Option<Recent>,
}

impl Lease {
    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// As long as the first. Its first block is full by the time that another has left the window, and stands in.
    pub fn second_table(&self) -> Option<impl Iterator<Item = u32>> {
        let recent = self.recent.as_ref()?;
        Some((0..self.blocks.len()).map(|place| recent.get(place).unwrap_or(self.blocks[0])))
    }
}

#[derive(Default)]
struct Block {
    holders: u32,
    key: Option<Key>,
    place: Option<Place>,
    /// Its place in `cached`, while nobody holds it.
    rank: Rank,
}

impl Block {
    fn key_if_full(&self) -> Option<Key> {
        self.key.filter(|_| self.place.as_ref().is_none_or(|(_, tokens)| tokens.len() == BLOCK_TOKENS))
    }
}

pub struct KvCache {
    capacity: usize,
    pub window: Option<Window>,
    /// Grows on demand, so that memory which is never needed is never touched.
    blocks: Vec<Block>,
    empty: Vec<u32>,
    /// Published blocks that nobody holds.
    cached: BTreeMap<Rank, u32>,
    index: HashMap<Key, u32>,
    releases: u64,
    siblings: Siblings,
    pub in_host: InHost,
    fills: Vec<(u32, Fill)>,
}

fn next_key(chain: &Key, tokens: &[u32]) -> Key {
    let mut bytes = [[0; 4]; BLOCK_TOKENS];
    bytes.iter_mut().zip(tokens).for_each(|(bytes, token)| *bytes = token.to_le_bytes());
    blake3::keyed_hash(chain.as_bytes(), bytes[..tokens.len()].as_flattened())
}

impl KvCache {
    pub fn new(capacity: usize, in_host: InHost) -> Self {
        Self {
            capacity,
            window: None,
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

    /// The full cached blocks, the last to be evicted first, and so each prefix from its start. Each is followed by its
    /// window's, if there is one, so some come twice.
    pub fn hottest(&self) -> impl Iterator<Item = (Key, u32)> {
        let full = self.cached.values().rev().filter_map(|it| Some((self.blocks[*it as usize].key_if_full()?, *it)));
        let beside =
            |key: Key| self.window.map(|_| key_beside(&key)).and_then(|key| Some((key, *self.index.get(&key)?)));
        full.flat_map(move |block| [Some(block), beside(block.0)]).flatten()
    }

    /// The copies that must be made, in this order, before anything else happens to the KV.
    pub fn take_fills(&mut self) -> Vec<(u32, Fill)> {
        std::mem::take(&mut self.fills)
    }

    pub fn held_blocks(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.cached.len()
    }

    fn has_room(&self, blocks: usize) -> bool {
        self.held_blocks() + blocks <= self.capacity
    }

    /// The most that a sequence of that length holds.
    pub fn blocks_for(&self, tokens: usize) -> usize {
        let blocks = tokens.div_ceil(BLOCK_TOKENS);
        blocks + self.window.map_or(0, |window| window.most_blocks().min(blocks))
    }

    /// On the device, or else in host memory.
    fn find(&self, key: Key) -> Option<Found> {
        let in_host = || self.in_host.prefixes.get(&key).or_else(|| self.in_host.spill.get(&key)).map(Err);
        Some((key, self.index.get(&key).copied().map(Ok).or_else(in_host)?))
    }

    /// Shortens a prefix until the window before its end is found, and gives that.
    fn find_window(&self, window: Window, found: &mut Vec<Found>) -> Vec<Found> {
        let mut recent = Vec::new();
        while found.len() - recent.len() > window.places(found.len() * BLOCK_TOKENS, 0).start {
            let place = found.len() - recent.len() - 1;
            match self.find(key_beside(&found[place].0)) {
                Some(block) => recent.push(block),
                None => _ = (found.truncate(place), recent.clear()),
            }
        }
        recent.reverse();
        recent
    }

    /// Takes room for all of `tokens`, if there is that much, and says how many of them are already
    /// computed. The last one never is, since its logits are needed.
    pub fn acquire(&mut self, tenant: &str, tokens: &[u32]) -> Option<(Lease, usize)> {
        let (root, mut found) = (blake3::hash(tenant.as_bytes()), Vec::<Found>::new());
        for block_tokens in tokens[..tokens.len() - 1].chunks_exact(BLOCK_TOKENS) {
            let Some(block) = self.find(next_key(found.last().map_or(&root, |it| &it.0), block_tokens)) else { break };
            found.push(block);
        }
        let recent = self.window.map(|window| self.find_window(window, &mut found)).unwrap_or_default();
        let (chain, whole) = (found.last().map_or(root, |it| it.0), found.len() * BLOCK_TOKENS);
        let places = self.window.map(|window| window.places(whole, tokens.len()));
        let on_device = || found.iter().chain(&recent).filter_map(|(_, place)| Some(*place.as_ref().ok()? as usize));
        let shared = on_device().filter(|number| self.blocks[*number].holders > 0).count();
        if !self.has_room(tokens.len().div_ceil(BLOCK_TOKENS) + places.as_ref().map_or(0, |it| it.len()) - shared) {
            return None;
        }
        for number in on_device() {
            let block = &mut self.blocks[number];
            if block.holders == 0 {
                self.cached.remove(&block.rank);
            }
            block.holders += 1;
        }
        let mut place = |(key, place): Found| place.unwrap_or_else(|content| self.restore(key, content));
        let blocks: Vec<u32> = found.into_iter().map(&mut place).collect();
        let recent = places.map(|it| Recent {
            first: it.start,
            blocks: recent.into_iter().map(place).collect(),
            computed: whole,
        });
        let mut lease = Lease { published: blocks.len(), blocks, chain, outdone: Vec::new(), recent };
        // Growing may evict that block, but nothing is written to it before the copy.
        let next = &tokens[whole..(whole + BLOCK_TOKENS).min(tokens.len() - 1)];
        let (shared, from) = self
            .siblings
            .nearest(&chain, next)
            .filter(|_| self.window.is_none())
            .map(|(shared, key)| (shared, self.index[&key]))
            .unzip();
        assert!(self.grow(&mut lease, tokens.len()), "the room was counted above");
        let to = lease.blocks[lease.published];
        self.fills.extend(from.filter(|from| *from != to).map(|from| (to, Fill::FromBlock(from))));
        Some((lease, whole + shared.unwrap_or_default()))
    }

    fn restore(&mut self, key: Key, content: Bytes) -> u32 {
        let number = self.take();
        self.blocks[number as usize].key = Some(key);
        self.index.insert(key, number);
        self.fills.push((number, Fill::FromHost(content)));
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
                self.cached.extend((block.holders == 0).then_some((block.rank, to)));
                self.blocks[to as usize] = block;
                moves.insert(from, to);
            }
        }
        let held = leases.flat_map(|it| it.blocks.iter_mut().chain(it.recent.iter_mut().flat_map(|it| &mut it.blocks)));
        held.for_each(|number| *number = *moves.get(number).unwrap_or(number));
        moves
    }

    /// Drops every cached block, and keeps no copy of any.
    pub fn forget(&mut self) {
        self.keep_cached(0);
        self.fills.clear();
    }

    /// Has every cached block that is awaited copied to host memory.
    pub fn spill_awaited(&mut self) {
        let awaited = self.cached.iter().rev().take_while(|(rank, _)| rank.awaited_until.is_some());
        let key = |number: u32| self.blocks[number as usize].key_if_full();
        self.fills.extend(awaited.filter_map(|(rank, number)| Some((*number, Fill::ToHost(key(*number)?, *rank)))));
    }

    /// The blocks that the lease has published are awaited until then, also those that another had published first.
    pub fn await_sequel(&mut self, lease: &Lease, until: Instant) {
        let firsts = lease.outdone.iter().filter_map(|key| self.index.get(key));
        let recent = lease.recent.iter().flat_map(|it| it.blocks.iter().take(lease.published.saturating_sub(it.first)));
        for &number in lease.blocks[..lease.published].iter().chain(firsts).chain(recent) {
            let Block { rank, holders, .. } = &mut self.blocks[number as usize];
            let was_cached = *holders == 0 && self.cached.remove(rank).is_some();
            rank.awaited_until = rank.awaited_until.max(Some(until));
            self.cached.extend(was_cached.then_some((*rank, number)));
        }
    }

    /// Blocks that have been awaited in vain become like any others.
    pub fn lapse(&mut self, now: Instant) {
        let last_plain = Rank { awaited_until: None, release: u64::MAX };
        while let Some((&rank, &number)) = self.cached.range(last_plain..).next()
            && rank.awaited_until <= Some(now)
        {
            let plain = Rank { awaited_until: None, ..rank };
            self.cached.remove(&rank);
            self.cached.insert(plain, number);
            self.blocks[number as usize].rank = plain;
        }
    }

    /// Empties the lowest cached blocks, until `count` are left.
    fn keep_cached(&mut self, count: usize) {
        while self.cached.len() > count
            && let Some((rank, number)) = self.cached.pop_first()
        {
            let block = std::mem::take(&mut self.blocks[number as usize]);
            let awaited = block.key_if_full().filter(|_| rank.awaited_until.is_some());
            self.fills.extend(awaited.map(|key| (number, Fill::ToHost(key, rank))));
            let Block { key, place, .. } = block;
            key.and_then(|key| self.index.remove(&key));
            place.inspect(|place| self.siblings.remove(place));
            self.empty.push(number);
        }
    }

    /// The blocks that each table of a lease lacks for `tokens` positions.
    pub fn missing(&self, lease: &Lease, tokens: usize) -> [usize; 2] {
        let recent = self.window.zip(lease.recent.as_ref());
        let recent = recent
            .map(|(window, it)| window.places(it.computed, tokens).end.saturating_sub(it.first + it.blocks.len()));
        [tokens.div_ceil(BLOCK_TOKENS).saturating_sub(lease.blocks.len()), recent.unwrap_or_default()]
    }

    /// Makes the lease cover `tokens` positions. Without room for that, it changes nothing.
    pub fn grow(&mut self, lease: &mut Lease, tokens: usize) -> bool {
        let [missing, of_window] = self.missing(lease, tokens);
        let fits = self.has_room(missing + of_window);
        if fits {
            lease.blocks.extend((0..missing).map(|_| self.take()));
            lease.recent.iter_mut().for_each(|recent| recent.blocks.extend((0..of_window).map(|_| self.take())));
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

    /// Lets other sequences find the blocks that `computed` fills, and frees those that it leaves behind a window.
    pub fn publish(&mut self, lease: &mut Lease, computed: &[u32]) {
        for tokens in computed.chunks_exact(BLOCK_TOKENS).skip(lease.published) {
            self.publish_next(lease, tokens);
        }
        if let Some((window, recent)) = self.window.zip(lease.recent.as_mut()) {
            let first = window.places(computed.len(), 0).start;
            recent.blocks.drain(..first - recent.first).for_each(|number| self.let_go(number));
            (recent.first, recent.computed) = (first, computed.len());
        }
    }

    /// And the one that it only begins, of a sequence that has ended.
    pub fn publish_rest(&mut self, lease: &mut Lease, computed: &[u32]) {
        let rest = &computed[lease.published * BLOCK_TOKENS..];
        let known = self.siblings.nearest(&lease.chain, rest).map_or(0, |(shared, _)| shared);
        if known < rest.len() && self.window.is_none() {
            self.publish_next(lease, rest);
        }
    }

    fn publish_next(&mut self, lease: &mut Lease, tokens: &[u32]) {
        let (number, key) = (lease.blocks[lease.published], next_key(&lease.chain, tokens));
        // Two sequences may have computed the same block at once. The first copy stands.
        if *self.index.entry(key).or_insert(number) == number {
            let block = &mut self.blocks[number as usize];
            (block.key, block.place) = (Some(key), Some(self.siblings.insert(&lease.chain, tokens, key)));
        } else {
            lease.outdone.push(key);
        }
        if let Some(number) = lease.recent.as_ref().and_then(|recent| recent.get(lease.published)) {
            let key = key_beside(&key);
            match *self.index.entry(key).or_insert(number) == number {
                true => self.blocks[number as usize].key = Some(key),
                false => lease.outdone.push(key),
            }
        }
        (lease.chain, lease.published) = (key, lease.published + 1);
    }

    pub fn release(&mut self, lease: Lease) {
        // Last block first, so that a prefix is evicted from its end and its start stays of use.
        let recent = lease.recent.into_iter().flat_map(|recent| recent.blocks);
        lease.blocks.into_iter().rev().chain(recent).for_each(|number| self.let_go(number));
    }

    fn let_go(&mut self, number: u32) {
        let block = &mut self.blocks[number as usize];
        block.holders -= 1;
        if block.holders == 0 && block.key.is_some() {
            self.releases += 1;
            block.rank.release = self.releases;
            self.cached.insert(block.rank, number);
        } else if block.holders == 0 {
            block.rank = Rank::default();
            self.empty.push(number);
        }
    }
}

#[cfg(test)]
mod tests;
