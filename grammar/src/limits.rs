//! Bounds on XGrammar's work. Past one it is really stopped, and its memory is freed.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

use crate::bridge;

/// The stack that any thread needs which compiles or validates a schema. Only what is used is resident.
pub const THREAD_STACK_BYTES: usize = 128 << 20;

/// Work within this waits for nothing. It is some hundreds of ordinary tools.
const QUICK: Allowance = Allowance { time: Duration::from_millis(500), mebibytes: 128 };
const FULL: Allowance = Allowance { time: Duration::from_secs(5), mebibytes: 512 };
/// Each holds two threads while it waits for its turn.
pub const MAX_SLOW: usize = 8;

#[derive(Clone, Copy)]
pub struct Allowance {
    /// Of the processor, so that a busy machine refuses nothing more than an idle one.
    pub time: Duration,
    pub mebibytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it takes more than the limit of {0:?} of processor time")]
    TooSlow(Duration),
    #[error("it takes more than the limit of {0} MiB of memory")]
    TooLarge(u32),
    #[error("{MAX_SLOW} other slow schemas are waiting to be compiled")]
    Busy,
}

struct OnDrop(fn());

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0();
    }
}

type Watcher = Box<dyn FnOnce(u8)>;

thread_local! {
    static WATCHER: Cell<Option<Watcher>> = const { Cell::new(None) };
}

/// Called in the middle of XGrammar's work, when this thread's allowance is spent.
pub fn on_spent(cause: u8) {
    if let Some(watcher) = WATCHER.take() {
        watcher(cause);
    }
}

impl Allowance {
    /// Once it is spent, all of this crate's calls within `work` fail, and a matcher that was in use is spoilt.
    /// Allowances do not nest.
    pub fn bound<T>(self, work: impl FnOnce() -> T) -> Result<T, Refusal> {
        bridge::begin_allowance(self.time.as_nanos() as i64, i64::from(self.mebibytes) << 20);
        let _even_after_a_panic = OnDrop(|| _ = bridge::end_allowance());
        let outcome = work();
        match bridge::end_allowance() {
            0 => Ok(outcome),
            cause => Err(self.refusal(cause)),
        }
    }

    fn refusal(self, cause: u8) -> Refusal {
        if cause == 1 { Refusal::TooSlow(self.time) } else { Refusal::TooLarge(self.mebibytes) }
    }
}

/// Runs work that checks or compiles. If it is not quick it starts again in the slow lane: one at a time in the whole
/// process, and behind all other threads.
///
/// Freeing a whole allowance takes half a second, so a refusal does not wait for `work` to return. Any other outcome
/// comes after `work` has been dropped.
pub fn limited<T: Send + 'static>(work: impl Fn() -> T + Send + 'static) -> Result<T, Refusal> {
    static SLOW: AtomicUsize = AtomicUsize::new(0);
    static LANE: Mutex<()> = Mutex::new(());

    QUICK.bound(&work).or_else(|_| {
        let place = OnDrop(|| _ = SLOW.fetch_sub(1, Ordering::Relaxed));
        if SLOW.fetch_add(1, Ordering::Relaxed) >= MAX_SLOW {
            return Err(Refusal::Busy);
        }
        let (sender, outcomes) = mpsc::channel();
        let slowly = move || {
            let (held, early) = ((place, LANE.lock().unwrap_or_else(PoisonError::into_inner)), sender.clone());
            WATCHER.set(Some(Box::new(move |cause| _ = early.send(Err(FULL.refusal(cause))))));
            // Elsewhere a priority belongs to the whole process.
            if cfg!(target_os = "linux") {
                rustix::process::nice(10).ok();
            }
            let outcome = FULL.bound(work);
            drop(held);
            sender.send(outcome).ok();
        };
        // A thread of its own, since a priority cannot be raised again.
        let thread = std::thread::Builder::new().name("slow-grammar".into()).stack_size(THREAD_STACK_BYTES);
        let thread = thread.spawn(slowly).map_err(|_| Refusal::Busy)?;
        outcomes.recv().unwrap_or_else(|_| std::panic::resume_unwind(thread.join().expect_err("it has sent nothing")))
    })
}
