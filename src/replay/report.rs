//! What `rouse replay` prints.

use std::time::Duration;

use rouse_pool::machine::Fleet;
use rouse_pool::sim::{Outcome, Spread};
use serde_json::{Value, json};

use super::Replay;
use crate::table::{seconds, size, speed, table};

const QUANTILES: [(&str, f64); 4] = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999)];

pub fn hours(outcome: &Outcome) -> f64 {
    outcome.device_time.as_secs_f64() / 3600.0
}

fn cold_share(outcome: &Outcome) -> f64 {
    outcome.cold as f64 / (outcome.answered + outcome.timed_out).max(1) as f64
}

fn spread(spread: &Spread) -> Value {
    QUANTILES.iter().map(|(name, at)| (*name, spread.seconds(*at))).chain([("mean", spread.mean_seconds())]).collect()
}

impl Replay {
    /// `outcomes` are Rouse's, that of a pod per model, and that of always on.
    pub(super) fn report(&self, fleet: &Fleet, models: usize, length: Duration, outcomes: &[Outcome; 3]) {
        let ([rouse, pods, always], assumptions) = (outcomes, self.assumptions(fleet));
        if self.json {
            let figures = |it: &Outcome| {
                json!({
                    "gpu_hours": hours(it),
                    "cost": hours(it) * self.price_per_hour,
                    "cold_share": cold_share(it),
                    "timed_out": it.timed_out,
                    "wait_seconds": spread(&it.waits),
                    "latency_seconds": spread(&it.latencies),
                    "wakes": {"parked": it.wakes[2], "cached": it.wakes[1], "remote": it.wakes[0]},
                })
            };
            let report = json!({
                "models": models,
                "requests": always.answered,
                "seconds": length.as_secs_f64(),
                "peak_gpus": rouse.peak_workers,
                "rouse": figures(rouse),
                "pod_per_model": figures(pods),
                "always_on": figures(always),
                "assumptions": assumptions,
            });
            return say!("{report:#}");
        }
        let length = humantime::format_duration(Duration::from_secs(length.as_secs()));
        say!("{models} models and {} requests in {length}\n", always.answered);
        let row = |(name, it): (String, &Outcome)| {
            let totals = [
                name,
                format!("{:.1}", hours(it)),
                format!("{:.2}", hours(it) * self.price_per_hour),
                format!("{:.2}%", cold_share(it) * 100.0),
                it.timed_out.to_string(),
            ];
            let times = QUANTILES
                .map(|(_, at)| it.waits.seconds(at))
                .into_iter()
                .chain([0.5, 0.99].map(|at| it.latencies.seconds(at)));
            totals
                .into_iter()
                .chain(times.map(|time| if it.answered > 0 { seconds(time) } else { "-".into() }))
                .collect()
        };
        let timeout = format!("a pod per model, {} idle", humantime::format_duration(self.idle_timeout));
        let header =
            ["", "GPU-HOURS", "COST", "COLD", "TIMED OUT", "WAIT: P50", "P90", "P99", "P99.9", "REPLY: P50", "P99"];
        say!("{}\n", table(&header, [("Rouse".into(), rouse), (timeout, pods), ("always on".into(), always)].map(row)));
        let ([remote, cached, parked], peak, late) = (rouse.wakes, rouse.peak_workers, rouse.timed_out);
        say!(
            "Rouse woke {parked} times from parked, {cached} from cached and {remote} from remote, on at most {peak} GPUs."
        );
        if late > 0 {
            say!("{late} requests timed out, and count as waiting only that long; raise --gpus or --max-wait.");
        }
        say!("\nThis is a simulation. It assumes:");
        assumptions.iter().for_each(|assumption| say!("- {assumption}"));
    }

    fn assumptions(&self, fleet: &Fleet) -> Vec<String> {
        let Fleet { max_workers, workers_per_node, speeds, .. } = fleet;
        let (memory, host, parking) = (size(self.gpu.bytes), size(self.host_memory.as_u64()), size(fleet.host_bytes));
        let [link, disk, source] = [speeds.host, speeds.disk, speeds.source].map(speed);
        let (start, step) = (seconds(speeds.worker_start.as_secs_f64()), seconds(self.step.as_secs_f64()));
        vec![
            format!("up to {max_workers} GPUs of {memory} at {} an hour, paid only while a pod is on them", self.price_per_hour),
            format!("{host} of host memory each, {parking} of it for parked models; parking takes no time"),
            format!("{link} from host memory, {disk} from disk, {source} from the source, and {start} to start a pod"),
            format!(
                "loads do not slow each other; each node has {workers_per_node} of the GPUs, and a disk that starts empty and never loses a model"
            ),
            format!(
                "{} prompt tokens a second and {step} a step; the models on one GPU step in turn",
                self.prefill_rate
            ),
            format!(
                "{} tokens in and {} out where the trace has none; KV never runs short, and no prefix is cached",
                self.input_tokens, self.output_tokens
            ),
            "a baseline's pod has a whole GPU, reads the source when it starts, is never slowed by load, and has no deadline".to_owned(),
            "a request is cold if no replica was serving, and waits until one takes it".to_owned(),
        ]
    }
}
