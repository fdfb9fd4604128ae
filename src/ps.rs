//! `rouse ps`.

use std::time::Duration;

use anyhow::Context;
use reqwest::Method;
use serde_json::Value;

use crate::admin::Admin;
use crate::table::{seconds, size, table};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Ps {
    #[command(flatten)]
    admin: Admin,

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
        let status = self.admin.call(Method::GET, &["status"], Some(TIMEOUT)).await?;
        let remedy = || self.admin.remedy();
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
