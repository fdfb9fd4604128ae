//! The blocks that follow each prefix, in the order of their tokens. The one that shares the most with a prompt's next
//! tokens is then one of their two neighbours.

use std::collections::BTreeMap;

use super::Key;

/// The key of the prefix before a block, and the block's tokens.
pub type Place = ([u8; 32], Vec<u32>);

#[derive(Default)]
pub struct Siblings(BTreeMap<Place, Key>);

impl Siblings {
    pub fn insert(&mut self, parent: &Key, tokens: &[u32], key: Key) -> Place {
        let place = (*parent.as_bytes(), tokens.to_vec());
        self.0.insert(place.clone(), key);
        place
    }

    pub fn remove(&mut self, place: &Place) {
        self.0.remove(place);
    }

    /// How many of `tokens` the best block after `parent` begins with, and its key.
    pub fn nearest(&self, parent: &Key, tokens: &[u32]) -> Option<(usize, Key)> {
        let own = (*parent.as_bytes(), tokens.to_vec());
        let neighbours = self.0.range(..&own).next_back().into_iter().chain(self.0.range(&own..).next());
        let shared = |other: &[u32]| other.iter().zip(tokens).take_while(|(one, other)| one == other).count();
        let found =
            neighbours.filter(|((parent, _), _)| *parent == own.0).map(|((_, other), key)| (shared(other), *key));
        found.filter(|(count, _)| *count > 0).max_by_key(|(count, _)| *count)
    }
}
