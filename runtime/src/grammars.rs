//! Compiles one model's grammars, away from the engine's thread, and keeps them.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use lru::LruCache;
use rouse_grammar::{Compiler, Grammar, Refusal, limited};
use tonic::Status;

use crate::heap;
use crate::load::Notes;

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
        Arc::new(Self { notes, compiler: OnceLock::new(), kept })
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A new grammar starts to compile at once. Admission bounds how many do.
    pub fn get(self: &Arc<Self>, text: String) -> Compiling {
        let (key, mut kept) = (blake3::hash(text.as_bytes()), self.kept());
        if let Some((known, _)) = kept.entries.get(&key) {
            return known.clone();
        }
        let own = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let outcome = own.compile(&text);
            own.settle(key, &outcome);
            outcome
        });
        let compiling = task.map(|ended| ended.map_err(|error| Status::internal(error.to_string()))?).boxed().shared();
        kept.entries.put(key, (compiling.clone(), 0));
        compiling
    }

    fn compile(&self, text: &str) -> Result<Arc<Grammar>, Status> {
        let Notes { token_bytes, token_lengths, end_tokens, .. } = &*self.notes;
        let compiler = self
            .compiler
            .get_or_init(|| Compiler::new(token_bytes, token_lengths, end_tokens).inspect(|_| heap::trim()));
        let compiler = compiler.as_ref().map_err(unusable)?;
        limited(|| compiler.compile(text))
            .inspect_err(|_| heap::trim())
            .map_err(refused)?
            .map(Arc::new)
            .map_err(unusable)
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
