//! The tokens of the pieces of prompts that have been seen, such as a list of tools or an earlier turn.
//!
//! A tokenizer cuts a text at its added tokens before it does anything else. So a piece from one control token to the
//! next has the same tokens wherever it stands.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use tokenizers::AddedToken;

use crate::memo::Memo;

/// 4 MiB for each tokenizer.
const MAX_TOKENS: usize = 1 << 20;
/// What keeping a piece takes besides its tokens, in tokens.
const ENTRY_TOKENS: usize = 32;

pub struct Pieces {
    /// As the tokenizer looks for them, and whether a text may be cut before each.
    added: AhoCorasick,
    begins_piece: Vec<bool>,
    known: Memo<Arc<[u32]>>,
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
            known: Memo::new(MAX_TOKENS),
        })
    }

    pub fn cut<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let starts = self.added.find_iter(text).filter(|it| self.begins_piece[it.pattern()]).map(|it| it.start());
        starts.chain([text.len()]).scan(0, move |start, end| Some(&text[std::mem::replace(start, end)..end]))
    }

    pub fn get(&self, key: &blake3::Hash) -> Option<Arc<[u32]>> {
        self.known.get(key)
    }

    pub fn keep(&self, key: blake3::Hash, piece: &[u32]) {
        self.known.keep(key, piece.into(), piece.len() + ENTRY_TOKENS);
    }
}
