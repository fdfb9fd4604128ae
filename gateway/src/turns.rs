//! Parsing and preparing take many times a body's size, so only a few requests do so at once.

use std::sync::{Arc, LazyLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Beyond this size, a body waits in a line of its own.
const SMALL_BYTES: usize = 256 << 10;
/// Slow schemas may hold eight turns.
const SPARE_TURNS: usize = 10;

#[derive(Clone)]
pub struct Turns {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Turns {
    /// As many as that number of keys can use.
    pub fn for_keys(keys: usize) -> Self {
        static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let (small, large) = (keys * (*CORES + SPARE_TURNS), (*CORES).clamp(2, 4) + keys - 1);
        Self { small: Semaphore::new(small).into(), large: Semaphore::new(large).into() }
    }

    pub async fn take(&self, body_bytes: usize) -> OwnedSemaphorePermit {
        let line = if body_bytes <= SMALL_BYTES { &self.small } else { &self.large };
        line.clone().acquire_owned().await.expect("it is never closed")
    }
}
