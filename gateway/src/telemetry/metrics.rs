//! What `/metrics` reports. Counters follow requests; gauges are read from the queues on each scrape.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use rouse_api::rpc::{GrammarCost, Spent, WorkerEntry};

use crate::queue::{ModelStatus, Queues};

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    pub(super) requests: Family<Labels, Counter>,
    pub(super) prompt_tokens: Family<Labels, Counter>,
    pub(super) cached_tokens: Family<Labels, Counter>,
    pub(super) completion_tokens: Family<Labels, Counter>,
    pub(super) drafted_tokens: Family<Labels, Counter>,
    pub(super) accepted_tokens: Family<Labels, Counter>,
    pub(super) structured_outputs: Family<Labels, Counter>,
    pub(super) applied: Family<Labels, Counter>,
    pub(super) first_token: Histograms,
    pub(super) duration: Histograms,
    pub(super) phases: Histograms,
    grammar_compile: Histograms,
    grammar_mask: Histograms,
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

pub(super) fn model_label(model: &str) -> Labels {
    vec![("model", model.to_owned())]
}

/// The whole pool's, and so the same at every gateway.
fn register_spending(registry: &mut Registry, rows: &[Spent]) {
    let mut counter = |name: &str, help: &str, read: fn(&Spent) -> f64| {
        let family = register(registry, name, help, Family::<Labels, Counter<f64, AtomicU64>>::default());
        for row in rows {
            let labels = vec![("model", row.model.clone()), ("key", row.key.clone()), ("pool", row.pool.clone())];
            family.get_or_create(&labels).inc_by(read(row));
        }
    };
    counter("usage_device_seconds", "Of workers' lives", |row| row.device_seconds);
    counter("usage_cost", "Those at their pool's price", |row| row.cost);
    counter("usage_requests", "That got a token", |row| row.counts.unwrap_or_default().requests as f64);
    counter("usage_prompt_tokens", "Cached or not", |row| row.counts.unwrap_or_default().prompt_tokens as f64);
    counter("usage_cached_tokens", "Of prompts", |row| row.counts.unwrap_or_default().cached_tokens as f64);
    counter("usage_completion_tokens", "Of output", |row| row.counts.unwrap_or_default().completion_tokens as f64);
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("rouse");
        // From 5 ms to 11 minutes.
        let seconds = || Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 18)));
        // From a millisecond to 9 minutes.
        let wide = Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 3.0, 13)));
        // From 25 microseconds to 7 seconds.
        let short = || Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(25e-6, 4.0, 10)));
        Self {
            requests: register(&mut registry, "requests", "Requests that have ended, by outcome", Family::default()),
            prompt_tokens: register(
                &mut registry,
                "prompt_tokens",
                "Prompt tokens of answered requests",
                Family::default(),
            ),
            cached_tokens: register(
                &mut registry,
                "cached_tokens",
                "Prompt tokens found in the prefix cache",
                Family::default(),
            ),
            completion_tokens: register(
                &mut registry,
                "completion_tokens",
                "Output tokens of answered requests",
                Family::default(),
            ),
            drafted_tokens: register(
                &mut registry,
                "drafted_tokens",
                "Tokens of drafts that were verified",
                Family::default(),
            ),
            accepted_tokens: register(
                &mut registry,
                "accepted_tokens",
                "Those that were right, and saved a step",
                Family::default(),
            ),
            structured_outputs: register(
                &mut registry,
                "structured_outputs",
                "Tool calls and JSON answers, by the attempt at which they were valid",
                Family::default(),
            ),
            first_token: register(
                &mut registry,
                "time_to_first_token_seconds",
                "From arrival, by the tier in which the model was found",
                seconds(),
            ),
            duration: register(&mut registry, "request_duration_seconds", "From arrival to the last token", seconds()),
            phases: register(
                &mut registry,
                "phase_seconds",
                "Of each request, and of its caller's tools before it",
                wide,
            ),
            applied: register(
                &mut registry,
                "applied",
                "What was done to requests as their Model asks",
                Family::default(),
            ),
            grammar_compile: register(&mut registry, "grammar_compile_seconds", "Of a request's grammar", short()),
            grammar_mask: register(&mut registry, "grammar_mask_seconds", "Of one token's mask", short()),
            registry,
        }
    }

    /// What counts the costs that come with one request's tokens.
    pub fn grammar_costs(&self, model: &str) -> impl Fn(GrammarCost) + use<> {
        let [compile, mask] =
            [&self.grammar_compile, &self.grammar_mask].map(|it| it.get_or_create_owned(&model_label(model)));
        move |cost| {
            cost.compile_seconds.into_iter().for_each(|seconds| compile.observe(seconds.into()));
            mask.observe(cost.mask_seconds.into());
        }
    }

    pub fn render(&self, queues: &Queues, queue_bytes: usize, spending: &[Spent]) -> Result<String, std::fmt::Error> {
        let (models, workers) = queues.status();
        let mut now = Registry::with_prefix("rouse");
        register(&mut now, "workers", "Worker processes", Gauge::<i64>::default()).set(workers.len() as i64);
        register(&mut now, "queue_memory_used_bytes", "What requests count for", Gauge::<i64>::default())
            .set(queue_bytes as i64);
        let mut total = |name: &str, help: &str, read: fn(&WorkerEntry) -> u64| {
            register(&mut now, name, help, Gauge::<i64>::default()).set(workers.iter().map(read).sum::<u64>() as i64);
        };
        total("device_memory_limit_bytes", "Device memory of all workers", |worker| worker.device_bytes);
        total("device_memory_used_bytes", "What serving models take of it, by their plans", |it| it.device_bytes_used);
        total("host_memory_limit_bytes", "Host memory of all workers", |worker| worker.host_bytes);
        total("host_memory_used_bytes", "Host memory of parked models, by their plans", |it| it.host_bytes_used);
        let mut gauge = |name: &str, help: &str, read: &dyn Fn(&ModelStatus) -> u64| {
            let family = register(&mut now, name, help, Family::<Labels, Gauge>::default());
            for model in &models {
                family.get_or_create(&model_label(&model.entry.name)).set(read(model) as i64);
            }
        };
        gauge("requests_waiting", "Requests in the queue", &|model| model.waiting as u64);
        gauge("requests_running", "Requests on a worker", &|model| model.running as u64);
        gauge("replicas", "Replicas that are serving", &|model| model.entry.routes.len() as u64);
        gauge("kv_tokens_in_use", "KV held by requests", &|model| model.usages().map(|it| it.kv_tokens_in_use).sum());
        gauge("tier", "The nearest tier: 0 remote, 1 cached, 2 parked, 3 serving", &|model| model.entry.tier as u64);
        gauge("memory_predicted_bytes", "Device memory of a replica, by its plan", &|model| {
            model.entry.description.as_ref().map_or(0, |it| it.predicted_bytes)
        });
        gauge("memory_measured_bytes", "Device memory of the largest replica", &|model| {
            model.usages().map(|it| it.measured_bytes).max().unwrap_or_default()
        });
        let mut counter = |name: &str, help: &str, read: &dyn Fn(&ModelStatus) -> u64| {
            let family = register(&mut now, name, help, Family::<Labels, Counter>::default());
            for model in &models {
                family.get_or_create(&model_label(&model.entry.name)).inc_by(read(model));
            }
        };
        counter("preemptions", "Sequences that gave up their KV, since the model last woke", &|model| {
            model.usages().map(|it| it.preemptions).sum()
        });
        counter("load_failures", "Times that the checkpoint could not be read or loaded", &|model| {
            model.entry.load_failures
        });
        register_spending(&mut now, spending);

        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode_registry(&mut text, &now)?;
        encode_eof(&mut text).map(|()| text)
    }
}
