//! `rouse ps`.

use std::time::Duration;

use anyhow::Context;
use serde_json::Value;

use crate::table::{seconds, size, table};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Ps {
    /// The address of `rouse serve`, or a gateway's admin port
    #[arg(long, env = "ROUSE_URL", default_value = "http://127.0.0.1:8000")]
    url: String,

    /// For a server that asks for a key
    #[arg(long, env = "ROUSE_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// Print /status as it is
    #[arg(long)]
    json: bool,
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".to_owned())
}

fn model_row(model: &Value) -> Vec<String> {
    let bytes = |name: &str| or_dash(model["memory"][name].as_u64().map(size));
    let time = |name: &str| or_dash(model["predicted"][name].as_f64().filter(|time| *time > 0.0).map(seconds));
    let tier = text(&model["tier"]) + if model["waits_for_room"] == true { ", waits for room" } else { "" };
    let counts = [&model["replicas"], &model["requests"]["running"], &model["requests"]["waiting"]].map(text);
    let forecasts = [bytes("predicted_bytes"), bytes("measured_bytes"), time("wake_seconds"), time("request_seconds")];
    [text(&model["name"]), tier].into_iter().chain(counts).chain(forecasts).collect()
}

fn worker_row(worker: &Value) -> Vec<String> {
    let share = |memory: &Value| {
        ["used_bytes", "limit_bytes"].map(|name| or_dash(memory[name].as_u64().map(size))).join(" of ")
    };
    let stays = worker["models"].as_array().into_iter().flatten();
    let stays: Vec<String> = stays.map(|stay| format!("{} ({})", text(&stay["name"]), text(&stay["state"]))).collect();
    vec![
        text(&worker["id"]),
        or_dash(worker["pid"].as_u64().map(|pid| pid.to_string())),
        or_dash(worker["device"].as_str().map(str::to_owned)),
        share(&worker["memory"]),
        share(&worker["host_memory"]),
        stays.join(", "),
    ]
}

impl Ps {
    pub async fn run(self) -> anyhow::Result<()> {
        let base = self.url.trim_end_matches('/').trim_end_matches("/v1");
        let url = format!("{}{base}/status", if base.contains("://") { "" } else { "http://" });
        let request = reqwest::Client::new().get(&url).timeout(TIMEOUT);
        let request = self.api_key.iter().fold(request, reqwest::RequestBuilder::bearer_auth);
        let fetch = async { request.send().await?.error_for_status()?.json().await };
        let remedy = || {
            format!("cannot read {url}; start `rouse serve`, or give its address with --url and a key with --api-key")
        };
        let status: Value = fetch.await.map_err(reqwest::Error::without_url).with_context(remedy)?;
        let (models, workers) = status["models"].as_array().zip(status["workers"].as_array()).with_context(remedy)?;
        if self.json {
            say!("{status:#}");
            return Ok(());
        }
        let header = ["MODEL", "TIER", "REPLICAS", "RUNNING", "WAITING", "PREDICTED", "MEASURED", "WAKE", "REQUEST"];
        say!("{}\n", table(&header, models.iter().map(model_row)));
        if workers.is_empty() {
            say!("No worker is running.");
        } else {
            say!(
                "{}",
                table(&["WORKER", "PID", "DEVICE", "MEMORY", "HOST MEMORY", "MODELS"], workers.iter().map(worker_row))
            );
        }
        for model in models {
            for error in ["error", "update_error", "warning"].into_iter().filter_map(|field| model[field].as_str()) {
                say!("\n{}: {error}", text(&model["name"]));
            }
        }
        for worker in workers {
            for warning in worker["warnings"].as_array().into_iter().flatten() {
                say!("\n{}: {}", text(&worker["id"]), text(warning));
            }
        }
        Ok(())
    }
}
