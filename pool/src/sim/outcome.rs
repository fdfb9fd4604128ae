//! What a simulation, or a baseline, comes to.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Durations, to three digits.
#[derive(Clone, Debug)]
pub struct Spread(Histogram<u64>);

impl Default for Spread {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are allowed"))
    }
}

impl Spread {
    pub fn record(&mut self, time: Duration) {
        self.0.record(time.as_micros() as u64).expect("the histogram grows");
    }

    /// `quantile` is from 0 to 1.
    pub fn seconds(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e6
    }

    pub fn mean_seconds(&self) -> f64 {
        self.0.mean() / 1e6
    }
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub answered: u64,
    /// With the cause of a failed load, or at their deadline.
    pub failed: u64,
    pub timed_out: u64,
    pub last_failure: Duration,
    /// Requests that found no replica serving.
    pub cold: u64,
    /// From arrival until a replica takes the request, or it times out; and until its last token.
    pub waits: Spread,
    pub latencies: Spread,
    /// By the tier that they began in: remote, cached, parked.
    pub wakes: [u64; 3],
    /// From each worker's start to its end.
    pub device_time: Duration,
    pub peak_workers: usize,
    pub workers_left: usize,
}
