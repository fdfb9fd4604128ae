//! A load generator for any OpenAI-compatible server. It streams every request, and times each chunk
//! as a client sees it.

mod agent;
mod bfcl;
mod client;
mod report;
mod score;
mod workload;

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

pub use bfcl::Category;
use futures::StreamExt;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
pub use report::Report;
pub use workload::Workload;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot list the models at {url}: {cause}; check --url, or name one with --model")]
    NoModel { url: String, cause: String },
    #[error("the chosen BFCL categories have {0} cases; lower --requests or --skip")]
    TooFewCases(usize),
    #[error("cannot set up the HTTP client: {0}")]
    Client(#[from] reqwest::Error),
}

pub struct Bench {
    /// The API's root, with or without `/v1`.
    pub url: String,
    pub api_key: Option<String>,
    /// Left out, the first that the server lists.
    pub model: Option<String>,
    pub workload: Workload,
    /// Which of the seed's requests to send.
    pub requests: std::ops::Range<usize>,
    /// Of conversations.
    pub concurrency: NonZeroUsize,
    /// Requests a second, at random times. Left out, as fast as the concurrency lets them.
    pub rate: Option<f64>,
    pub max_tokens: u32,
    pub seed: u64,
}

impl Bench {
    pub async fn run(self) -> Result<Report, Error> {
        let conversations = self.workload.conversations(self.requests, self.seed)?;
        let client = client::Client::new(&self.url, self.api_key, self.model, self.max_tokens).await?;
        let (started, path, client) = (Instant::now(), self.workload.path(), &client);
        let (mut rng, mut next) = (StdRng::seed_from_u64(self.seed), Duration::ZERO);
        let sends = futures::stream::iter(conversations).map(|(mut conversation, mut expected)| {
            let (due, pause) = (started + next, -(1.0 - rng.random::<f64>()).ln() * conversation.turns as f64);
            next += self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(pause / rate));
            async move {
                if due > Instant::now() {
                    tokio::time::sleep_until(due.into()).await;
                }
                let mut outcomes = Vec::new();
                for _ in 0..conversation.turns {
                    let outcome = client.send(path, conversation.body.clone()).await;
                    outcome.iter().for_each(|reply| conversation.follow(reply));
                    outcomes.push((outcome, expected.take()));
                }
                outcomes
            }
        });
        Ok(Report::new(sends.buffer_unordered(self.concurrency.get()).concat().await, started.elapsed()))
    }
}
