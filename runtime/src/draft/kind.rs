//! What is known of a proposal besides its token. Proposals of one kind are taken to be equally likely.

use std::collections::HashMap;

use super::lookup::Support;
use crate::meter::Ratio;

/// The outcomes that a first estimate of a chance counts for.
const PRIOR_WEIGHT: f32 = 3.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Own,
    History,
    Grammar,
    Habit,
    Number,
    Model,
}

/// What a token's text is like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Digits,
    /// It goes on with a word, or begins one where there is no space.
    Letters,
    LowerWord,
    UpperWord,
    Space,
    /// It has a double quote, and so most often opens or closes a string.
    Quote,
    Other,
}

impl Class {
    pub fn of(text: &[u8]) -> Self {
        match text {
            _ if text.contains(&b'"') => Self::Quote,
            [b'0'..=b'9', ..] | [b' ', b'0'..=b'9', ..] => Self::Digits,
            [b'a'..=b'z' | b'A'..=b'Z' | b'_' | 0x80.., ..] => Self::Letters,
            [b' ', b'a'..=b'z', ..] => Self::LowerWord,
            [b' ', b'A'..=b'Z', ..] => Self::UpperWord,
            [b' '] => Self::Space,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub source: Source,
    /// The match's length, in powers of two.
    pub doublings: u32,
    pub support: Support,
    pub is_narrow: bool,
    /// Whether another source proposes the same.
    pub is_seconded: bool,
    /// Of the last token, and of the proposal.
    pub classes: Option<[Class; 2]>,
}

impl Kind {
    fn prior(self) -> f32 {
        let miss = [0.85, 0.65, 0.4, 0.2][self.doublings as usize];
        1.0 - miss * if self.is_narrow { 0.5 } else { 1.0 } * if self.is_seconded { 0.5 } else { 1.0 }
    }

    /// Each estimate starts from the one before it, which has more outcomes behind it.
    fn broad_to_exact(self) -> [Self; 2] {
        [Self { classes: None, ..self }, self]
    }
}

/// How often each kind has been right, lately.
#[derive(Default)]
pub struct Hits(HashMap<Kind, Ratio>);

impl Hits {
    pub fn chance(&self, kind: Kind) -> f32 {
        let refine = |prior, kind| self.0.get(&kind).map_or(prior, |hits| hits.beside(prior, PRIOR_WEIGHT));
        kind.broad_to_exact().into_iter().fold(kind.prior(), refine)
    }

    pub fn add(&mut self, kind: Kind, is_hit: bool) {
        kind.broad_to_exact().into_iter().for_each(|kind| self.0.entry(kind).or_default().add(is_hit.into(), 1.0));
    }
}
