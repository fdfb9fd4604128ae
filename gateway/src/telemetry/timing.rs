//! A request's stopwatch. It is in exactly one stage at any time, so the stages add up to the whole.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rouse_api::rpc::Wake;
use tokio::time::Instant;

#[derive(Clone, Copy)]
pub enum Stage {
    /// Reading the body and the tokenizer, rendering, tokenizing and checking schemas.
    Prepare,
    /// Choosing among the tools, and any wake of the embedding model.
    Router,
    /// Waiting for room: in a replica, or on a device.
    Queue,
    WorkerStart,
    Fetch,
    Load,
    /// From the worker's taking it until its first token.
    Prefill,
    Decode,
}

const NAMES: [&str; 8] = ["prepare", "router", "queue", "worker-start", "fetch", "load", "prefill", "decode"];

/// The stages, with those of a wake as one.
pub type Phases = [(&'static str, Duration); 6];

struct Watch {
    totals: [Duration; NAMES.len()],
    stage: Stage,
    since: Instant,
}

#[derive(Clone)]
pub struct Timing(Arc<Mutex<Watch>>);

impl Default for Timing {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Watch { totals: Default::default(), stage: Stage::Prepare, since: Instant::now() })))
    }
}

impl Timing {
    /// With its totals up to now.
    fn read(&self) -> MutexGuard<'_, Watch> {
        let mut watch = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (stage, now) = (watch.stage, Instant::now());
        let since = std::mem::replace(&mut watch.since, now);
        watch.totals[stage as usize] += now - since;
        watch
    }

    pub fn enter(&self, stage: Stage) {
        self.read().stage = stage;
    }

    /// Of the wait that is ending, the first `until_awake` ended with `wake`. A request that came in the middle
    /// of it saw only its last stages.
    pub fn explain_wait(&self, until_awake: Duration, wake: &Wake) {
        let totals = &mut self.read().totals;
        let mut unexplained = until_awake.min(totals[Stage::Queue as usize]);
        for (stage, seconds) in [
            (Stage::Load, wake.load_seconds),
            (Stage::Fetch, wake.fetch_seconds),
            (Stage::WorkerStart, wake.start_seconds),
        ] {
            let part = Duration::try_from_secs_f32(seconds).unwrap_or_default().min(unexplained);
            unexplained -= part;
            totals[Stage::Queue as usize] -= part;
            totals[stage as usize] += part;
        }
    }

    pub fn phases(&self) -> Phases {
        let [prepare, router, queue, start, fetch, load, prefill, decode] = self.read().totals;
        [
            ("prepare", prepare),
            ("router", router),
            ("queue", queue),
            ("wake", start + fetch + load),
            ("prefill", prefill),
            ("decode", decode),
        ]
    }

    /// For `Server-Timing`. That of a stream is sent before the reply is whole.
    pub fn header(&self, is_whole: bool) -> String {
        let stages = NAMES.iter().zip(self.read().totals).take(NAMES.len() - usize::from(!is_whole));
        let entries = stages.map(|(name, time)| format!("{name};dur={:.1}", time.as_secs_f64() * 1e3));
        entries.collect::<Vec<_>>().join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_wait_is_explained_by_as_much_of_the_wake_as_it_saw() {
        let wake = Wake { start_seconds: 4.0, fetch_seconds: 2.0, load_seconds: 1.0, ..Wake::default() };
        for (total, until_awake, [queue, start, fetch, load]) in
            [(9, 8, [2, 4, 2, 1]), (5, 2, [3, 0, 1, 1]), (5, 0, [5, 0, 0, 0])]
        {
            let timing = Timing::default();
            for (stage, seconds) in [(Stage::Prepare, 1), (Stage::Decode, 3), (Stage::Queue, total)] {
                timing.enter(stage);
                tokio::time::advance(Duration::from_secs(seconds)).await;
            }
            timing.explain_wait(Duration::from_secs(until_awake), &wake);
            assert_eq!(timing.read().totals, [1, 0, queue, start, fetch, load, 0, 3].map(Duration::from_secs));
        }
    }
}
