//! A load generator for any OpenAI-compatible server. It streams every request, and times each chunk
//! as a client sees it.

mod bfcl;
mod client;
mod report;
mod score;
mod workload;

use std::num::NonZeroUsize;
use std::time::Instant;

pub use bfcl::Category;
use futures::StreamExt;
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
    pub concurrency: NonZeroUsize,
    pub max_tokens: u32,
    pub seed: u64,
}

impl Bench {
    pub async fn run(self) -> Result<Report, Error> {
        let bodies = self.workload.bodies(self.requests, self.seed)?;
        let client = client::Client::new(&self.url, self.api_key, self.model, self.max_tokens).await?;
        let started = Instant::now();
        let (path, client) = (self.workload.path(), &client);
        let sends = futures::stream::iter(bodies)
            .map(|(body, expected)| async move { (client.send(path, body).await, expected) });
        let outcomes = sends.buffer_unordered(self.concurrency.get()).collect().await;
        Ok(Report::new(outcomes, started.elapsed()))
    }
}
