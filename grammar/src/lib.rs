//! XGrammar behind a safe interface. A grammar is written as structural-tag JSON.
//!
//! Checking and compiling can take long, so they belong within [`limited`], on a thread that nothing else waits for.

mod any_order;
mod bridge;
mod limits;

pub use any_order::{Occurs, any_order, loosened};
use cxx::UniquePtr;
pub use limits::{Allowance, MAX_SLOW, Refusal, THREAD_STACK_BYTES, limited};
// Links the library that the bridge calls.
use rouse_xgrammar_upstream as _;

/// Bounds one compiler's cache. Beyond it, the masks least recently used are computed again.
const CACHE_BYTES: usize = 96 << 20;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<cxx::Exception> for Error {
    fn from(exception: cxx::Exception) -> Self {
        Self(exception.what().trim().to_owned())
    }
}

/// Checks that a grammar can be compiled. It needs no vocabulary.
pub fn check(grammar: &str) -> Result<(), Error> {
    Ok(bridge::check(grammar)?)
}

/// Compiles grammars for one vocabulary. It keeps the masks of each rule, so a tool that it has seen in any
/// grammar needs none computed.
pub struct Compiler {
    inner: UniquePtr<bridge::Compiler>,
    mask_words: usize,
}

impl Compiler {
    /// `bytes` holds every token's, end to end. A token without any is never allowed, except that
    /// `end_tokens` are allowed wherever the grammar may end.
    pub fn new(bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<Self, Error> {
        let lengths: Vec<usize> = lengths.iter().map(|length| *length as usize).collect();
        if lengths.iter().sum::<usize>() != bytes.len() {
            return Err(Error("the tokens' lengths do not add up to their bytes".to_owned()));
        }
        let inner = bridge::new_compiler(bytes, &lengths, end_tokens, CACHE_BYTES)?;
        Ok(Self { inner, mask_words: lengths.len().div_ceil(32) })
    }

    pub fn compile(&self, grammar: &str) -> Result<Grammar, Error> {
        Ok(Grammar { inner: bridge::compile(&self.inner, grammar)?, mask_words: self.mask_words })
    }
}

pub struct Grammar {
    inner: UniquePtr<bridge::CompiledGrammar>,
    mask_words: usize,
}

impl Grammar {
    pub fn memory_bytes(&self) -> usize {
        bridge::memory_bytes(&self.inner)
    }

    /// A matcher at its start.
    pub fn matcher(&self) -> Result<Matcher, Error> {
        Ok(Matcher { inner: bridge::new_matcher(&self.inner)?, mask: vec![0; self.mask_words] })
    }
}

/// Follows one output through a grammar.
pub struct Matcher {
    inner: UniquePtr<bridge::GrammarMatcher>,
    mask: Vec<u32>,
}

impl Matcher {
    /// Advances by a token. One that the grammar forbids is an error, and changes nothing.
    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        match bridge::accept(self.inner.pin_mut(), token)? {
            true => Ok(()),
            false => Err(Error("the grammar does not allow the token".to_owned())),
        }
    }

    /// The tokens that may come next: token `t` is bit `t % 32` of word `t / 32`.
    pub fn mask(&mut self) -> Result<&[u32], Error> {
        bridge::fill_mask(self.inner.pin_mut(), &mut self.mask)?;
        Ok(&self.mask)
    }

    /// Takes back the last tokens that it accepted.
    pub fn roll_back(&mut self, tokens: usize) -> Result<(), Error> {
        Ok(bridge::roll_back(self.inner.pin_mut(), tokens)?)
    }
}
