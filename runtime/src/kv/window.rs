//! The blocks of the layers that see only a window. A sequence holds just those about its position, and gives the others
//! to the prefix cache as it goes. So a cached prefix is of use only as far as the window before its end is there too.

use std::collections::VecDeque;
use std::ops::Range;

use rouse_backend::BLOCK_TOKENS;

use super::Key;

#[derive(Clone, Copy)]
pub struct Window {
    pub tokens: usize,
    /// How far a sequence may be taken beyond what is computed.
    pub ahead: usize,
}

impl Window {
    /// The places that a sequence of that length needs blocks for.
    pub(super) fn places(self, computed: usize, length: usize) -> Range<usize> {
        (computed + 1).saturating_sub(self.tokens) / BLOCK_TOKENS
            ..length.min(computed + self.ahead).div_ceil(BLOCK_TOKENS)
    }

    pub(super) fn most_blocks(self) -> usize {
        self.tokens.saturating_add(self.ahead) / BLOCK_TOKENS + 2
    }
}

/// Of the block that has the same tokens as the one with this key.
pub fn key_beside(key: &Key) -> Key {
    blake3::keyed_hash(key.as_bytes(), b"w")
}

/// A sequence's, from the place `first` on.
pub struct Recent {
    pub first: usize,
    pub blocks: VecDeque<u32>,
    pub computed: usize,
}

impl Recent {
    pub fn get(&self, place: usize) -> Option<u32> {
        self.blocks.get(place.checked_sub(self.first)?).copied()
    }
}
