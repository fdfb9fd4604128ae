//! `rouse bench`.

use std::num::{NonZeroU32, NonZeroUsize};

use anyhow::bail;
use rouse_bench::{Category, Workload};

#[derive(clap::Args)]
pub struct Bench {
    /// The server's address, with or without /v1
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: String,

    /// The model to ask [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,

    /// Sent as a bearer token
    #[arg(long, value_name = "KEY", env = "ROUSE_API_KEY")]
    api_key: Option<String>,

    /// The BFCL categories to draw chat requests from; also parallel, parallel_multiple and irrelevance
    #[arg(long, value_delimiter = ',', default_value = "simple,live_simple,multiple")]
    categories: Vec<Category>,

    /// The `tool_choice` of BFCL requests
    #[arg(long, default_value = "auto", value_parser = ["auto", "required"])]
    tool_choice: String,

    /// Join this many BFCL requests into each conversation, in which every call gets a result
    #[arg(long, value_name = "N", default_value = "1")]
    turns: NonZeroUsize,

    /// Instead of BFCL, send completions of this many random tokens, which run to --max-tokens
    #[arg(long, value_name = "TOKENS", conflicts_with_all = ["categories", "tool_choice", "turns"])]
    random: Option<NonZeroUsize>,

    /// Random token ids lie in the upper half below this
    #[arg(long, value_name = "ID", default_value = "20000", requires = "random")]
    max_token_id: NonZeroU32,

    /// The most tokens in a reply
    #[arg(long, value_name = "TOKENS", default_value = "256")]
    max_tokens: NonZeroU32,

    /// Requests in all
    #[arg(long, value_name = "N", default_value = "100")]
    requests: NonZeroU32,

    /// Requests at once [default: 8, or no limit with --rate]
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,

    /// Send this many requests a second, at random times
    #[arg(long, value_name = "N", value_parser = rate)]
    rate: Option<f64>,

    /// Fixes which requests are sent, and their order
    #[arg(long, default_value = "0")]
    seed: u64,

    /// Pass over the seed's first N requests, so that a server meets only new ones
    #[arg(long, value_name = "N", default_value = "0")]
    skip: u32,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

const USUAL_CONCURRENCY: NonZeroUsize = NonZeroUsize::new(8).unwrap();

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (1e-3..=1e6).contains(rate)).ok_or("use a number from 0.001 to 1000000")
}

impl Bench {
    pub async fn run(self) -> anyhow::Result<()> {
        let workload = match (self.random, self.max_token_id.get()) {
            (Some(length), limit) => Workload::Random { input_tokens: length.get(), token_ids: limit / 2..limit },
            (None, _) => {
                Workload::Bfcl { categories: self.categories, tool_choice: self.tool_choice, turns: self.turns }
            }
        };
        let bench = rouse_bench::Bench {
            url: self.url,
            api_key: self.api_key,
            model: self.model,
            workload,
            requests: self.skip as usize..self.skip as usize + self.requests.get() as usize,
            concurrency: self.concurrency.unwrap_or(self.rate.map_or(USUAL_CONCURRENCY, |_| NonZeroUsize::MAX)),
            rate: self.rate,
            max_tokens: self.max_tokens.get(),
            seed: self.seed,
        };
        let report = bench.run().await?;
        say!("{}", if self.json { serde_json::to_string_pretty(&report)? } else { report.to_string() });
        if let Some(error) = report.first_error {
            bail!("{} of {} requests failed, the first with {error}", report.failed, report.failed + report.completed);
        }
        Ok(())
    }
}
