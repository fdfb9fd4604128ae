//! The most that this CPU's threads do at the two things that bound a model.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rouse_backend::{Ceilings, Format, Result};

use crate::Cpu;
use crate::kernels::read;
use crate::pages::Pages;

const ROUNDS: usize = 7;
/// Of a rate that changes with the load of a host.
const MEAN_TIME: Duration = Duration::from_secs(1);
/// CPUs differ in how many at once they read fastest, and in how far ahead they should be told of a line.
const STREAMS: [usize; 4] = [1, 2, 4, 8];
const LINES_AHEAD: [usize; 3] = [0, 6, 16];
const PIECE_BYTES: usize = 4 << 20;
/// Beyond any cache.
const MAX_BYTES: usize = 4 << 30;
const PRODUCT_TASKS_PER_THREAD: usize = 128;
/// A host may run two threads on one core for a while.
const PRODUCT_TIME: Duration = Duration::from_secs(3);

/// Memory to read, and the way in which this CPU does that fastest.
pub struct Reading {
    values: Pages<f32>,
    streams: usize,
    ahead: usize,
}

impl Cpu {
    /// A task returns how much it has done. Time counts from the first, since an idle model may have the threads before.
    fn rate(&self, tasks: usize, task: &(dyn Fn(usize) -> usize + Sync)) -> f64 {
        let (started, amount) = (OnceLock::new(), AtomicUsize::new(0));
        self.threads.run(tasks, &|index| {
            started.get_or_init(Instant::now);
            amount.fetch_add(task(index), Ordering::Relaxed);
        });
        amount.into_inner() as f64 / started.get().expect("there are tasks").elapsed().as_secs_f64()
    }

    fn seconds_per_byte(&self, values: &[f32], streams: usize, ahead: usize) -> f64 {
        let read_piece = |piece| {
            read(&values[piece * PIECE_BYTES / 4..][..PIECE_BYTES / 4], streams, ahead);
            PIECE_BYTES
        };
        self.rate(size_of_val(values) / PIECE_BYTES, &read_piece).recip()
    }

    /// `bytes` should be as many as a step's weights, since a large cache holds a part of both.
    pub fn reading(&self, bytes: usize) -> Result<Reading> {
        let mut values = Pages::huge(bytes.min(MAX_BYTES).next_multiple_of(PIECE_BYTES) / 4)?;
        values.fill(1.0);
        let mut ways = STREAMS.map(|streams| LINES_AHEAD.map(|ahead| (0.0, streams, ahead))).concat();
        for _ in 0..ROUNDS {
            for (time, streams, ahead) in &mut ways {
                *time += self.seconds_per_byte(&values, *streams, *ahead);
            }
        }
        let (_, streams, ahead) = ways.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are ways");
        Ok(Reading { values, streams, ahead })
    }

    /// The bytes a second that it keeps up just now. Other machines on the host have a share of the memory, which changes.
    pub fn bandwidth(&self, Reading { values, streams, ahead }: &Reading) -> f64 {
        mean_rate(|| self.seconds_per_byte(values, *streams, *ahead))
    }

    /// Of one round.
    fn products(&self, has_experts: bool) -> f64 {
        let (kernels, format) = match has_experts {
            true => (self.kernels.unrounded(), Format::Bf16),
            false => (self.kernels, self.kernels.usual_format()),
        };
        self.rate(PRODUCT_TASKS_PER_THREAD * self.threads.count(), &|_| kernels.churn(format, 1 << 17))
    }

    /// The operations a second that it keeps up just now. Other machines on the host may have a share of each core.
    pub fn sustained_products(&self, has_experts: bool) -> f64 {
        mean_rate(|| self.products(has_experts).recip())
    }

    /// The peak of products is that of the best round, since other work can only slow one down.
    pub fn ceilings(&self, bytes: usize, has_experts: bool) -> Result<Ceilings> {
        let (memory, started) = (self.bandwidth(&self.reading(bytes)?), Instant::now());
        let rounds = (0..).take_while(|done| *done < ROUNDS || started.elapsed() < PRODUCT_TIME);
        Ok(Ceilings { memory, upload: None, products: rounds.map(|_| self.products(has_experts)).fold(0.0, f64::max) })
    }
}

/// Over rounds of equal work, each of which returns its seconds for one unit.
fn mean_rate(round: impl Fn() -> f64) -> f64 {
    let (started, mut times) = (Instant::now(), Vec::new());
    while started.elapsed() < MEAN_TIME || times.is_empty() {
        times.push(round());
    }
    times.len() as f64 / times.into_iter().sum::<f64>()
}
