//! The tokens of the pieces of prompts that have been seen, such as a list of tools or an earlier turn.
//!
//! A tokenizer cuts a text at its added tokens before it does anything else. So a piece from one control token to the
//! next has the same tokens wherever it stands.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use lru::LruCache;
use tokenizers::AddedToken;

/// 4 MiB for each tokenizer. Beyond it, the pieces least recently used are forgotten.
const MAX_TOKENS: usize = 1 << 20;
/// What keeping a piece takes besides its tokens, in tokens.
const ENTRY_TOKENS: usize = 32;

struct Known {
    pieces: LruCache<blake3::Hash, Arc<[u32]>>,
    tokens: usize,
}

pub struct Pieces {
    /// As the tokenizer looks for them, and whether a text may be cut before each.
    added: AhoCorasick,
    begins_piece: Vec<bool>,
    known: Mutex<Known>,
}

impl Pieces {
    pub fn new(added: &[AddedToken], is_control: impl Fn(&AddedToken) -> bool) -> Result<Self, BuildError> {
        let added = || added.iter().filter(|token| !token.normalized);
        Ok(Self {
            added: AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(added().map(|it| &it.content))?,
            // The others depend on what comes before them.
            begins_piece: added().map(|token| is_control(token) && !token.lstrip && !token.single_word).collect(),
            known: Mutex::new(Known { pieces: LruCache::unbounded(), tokens: 0 }),
        })
    }

    pub fn cut<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let starts = self.added.find_iter(text).filter(|it| self.begins_piece[it.pattern()]).map(|it| it.start());
        starts.chain([text.len()]).scan(0, move |start, end| Some(&text[std::mem::replace(start, end)..end]))
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, key: &blake3::Hash) -> Option<Arc<[u32]>> {
        self.known().pieces.get(key).cloned()
    }

    pub fn keep(&self, key: blake3::Hash, piece: &[u32]) {
        let Known { pieces, tokens } = &mut *self.known();
        *tokens += piece.len() + ENTRY_TOKENS;
        *tokens -= pieces.put(key, piece.into()).map_or(0, |same| same.len() + ENTRY_TOKENS);
        while *tokens > MAX_TOKENS {
            *tokens -= pieces.pop_lru().map_or(*tokens, |(_, oldest)| oldest.len() + ENTRY_TOKENS);
        }
    }
}
