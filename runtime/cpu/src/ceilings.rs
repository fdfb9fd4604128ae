//! The most that this CPU's threads do at the two things that bound a model.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rouse_backend::{Ceilings, Result};

use crate::Cpu;
use crate::kernels::read;
use crate::pages::Pages;

const ROUNDS: usize = 7;
/// CPUs differ in how many at once they read fastest, and in how far ahead they should be told of a line.
const STREAMS: [usize; 4] = [1, 2, 4, 8];
const LINES_AHEAD: [usize; 3] = [0, 6, 16];
const PIECE_BYTES: usize = 4 << 20;
/// Beyond any cache.
const MAX_BYTES: usize = 4 << 30;
const PRODUCT_TASKS_PER_THREAD: usize = 64;

impl Cpu {
    /// The rate of each round. A task returns how much it has done.
    fn rates(&self, tasks: usize, task: &(dyn Fn(usize) -> usize + Sync)) -> [f64; ROUNDS] {
        std::array::from_fn(|_| {
            let (started, amount) = (Instant::now(), AtomicUsize::new(0));
            self.threads.run(tasks, &|index| _ = amount.fetch_add(task(index), Ordering::Relaxed));
            amount.into_inner() as f64 / started.elapsed().as_secs_f64()
        })
    }

    /// The bytes a second that the best way of reading keeps up just now. Other machines on the host have a share of the
    /// memory, and it changes. `bytes` should be as many as a step's weights, since a large cache holds a part of both.
    pub fn bandwidth(&self, bytes: usize) -> Result<f64> {
        let pieces = bytes.min(MAX_BYTES).div_ceil(PIECE_BYTES);
        let mut values = Pages::zeroed(pieces * PIECE_BYTES / 4)?;
        values.fill(1.0);
        let reading = |streams, ahead| {
            let rates = self.rates(pieces, &|piece| {
                read(&values[piece * PIECE_BYTES / 4..][..PIECE_BYTES / 4], streams, ahead);
                PIECE_BYTES
            });
            ROUNDS as f64 / rates.into_iter().map(f64::recip).sum::<f64>()
        };
        Ok(STREAMS.into_iter().flat_map(|streams| LINES_AHEAD.map(|it| reading(streams, it))).fold(0.0, f64::max))
    }

    /// The peak of products is that of the best round, since other work can only slow one down.
    pub fn ceilings(&self, bytes: usize) -> Result<Ceilings> {
        let rates = self.rates(PRODUCT_TASKS_PER_THREAD * self.threads.count(), &|_| self.kernels.churn(1 << 17));
        Ok(Ceilings { memory: self.bandwidth(bytes)?, upload: None, products: rates.into_iter().fold(0.0, f64::max) })
    }
}
