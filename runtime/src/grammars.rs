//! Compiles one model's grammars, away from the engine's thread, and keeps them.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use lru::LruCache;
use rouse_grammar::{Compiler, Grammar, MAX_SLOW, Refusal, limited};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::heap;
use crate::load::Notes;

/// New grammars that compile at once: four beside all that may be slow. Beyond those that may wait too, a request goes
/// back to its queue.
const MAX_AT_ONCE: usize = MAX_SLOW + 4;
const MAX_UNFINISHED: usize = 64;
/// Beyond this, the grammars least recently used are compiled again.
const MAX_KEPT_BYTES: usize = 160 << 20;
/// What a grammar counts for at least, so that refusals are bounded too.
const ENTRY_BYTES: usize = 16 << 10;

/// A grammar as it compiles, once for all who ask.
pub type Compiling = Shared<BoxFuture<'static, Result<Arc<Grammar>, Status>>>;

struct Kept {
    entries: LruCache<blake3::Hash, (Compiling, usize)>,
    bytes: usize,
}

pub struct Grammars {
    notes: Arc<Notes>,
    /// Made for the first grammar, since sorting the vocabulary would otherwise delay every wake.
    compiler: OnceLock<Result<Compiler, rouse_grammar::Error>>,
    kept: Mutex<Kept>,
    places: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

pub fn refused(refusal: Refusal) -> Status {
    match refusal {
        Refusal::Busy => Status::resource_exhausted(format!("{refusal}; try again")),
        _ => unusable(refusal),
    }
}

fn unusable(cause: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("the schemas cannot be compiled: {cause}; simplify them, or offer fewer tools"))
}

impl Grammars {
    pub fn new(notes: Arc<Notes>) -> Arc<Self> {
        let kept = Mutex::new(Kept { entries: LruCache::unbounded(), bytes: 0 });
        let [places, turns] = [MAX_UNFINISHED, MAX_AT_ONCE].map(|count| Arc::new(Semaphore::new(count)));
        Arc::new(Self { notes, compiler: OnceLock::new(), kept, places, turns })
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A new grammar is compiled even if all who asked for it hang up, so it needs a place of its own.
    pub fn get(self: &Arc<Self>, text: String) -> Result<Compiling, Status> {
        let (key, mut kept) = (blake3::hash(text.as_bytes()), self.kept());
        if let Some((known, _)) = kept.entries.get(&key) {
            return Ok(known.clone());
        }
        let place = self.places.clone().try_acquire_owned().map_err(|_| Status::unavailable("the worker is full"))?;
        let own = self.clone();
        let task = tokio::spawn(async move {
            let turn = own.turns.clone().acquire_owned().await;
            let compile = move || {
                let (_held, outcome) = ((place, turn), own.clone().compile(text));
                own.settle(key, &outcome);
                outcome
            };
            tokio::task::spawn_blocking(compile).await
        });
        let compiling =
            async { task.await.flatten().map_err(|error| Status::internal(error.to_string()))? }.boxed().shared();
        kept.entries.put(key, (compiling.clone(), 0));
        Ok(compiling)
    }

    fn compiler(&self) -> Result<&Compiler, Status> {
        let Notes { token_bytes, token_lengths, end_tokens, .. } = &*self.notes;
        let make = || Compiler::new(token_bytes, token_lengths, end_tokens).inspect(|_| heap::trim());
        self.compiler.get_or_init(make).as_ref().map_err(unusable)
    }

    fn compile(self: Arc<Self>, text: String) -> Result<Arc<Grammar>, Status> {
        // Making it is no part of any grammar's allowance.
        self.compiler()?;
        let compile = move || self.compiler()?.compile(&text).inspect_err(|_| heap::trim()).map_err(unusable);
        limited(compile).map_err(refused)?.map(Arc::new)
    }

    /// Counts a grammar's size, now that it is known. One that was turned away may be tried again.
    fn settle(&self, key: blake3::Hash, outcome: &Result<Arc<Grammar>, Status>) {
        let Kept { entries, bytes } = &mut *self.kept();
        if outcome.as_ref().is_err_and(|status| status.code() == tonic::Code::ResourceExhausted) {
            *bytes -= entries.pop(&key).map_or(0, |(_, size)| size);
        } else if let Some((_, size @ 0)) = entries.peek_mut(&key) {
            *size = ENTRY_BYTES + outcome.as_ref().map_or(0, |grammar| grammar.memory_bytes());
            *bytes += *size;
        }
        while *bytes > MAX_KEPT_BYTES {
            *bytes -= entries.pop_lru().map_or(*bytes, |(_, (_, size))| size);
        }
    }
}
