//! Compiles one model's grammars, away from the engine's thread.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use lru::LruCache;
use rouse_grammar::{Compiler, Matcher};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::heap;
use crate::load::Notes;

/// New grammars that compile at once. More would only take cores from the engine.
const PARALLEL_COMPILES: usize = 4;
const MAX_KNOWN: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct Grammars {
    notes: Arc<Notes>,
    /// Made for the first grammar, since sorting the vocabulary would otherwise delay every wake.
    compiler: OnceLock<Result<Compiler, rouse_grammar::Error>>,
    turns: Arc<Semaphore>,
    /// Grammars that have compiled before. They take no turn, so slow new ones cannot hold them up.
    known: Mutex<LruCache<blake3::Hash, ()>>,
}

impl Grammars {
    pub fn new(notes: Arc<Notes>) -> Arc<Self> {
        let turns = Arc::new(Semaphore::new(PARALLEL_COMPILES));
        Arc::new(Self { notes, compiler: OnceLock::new(), turns, known: Mutex::new(LruCache::new(MAX_KNOWN)) })
    }

    /// A matcher that has followed the tokens already generated.
    pub async fn matcher(self: Arc<Self>, grammar: String, generated: Vec<u32>) -> Result<Matcher, Status> {
        let key = blake3::hash(grammar.as_bytes());
        let is_known = self.known.lock().unwrap_or_else(PoisonError::into_inner).get(&key).is_some();
        let turn = if is_known { None } else { self.turns.clone().acquire_owned().await.ok() };
        let compile = move || {
            let _turn = turn;
            let Notes { token_bytes, token_lengths, end_tokens, .. } = &*self.notes;
            let compiler = self
                .compiler
                .get_or_init(|| Compiler::new(token_bytes, token_lengths, end_tokens).inspect(|_| heap::trim()));
            let mut matcher = compiler.as_ref().map_err(Clone::clone)?.matcher(&grammar)?;
            self.known.lock().unwrap_or_else(PoisonError::into_inner).put(key, ());
            generated.into_iter().try_for_each(|token| matcher.accept(token)).map(|()| matcher)
        };
        let outcome =
            tokio::task::spawn_blocking(compile).await.map_err(|error| Status::internal(error.to_string()))?;
        outcome
            .map_err(|error| Status::invalid_argument(format!("the schema cannot be compiled: {error}; simplify it")))
    }
}
