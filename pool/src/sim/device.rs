//! How a device shares its time. Prompts are read one after another, and nothing else runs meanwhile.
//! Then the models with requests take a step each in turn, and every request gets a token a round.
//! Rounds are counted as a fluid, so a request costs two events however long it is.

use std::collections::VecDeque;
use std::time::Duration;

use super::gateway::Waiter;
use crate::machine::prefetch;

/// The round counter's units to a round.
const FINE: f64 = 1e6;

pub struct Job {
    pub waiter: Waiter,
    pub placement: u64,
}

#[derive(Default)]
pub struct Device {
    /// Rounds made up to `at`, which lies ahead while prompts are being read.
    rounds: u64,
    at: Duration,
    round_seconds: f64,
    /// In order of the round in which they end.
    jobs: VecDeque<(u64, Job)>,
}

impl Device {
    fn advance(&mut self, now: Duration) {
        if now > self.at {
            if !self.jobs.is_empty() {
                self.rounds += ((now - self.at).as_secs_f64() / self.round_seconds * FINE) as u64;
            }
            self.at = now;
        }
    }

    /// The request makes each round longer by `share` seconds.
    pub fn admit(&mut self, now: Duration, job: Job, prefill_seconds: f64, share: f64) {
        self.advance(now);
        self.at += Duration::from_secs_f64(prefill_seconds);
        self.round_seconds += share;
        // The first token comes with the prompt.
        let rounds = f64::from(job.waiter.request.output_tokens.saturating_sub(1)) * FINE;
        let last = self.rounds + rounds as u64;
        self.jobs.insert(
            self.jobs.iter().rposition(|(other, _)| *other <= last).map_or(0, |before| before + 1),
            (last, job),
        );
    }

    pub fn next_finish(&self) -> Option<Duration> {
        let (round, _) = self.jobs.front()?;
        Some(self.at + Duration::from_secs_f64(round.saturating_sub(self.rounds) as f64 / FINE * self.round_seconds))
    }

    /// Ends the request that is due. `share` says by how much each round is then shorter.
    pub fn finish(&mut self, now: Duration, share: impl FnOnce(&Job) -> f64) -> Option<Job> {
        self.advance(now);
        let (_, job) = self.jobs.pop_front()?;
        let shorter = self.round_seconds - share(&job);
        self.round_seconds = if self.jobs.is_empty() { 0.0 } else { shorter };
        Some(job)
    }

    pub fn next_job(&self) -> Option<&Job> {
        self.jobs.front().map(|(_, job)| job)
    }

    /// Jobs leave at one end, and most come in at the other.
    pub fn prefetch_jobs(&self) {
        self.jobs.front().into_iter().chain(self.jobs.back()).for_each(prefetch);
    }

    pub fn into_jobs(self) -> impl DoubleEndedIterator<Item = Job> {
        self.jobs.into_iter().map(|(_, job)| job)
    }
}
