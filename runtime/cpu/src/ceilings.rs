//! The most that this CPU's threads do at the two things that bound a model.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rouse_backend::{Ceilings, Result};

use crate::Cpu;
use crate::kernels::read;
use crate::pages::Pages;

/// The best of them counts, since other work can only slow one down.
const ROUNDS: usize = 7;
/// CPUs differ in how many at once they read fastest.
const STREAMS: [usize; 4] = [1, 2, 4, 8];
const PIECE_BYTES: usize = 4 << 20;

impl Cpu {
    /// It reads `bytes`, which should be as many as a step's weights, since a large cache holds a part of both.
    pub fn ceilings(&self, bytes: usize) -> Result<Ceilings> {
        let pieces = bytes.div_ceil(PIECE_BYTES);
        let mut values = Pages::zeroed(pieces * PIECE_BYTES / 4)?;
        values.fill(1.0);
        let rate = |task: &(dyn Fn(usize) -> usize + Sync)| {
            let round = |_| {
                let (started, amount) = (Instant::now(), AtomicUsize::new(0));
                self.threads.run(pieces, &|piece| _ = amount.fetch_add(task(piece), Ordering::Relaxed));
                amount.into_inner() as f64 / started.elapsed().as_secs_f64()
            };
            (0..ROUNDS).map(round).fold(0.0, f64::max)
        };
        let reading = |streams| {
            rate(&|piece| {
                read(&values[piece * PIECE_BYTES / 4..][..PIECE_BYTES / 4], streams);
                PIECE_BYTES
            })
        };
        let memory = STREAMS.into_iter().map(reading).fold(0.0, f64::max);
        Ok(Ceilings { memory, upload: None, products: rate(&|_| self.kernels.churn(1 << 17)) })
    }
}
