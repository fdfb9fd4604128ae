//! Where a request's time went until its first token, for `Server-Timing`.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rouse_api::rpc::Wake;

#[derive(Clone, Copy)]
pub enum Stage {
    /// Reading the tokenizer, rendering, tokenizing and checking schemas.
    Prepare,
    /// Waiting for room: in a replica, or on a device.
    Queue,
    WorkerStart,
    Fetch,
    Load,
    /// From the worker's taking it until its first token.
    Prefill,
}

const NAMES: [&str; 6] = ["prepare", "queue", "worker-start", "fetch", "load", "prefill"];

#[derive(Clone, Default)]
pub struct Timing(Arc<Mutex<[Duration; NAMES.len()]>>);

impl Timing {
    pub fn add(&self, stage: Stage, time: Duration) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)[stage as usize] += time;
    }

    /// Of a wait of `total`, the first `until_awake` ended with `wake`. A request that came in the middle
    /// of it saw only its last stages.
    pub fn add_wait(&self, total: Duration, until_awake: Duration, wake: &Wake) {
        let (mut queue, mut unexplained) = (total, until_awake.min(total));
        for (stage, seconds) in [
            (Stage::Load, wake.load_seconds),
            (Stage::Fetch, wake.fetch_seconds),
            (Stage::WorkerStart, wake.start_seconds),
        ] {
            let part = Duration::try_from_secs_f32(seconds).unwrap_or_default().min(unexplained);
            (queue, unexplained) = (queue - part, unexplained - part);
            self.add(stage, part);
        }
        self.add(Stage::Queue, queue);
    }

    pub fn header(&self) -> String {
        let times = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let entries = NAMES.iter().zip(times).map(|(name, time)| format!("{name};dur={:.1}", time.as_secs_f64() * 1e3));
        entries.collect::<Vec<_>>().join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_explained_by_as_much_of_the_wake_as_it_saw() {
        let wake = Wake { start_seconds: 4.0, fetch_seconds: 2.0, load_seconds: 1.0, ..Wake::default() };
        for (total, until_awake, [queue, start, fetch, load]) in
            [(9, 8, [2, 4, 2, 1]), (5, 2, [3, 0, 1, 1]), (5, 0, [5, 0, 0, 0])]
        {
            let timing = Timing::default();
            timing.add_wait(Duration::from_secs(total), Duration::from_secs(until_awake), &wake);
            assert_eq!(*timing.0.lock().unwrap(), [0, queue, start, fetch, load, 0].map(Duration::from_secs));
        }
    }
}
