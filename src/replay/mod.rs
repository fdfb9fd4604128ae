//! `rouse replay`.

mod report;

use std::collections::HashMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use rouse_api::Device;
use rouse_api::{FOREVER, ModelName, ModelSpec};
use rouse_checkpoint::{Configs, MemoryPlan, Survey};
use rouse_pool::machine::Fleet;
use rouse_pool::replay::{self, Point, Selection, Trace, Traffic, chart, pod_per_model};
use rouse_pool::sim::{Outcome, Profile};

use crate::gpu::{Gpu, WakeSpeeds};
use crate::models::Models;
use crate::serve::Policy;
use crate::units;

/// The times after which a model is released, or its pod deleted, along the chart's lines.
const SWEEP_MINUTES: [u64; 6] = [1, 3, 10, 30, 60, 240];

fn positive(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number| (1e-3..1e12).contains(number))
        .ok_or_else(|| "use a number of at least 0.001".to_owned())
}

#[derive(clap::Args)]
pub struct Replay {
    #[command(flatten)]
    models: Models,

    #[command(flatten)]
    policy: Policy,

    /// ServeGen's rates, Azure's or Mooncake's requests, or JSON Lines with `model`; may be gzipped, and repeated
    #[arg(long = "trace", value_name = "FILE", required = true, help_heading = "Traffic")]
    traces: Vec<PathBuf>,

    /// Begin this far into the traces
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = units::time, help_heading = "Traffic")]
    from: Duration,

    /// Replay this much [default: to the end]
    #[arg(long = "for", value_name = "TIME", value_parser = units::time, help_heading = "Traffic")]
    length: Option<Duration>,

    /// Keep one request in this many, at random
    #[arg(long, value_name = "N", default_value = "1", value_parser = positive, help_heading = "Traffic")]
    divide_rates: f64,

    /// Leave clients out, or repeat them at other times of day, to make this many models
    #[arg(long, value_name = "N", help_heading = "Traffic")]
    model_count: Option<NonZeroUsize>,

    /// Of each request, in a trace that has no lengths
    #[arg(long, value_name = "N", default_value = "1000", help_heading = "Traffic")]
    input_tokens: u32,

    /// Of each reply, in a trace that has no lengths
    #[arg(long, value_name = "N", default_value = "100", help_heading = "Traffic")]
    output_tokens: u32,

    /// Fixes the requests that are drawn from rates
    #[arg(long, default_value = "0", help_heading = "Traffic")]
    seed: u64,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,

    /// Draw GPU-hours against waiting, for several idle times
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    #[command(flatten)]
    speeds: WakeSpeeds,

    /// A name such as H100, or a size such as 80GB
    #[arg(long, default_value = "H100")]
    gpu: Gpu,

    /// The most that Rouse may use [default: one for each model, and at least 4]
    #[arg(long, value_name = "N")]
    gpus: Option<NonZeroU32>,

    /// GPUs that share a disk cache
    #[arg(long, value_name = "N", default_value = "1")]
    gpus_per_node: NonZeroU32,

    /// For each GPU. The weights of serving models have a copy in it too
    #[arg(long, value_name = "SIZE", default_value = "256GiB", value_parser = units::size)]
    host_memory: ByteSize,

    /// Prompt tokens a second, of the largest model. Smaller ones are faster in proportion
    #[arg(long, value_name = "N", default_value = "30000", value_parser = positive)]
    prefill_rate: f64,

    /// A decode step of the largest model
    #[arg(long, value_name = "TIME", default_value = "10ms", value_parser = units::time)]
    step: Duration,

    /// What a GPU costs
    #[arg(long, value_name = "PRICE", default_value = "3", value_parser = units::price)]
    price_per_hour: f64,

    /// After which the baseline deletes a model's pod
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = units::time)]
    idle_timeout: Duration,
}

impl Replay {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!((1..=3_600_000_000).contains(&self.step.as_micros()), "--step must be from 1us to 1h");
        let templates = self.templates().await?;
        let mut trace = Trace::default();
        self.traces.iter().try_for_each(|path| trace.read(path))?;
        let end = self.length.map_or(trace.length(), |length| self.from.saturating_add(length).min(FOREVER));
        let selection = Selection {
            span: self.from.min(end)..end,
            divide_rates: self.divide_rates,
            models: self.model_count.map(NonZeroUsize::get),
            input_tokens: self.input_tokens,
            output_tokens: self.output_tokens,
            seed: self.seed,
        };
        let traffic = Traffic::new(&trace, selection);
        let profiles = assign(&templates, &traffic)?;
        let length = humantime::format_duration(Duration::from_secs(trace.length().as_secs()));
        ensure!(
            !profiles.is_empty(),
            "no request is left of traces that last {length}; check --from, --for and --divide-rates"
        );

        let max_workers = self.gpus.map_or(profiles.len().max(4), |count| count.get() as usize);
        let fleet = Fleet {
            workers_per_node: self.gpus_per_node.get() as usize,
            ..self.policy.fleet(
                max_workers,
                self.gpu.usable_bytes(),
                self.parking_bytes(),
                self.speeds.on(&self.gpu),
            )?
        };
        let rouse = |profiles: &[Profile]| {
            replay::rouse(fleet, profiles, &traffic).map_err(|it| anyhow!("the pool erred: {}", it.0))
        };
        let pods = |timeout| pod_per_model(timeout, &fleet.speeds, &profiles, &traffic);
        let outcomes = [rouse(&profiles)?, pods(Some(self.idle_timeout)), pods(None)];
        self.report(&fleet, profiles.len(), traffic.length(), &outcomes);

        let Some(path) = &self.svg else { return Ok(()) };
        let point = |label: String, outcome: &Outcome| Point {
            label,
            gpu_hours: report::hours(outcome),
            wait_seconds: outcome.waits.seconds(0.99),
        };
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for time in SWEEP_MINUTES.map(|minutes| Duration::from_secs(60 * minutes)) {
            let mut changed = profiles.clone();
            changed.iter_mut().for_each(|profile| profile.spec.scaling.release_after = time);
            ours.push(point(humantime::format_duration(time).to_string(), &rouse(&changed)?));
            theirs.push(point(humantime::format_duration(time).to_string(), &pods(Some(time))));
        }
        let series = [
            ("Rouse, by releaseAfter", ours),
            ("a pod per model, by idle timeout", theirs),
            ("always on", vec![point(String::new(), &outcomes[2])]),
        ];
        let title = format!("{} models, {} requests, simulated", profiles.len(), outcomes[2].answered);
        std::fs::write(path, chart(&title, &series)).with_context(|| format!("cannot write {}", path.display()))
    }

    /// On a GPU, parking is free only while a serving model's copy stays in host memory.
    fn parking_bytes(&self) -> u64 {
        self.host_memory.as_u64().saturating_sub(self.gpu.bytes)
    }

    async fn templates(&self) -> anyhow::Result<Vec<Profile>> {
        let (mut configs, mut planned) = (HashMap::new(), Vec::new());
        for spec in self.models.read().await? {
            let name = || format!("the model `{}`", spec.name);
            for source in [&spec.source].into_iter().chain(&spec.draft_source) {
                if !configs.contains_key(source) {
                    configs.insert(
                        source.clone(),
                        Survey::of(&source.parse()?).await.with_context(name)?.config().await.with_context(name)?,
                    );
                }
            }
            let draft = spec.draft_source.as_ref().map(|source| configs[source].clone());
            let plan = MemoryPlan::new(
                &Configs::new(configs[&spec.source].clone(), draft, spec.quantization).with_context(name)?,
                Device::Cuda,
                spec.max_context.map(NonZeroU32::get),
                spec.max_batch.get(),
            );
            plan.check().with_context(name)?;
            let (needed, has) = (ByteSize(plan.total_bytes()), ByteSize(self.gpu.usable_bytes()));
            let too_large =
                |_| anyhow!("{} needs {needed} but the GPU has {has} for models; choose another with --gpu", name());
            planned.push((plan.fit("", self.gpu.usable_bytes()).map_err(too_large)?, spec));
        }
        let largest = planned
            .iter()
            .map(|(allowance, _)| allowance.weights_bytes)
            .max()
            .context("the manifests hold no model")?;
        let profile = |(allowance, spec): (rouse_api::rpc::Allowance, ModelSpec)| {
            let share = allowance.weights_bytes as f64 / largest as f64;
            Profile {
                spec,
                allowance,
                prefill_tokens_per_second: self.prefill_rate / share,
                step_seconds: self.step.as_secs_f64() * share,
            }
        };
        Ok(planned.into_iter().map(profile).collect())
    }
}

/// A client calls the model of its name. Any other gets a copy of the next model, in turn.
fn assign(templates: &[Profile], traffic: &Traffic<'_>) -> anyhow::Result<Vec<Profile>> {
    let names = templates.iter().flat_map(|it| {
        it.spec
            .aliases
            .iter()
            .map(|alias| alias.name.as_str())
            .chain([it.spec.name.as_str()])
            .map(move |name| (name, it))
    });
    let (by_name, mut in_turn): (HashMap<&str, &Profile>, _) = (names.collect(), templates.iter().cycle());
    let profile = |(index, client): (usize, &str)| {
        let template =
            by_name.get(client).copied().or_else(|| in_turn.next()).context("the manifests hold no model")?;
        let name: ModelName = format!("model-{index}").parse()?;
        Ok(Profile { spec: ModelSpec { name, ..template.spec.clone() }, ..template.clone() })
    };
    traffic.clients().enumerate().map(profile).collect()
}
