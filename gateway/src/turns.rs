//! Parsing and preparing take many times a body's size, so only a few requests do so at once.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Beyond this size, a body waits in a line of its own.
const SMALL_BYTES: usize = 256 << 10;
/// Slow schemas may hold eight turns.
const SPARE_TURNS: usize = 10;

pub struct Turns {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Turns {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { small: Semaphore::new(cores + SPARE_TURNS).into(), large: Semaphore::new(cores.clamp(2, 4)).into() }
    }

    pub async fn take(&self, body_bytes: usize) -> OwnedSemaphorePermit {
        let line = if body_bytes <= SMALL_BYTES { &self.small } else { &self.large };
        line.clone().acquire_owned().await.expect("it is never closed")
    }
}
