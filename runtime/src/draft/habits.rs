//! What a tenant's replies usually do at each kind of place in a grammar, such as how they close a string.

use std::num::NonZeroUsize;

use lru::LruCache;

use super::kind::Class;
use super::lookup::{Found, Support};

const MAX_PLACES: NonZeroUsize = NonZeroUsize::new(512).unwrap();
/// The most that a token's lead may be, which is also the longest match that a lookup tells apart.
const MAX_LEAD: usize = 8;
/// The tokens that compete at a place.
const RIVALS: usize = 3;

/// A mask's hash, and the last token. Other grammars have the same masks at like places.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place(u64, Class);

impl Place {
    pub fn of(mask: &[u32], last: Class) -> Self {
        let mix = |hash: u64, [low, high]: &[u32; 2]| {
            (hash.rotate_left(23) ^ (u64::from(*high) << 32 | u64::from(*low))).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        Self(mask.as_chunks().0.iter().fold(0, mix), last)
    }
}

/// At each place, the most frequent tokens and their leads over the rest.
pub struct Habits(LruCache<Place, [(u32, usize); RIVALS]>);

impl Default for Habits {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_PLACES))
    }
}

impl Habits {
    pub fn find(&self, place: &Place) -> Option<Found> {
        let rivals = self.0.peek(place)?;
        let &(token, lead) = rivals.iter().max_by_key(|(_, lead)| *lead).filter(|(_, lead)| *lead > 0)?;
        let is_alone = rivals.iter().all(|(other, lead)| *other == token || *lead == 0);
        Some(Found { token, length: lead, support: if is_alone { Support::Alone } else { Support::Disputed } })
    }

    pub fn add(&mut self, place: Place, token: u32) {
        let rivals = self.0.get_or_insert_mut(place, Default::default);
        let own = rivals.iter().position(|(known, _)| *known == token);
        match own.or_else(|| rivals.iter().position(|(_, lead)| *lead == 0)) {
            Some(own) => rivals[own] = (token, MAX_LEAD.min(rivals[own].1 + 1)),
            None => rivals.iter_mut().for_each(|(_, lead)| *lead -= 1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequent_token_outlasts_many_rare_ones_and_stays_at_its_place() {
        let (mut habits, place) = (Habits::default(), |word| Place::of(&[word, 0], Class::Letters));
        (100..200).flat_map(|rare| [7, rare, rare + 100]).for_each(|token| habits.add(place(1), token));
        assert_eq!([1, 2].map(|word| habits.find(&place(word)).map(|it| it.token)), [Some(7), None]);
    }
}
