//! A timer for each of many owners, and which of them is due first.
//!
//! It is a tournament tree. Unlike a heap it moves a timer in place, so that none is stale, and the nodes
//! that a change visits follow from the owner alone, so that the processor can load them all at once.

use std::hint::select_unpredictable;
use std::time::Duration;

/// Nanoseconds in the upper half and the owner in the lower, so that one comparison decides a match.
type Entry = u128;

const UNSET: Entry = Entry::MAX;
/// A bracket's new leader is due after about this many other timers.
const BRACKETS: usize = 16;

#[derive(Default)]
pub struct Timers {
    /// The second half has a leaf for each owner. Node `n` holds the lesser of `2n` and `2n + 1`.
    nodes: Vec<Entry>,
}

impl Timers {
    /// The earliest time and its owner: of equals, the lowest.
    pub fn first(&self) -> Option<(Duration, usize)> {
        self.read(1)
    }

    pub fn get(&self, owner: usize) -> Option<Duration> {
        self.read(self.nodes.len() / 2 + owner).map(|(time, _)| time)
    }

    /// The owner that is first in the same bracket as `owner`. It is likely to be due soon.
    pub fn leader_near(&self, owner: usize) -> Option<usize> {
        let leaves = self.nodes.len() / 2;
        self.read((leaves + owner) >> (leaves / BRACKETS).max(1).ilog2()).map(|(_, leader)| leader)
    }

    pub fn set(&mut self, owner: usize, time: Option<Duration>) {
        while owner >= self.nodes.len() / 2 {
            self.double();
        }
        let nanos = |time: Duration| time.as_nanos().min(u64::MAX.into());
        let mut winner = time.map_or(UNSET, |time| nanos(time) << 64 | owner as Entry);
        let mut node = self.nodes.len() / 2 + owner;
        while node > 0 && self.nodes[node] != winner {
            self.nodes[node] = winner;
            let rival = self.nodes[node ^ 1];
            winner = select_unpredictable(rival < winner, rival, winner);
            node /= 2;
        }
    }

    fn read(&self, node: usize) -> Option<(Duration, usize)> {
        let entry = *self.nodes.get(node).filter(|entry| **entry != UNSET)?;
        Some((Duration::from_nanos((entry >> 64) as u64), entry as u64 as usize))
    }

    fn double(&mut self) {
        let (leaves, old) = (self.nodes.len().max(1), std::mem::take(&mut self.nodes));
        self.nodes = vec![UNSET; 2 * leaves];
        self.nodes[leaves..][..old.len() / 2].copy_from_slice(&old[old.len() / 2..]);
        for node in (1..leaves).rev() {
            self.nodes[node] = self.nodes[2 * node].min(self.nodes[2 * node + 1]);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_first_is_the_earliest_as_timers_are_set_moved_and_cleared_and_owners_added() {
        let (mut rng, mut timers, mut plain) = (StdRng::seed_from_u64(0), Timers::default(), BTreeMap::new());
        assert_eq!(timers.first(), None);
        for step in 0..5000 {
            let owner = rng.random_range(0..=step / 50);
            let time = rng.random_bool(0.6).then(|| Duration::from_millis(700) * rng.random_range(0..30));
            timers.set(owner, time);
            plain.insert(owner, time);
            let earliest = plain.iter().filter_map(|(owner, time)| Some(((*time)?, *owner))).min();
            assert_eq!((timers.first(), timers.get(owner)), (earliest, time), "step {step}");
        }
    }
}
