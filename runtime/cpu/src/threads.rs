//! The threads that share a step's work.
//!
//! A step has hundreds of parallel sections of some microseconds each, less than a general pool
//! takes to wake. So helpers spin briefly before they sleep. Tasks are claimed one at a time and the
//! caller works too, so a helper that the system has not scheduled delays nobody.

use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the pause between two steps, and short enough that an idle worker uses no CPU.
const SPIN: Duration = Duration::from_millis(2);
const SPINS_PER_YIELD: u32 = 256;

type Task<'a> = dyn Fn(usize) + Sync + 'a;

thread_local! {
    /// Among the threads of its pool, where the caller is the first.
    static NUMBER: Cell<usize> = const { Cell::new(0) };
}

/// Items that are each taken once, by any thread. Locks would cost more than many a task, since cores would have to pass
/// their lines to each other. An item that is not taken is leaked.
struct Items<T>(Vec<ManuallyDrop<T>>);

// SAFETY: a thread can only move an item out.
unsafe impl<T: Send> Sync for Items<T> {}

impl<T> Items<T> {
    /// # Safety
    /// Once for each index.
    unsafe fn take(&self, index: usize) -> T {
        // SAFETY: the item is still there, and the list never drops it.
        unsafe { std::ptr::read(&*self.0[index]) }
    }
}

struct Shared {
    /// The section's task and how many times it runs. Written only while `unfinished` is 0, and read
    /// only by a thread that holds a claim.
    section: UnsafeCell<(*const Task<'static>, usize)>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

// SAFETY: the counters order all access to `section`, as its comment says, and the task is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Shared {
    /// Runs one task if there is any.
    fn work(&self) -> bool {
        let Ok(unclaimed) = self.unclaimed.fetch_update(Acquire, Relaxed, |count| count.checked_sub(1)) else {
            return false;
        };
        // SAFETY: the claim keeps `unfinished` above 0, so `run` has not returned: the section is
        // not being written, and its task is still borrowed.
        let (task, count) = unsafe { (&*(*self.section.get()).0, (*self.section.get()).1) };
        if catch_unwind(AssertUnwindSafe(|| task(count - unclaimed))).is_err() {
            self.panicked.store(true, Relaxed);
        }
        self.unfinished.fetch_sub(1, AcqRel);
        true
    }

    fn help(&self) {
        while !self.closing.load(Acquire) {
            while self.work() {}
            let idle_since = Instant::now();
            if !spin_until(|| self.unclaimed.load(Relaxed) > 0, || idle_since.elapsed() > SPIN) {
                thread::park();
            }
        }
    }
}

/// Yields now and then, since the thread awaited may need this very core.
fn spin_until(done: impl Fn() -> bool, give_up: impl Fn() -> bool) -> bool {
    loop {
        for _ in 0..SPINS_PER_YIELD {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
        if give_up() {
            return false;
        }
        thread::yield_now();
    }
}

pub struct Threads {
    shared: Arc<Shared>,
    /// The lock admits one section at a time.
    helpers: Mutex<Vec<JoinHandle<()>>>,
    count: usize,
}

impl Threads {
    /// `count` includes the thread that calls [`Self::run`].
    pub fn new(count: usize) -> std::io::Result<Self> {
        let nothing: &'static Task<'static> = &|_| {};
        let shared = Arc::new(Shared {
            section: UnsafeCell::new((nothing, 0)),
            unclaimed: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let helpers = (1..count).map(|index| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("compute-{index}")).spawn(move || {
                NUMBER.set(index);
                shared.help()
            })
        });
        Ok(Self { helpers: Mutex::new(helpers.collect::<Result<_, _>>()?), shared, count })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Calls `task` once with each index below `count`, and returns when all have ended.
    pub fn run(&self, count: usize, task: &Task<'_>) {
        if count <= 1 || self.count == 1 {
            return (0..count).for_each(task);
        }
        let helpers = self.helpers.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*self.shared;
        // SAFETY: the last section has ended and the lock keeps out any other, so nobody reads the
        // cell. The borrow's lifetime is erased, but this call outlasts every use of it.
        unsafe { *shared.section.get() = (std::mem::transmute::<&Task<'_>, *const Task<'static>>(task), count) };
        shared.unfinished.store(count, Relaxed);
        shared.unclaimed.store(count, Release);
        helpers.iter().take(count - 1).for_each(|helper| helper.thread().unpark());
        while shared.work() {}
        spin_until(|| shared.unfinished.load(Acquire) == 0, || false);
        assert!(!shared.panicked.swap(false, Relaxed), "a compute task panicked");
    }

    /// Calls `task` with each list's number and each index in it. A thread goes through the list with its own number in
    /// order, and then helps with the others.
    fn share(&self, lengths: impl Iterator<Item = usize>, task: impl Fn(usize, usize) + Sync) {
        #[repr(align(64))]
        struct Cursor(AtomicUsize, usize);

        let cursors: Vec<_> = lengths.map(|length| Cursor(AtomicUsize::new(0), length)).collect();
        self.run(cursors.len(), &|_| {
            let own = NUMBER.get() % cursors.len();
            for list in (own..cursors.len()).chain(0..own) {
                let Cursor(cursor, length) = &cursors[list];
                while let Ok(next) = cursor.fetch_update(Relaxed, Relaxed, |it| (it < *length).then_some(it + 1)) {
                    task(list, next);
                }
            }
        });
    }

    /// Calls `task` on every item. Each list is for one thread to begin with.
    pub fn for_each_listed<T: Sync>(&self, lists: &[Vec<T>], task: impl Fn(&T) + Sync) {
        self.share(lists.iter().map(Vec::len), |list, index| task(&lists[list][index]));
    }

    /// Calls `task` on every item with its index, `grain` items at a time. A thread begins with a stretch of its own, so
    /// that it finds in its cache the rows that it wrote in the last section.
    pub fn for_each<T: Send>(&self, items: impl Iterator<Item = T>, grain: usize, task: impl Fn(usize, T) + Sync) {
        let items = &Items(items.map(ManuallyDrop::new).collect());
        let (count, chunks) = (items.0.len(), items.0.len().div_ceil(grain));
        let lists = self.count.min(chunks);
        let start = |list: usize| chunks * list / lists;
        self.share((0..lists).map(|list| start(list + 1) - start(list)), |list, chunk| {
            let first = (start(list) + chunk) * grain;
            for index in first..count.min(first + grain) {
                // SAFETY: the lists have each chunk once, and a cursor hands it out once.
                task(index, unsafe { items.take(index) });
            }
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        for helper in self.helpers.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..) {
            helper.thread().unpark();
            helper.join().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_of_every_section_runs_exactly_once() {
        let threads = Threads::new(4).unwrap();
        for count in (0..40).cycle().take(4000) {
            let mut runs = vec![0; count];
            threads.for_each(runs.iter_mut(), 1 + count % 3, |index, runs| *runs += 1 + index);
            assert_eq!(runs, (1..=count).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller_instead_of_hanging_it() {
        let threads = Threads::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| threads.run(8, &|index| assert_ne!(index, 5)))).is_err());
    }
}
