//! `rouse plan`.

use std::num::NonZeroU32;

use futures::future::OptionFuture;
use rouse_api::Device;
use rouse_api::rpc::{Quantization, Tier};
use rouse_checkpoint::{Configs, MemoryPlan, Plans, Source, Survey, reserved_bytes};
use serde_json::{Value, json};

use crate::device::Wish;
use crate::gpu::{self, Gpu, WakeSpeeds};
use crate::models::batch;
use crate::table::{seconds, size, speed, table};

#[derive(clap::Args)]
pub struct Plan {
    /// s3://bucket/prefix, hf://org/name[@revision] (or a bare org/name), a folder, or a config.json
    source: Source,

    /// The most tokens in a prompt and its reply [default: the checkpoint's context]
    #[arg(long, value_name = "TOKENS", alias = "max-context")]
    context: Option<NonZeroU32>,

    /// Requests that a replica runs at once
    #[arg(long, value_name = "N", default_value = "64", value_parser = batch)]
    max_batch: NonZeroU32,

    /// As in a Model
    #[arg(long, value_name = "none|int8", default_value = "none")]
    quantization: Quantization,

    /// As in a Model's `speculation`
    #[arg(long, value_name = "SOURCE")]
    draft_source: Option<Source>,

    /// Only this GPU: a name such as H100, or a size such as 48GiB. If the model does not fit it, the exit status is 1
    #[arg(long)]
    gpu: Option<Gpu>,

    /// Whose memory plan to give; the GPUs' lines always follow cuda's [default: cuda with --gpu, and else auto]
    #[arg(long, env = "ROUSE_DEVICE")]
    device: Option<Wish>,

    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    speeds: WakeSpeeds,
}

struct Fit {
    gpu: Gpu,
    /// `None` if it does not fit.
    max_context: Option<u32>,
    kv_tokens: u64,
    /// From parked, cached and remote.
    wakes: [f64; 3],
}

impl Fit {
    fn contexts(&self) -> u64 {
        self.max_context.map_or(0, |context| self.kv_tokens / u64::from(context))
    }

    fn json(&self) -> Value {
        let [parked, cached, remote] = self.wakes;
        json!({
            "name": self.gpu.name,
            "memory_bytes": self.gpu.bytes,
            "fits": self.max_context.is_some(),
            "max_context": self.max_context,
            "kv_tokens": self.kv_tokens,
            "concurrent_contexts": self.contexts(),
            "wake_seconds": {"parked": parked, "cached": cached, "remote": remote},
        })
    }

    fn row(&self) -> Vec<String> {
        let rest = match self.max_context {
            Some(context) => {
                [vec!["yes".into(), format!("{} of {context}", self.contexts())], self.wakes.map(seconds).into()]
                    .concat()
            }
            None if self.kv_tokens > 0 => vec![format!("with --context {}", self.kv_tokens)],
            None => vec!["no".into()],
        };
        [vec![self.gpu.name.clone(), size(self.gpu.bytes)], rest].concat()
    }
}

impl Plan {
    pub async fn run(self) -> anyhow::Result<()> {
        let Survey { config, stored_bytes } = Survey::of(&self.source).await?;
        let draft = OptionFuture::from(self.draft_source.as_ref().map(Survey::of)).await.transpose()?;
        let stored_bytes = stored_bytes.zip(draft.as_ref().map_or(Some(0), |it| it.stored_bytes)).map(|(a, b)| a + b);
        let configs = Configs::new(config, draft.map(|it| it.config), self.quantization)?;
        let plans = Plans::new(&configs, self.context.map(NonZeroU32::get), self.max_batch.get());
        let device = match (self.device, &self.gpu) {
            (Some(Wish::Cuda), _) | (None, Some(_)) => Device::Cuda,
            (wish, _) => wish.unwrap_or(Wish::Auto).choose()?.device(),
        };
        let (plan, on_gpu) = (plans.on(device), plans.on(Device::Cuda));
        (if self.gpu.is_some() { on_gpu } else { plan }).check()?;
        if self.context.is_some_and(|asked| asked.get() > plan.context()) {
            tracing::warn!("the checkpoint's context is only {} tokens", plan.context());
        }
        let fit = |gpu: Gpu| {
            let speeds = self.speeds.on(&gpu);
            let cold = |tier, bytes| speeds.worker_start.as_secs_f64() + speeds.load_seconds(tier, bytes);
            let wakes = [
                speeds.load_seconds(Tier::Parked, plan.weights_bytes),
                cold(Tier::Cached, plan.weights_bytes),
                cold(Tier::Remote, stored_bytes.unwrap_or(plan.weights_bytes)),
            ];
            let max_context = on_gpu.fit("", gpu.usable_bytes()).ok().map(|allowance| allowance.max_context);
            let kv_tokens = on_gpu.check().map_or(0, |()| on_gpu.room_tokens(gpu.usable_bytes()));
            Fit { max_context, kv_tokens, wakes, gpu }
        };
        let fits: Vec<Fit> = self.gpu.clone().map_or_else(|| gpu::known().map(fit).collect(), |gpu| vec![fit(gpu)]);
        if self.json {
            let report = json!({
                "device": device,
                "weights_bytes": plan.weights_bytes,
                "workspace_bytes": plan.workspace_bytes,
                "kv_bytes_per_token": plan.kv_bytes_per_token,
                "kv_floor_tokens": plan.floor_tokens(),
                "total_bytes": plan.total_bytes(),
                "worker_bytes": reserved_bytes(device),
                "parked_bytes": plan.parked_bytes(),
                "download_bytes": stored_bytes,
                "context": plan.context(),
                "gpus": fits.iter().map(Fit::json).collect::<Value>(),
            });
            say!("{report:#}");
        } else {
            self.print(plan, device, stored_bytes.is_some(), &fits);
        }
        if let (Some(gpu), [Fit { max_context: None, kv_tokens, .. }]) = (&self.gpu, &fits[..]) {
            let remedy = if *kv_tokens > 0 { format!(", or a context of {kv_tokens}") } else { String::new() };
            let (needed, has) = (size(on_gpu.total_bytes()), size(gpu.usable_bytes()));
            anyhow::bail!("the model needs {needed} but the GPU has {has} for models; choose a larger one{remedy}");
        }
        Ok(())
    }

    fn print(&self, plan: &MemoryPlan, device: Device, has_headers: bool, fits: &[Fit]) {
        let (floor, per_token) = (plan.floor_tokens(), plan.kv_bytes_per_token);
        let origin = if has_headers { "checked against the tensor headers" } else { "from the config alone" };
        let form = if self.quantization == Quantization::Int8 { "Int8" } else { "BF16" };
        let parts = [
            ("weights", plan.weights_bytes, format!("as {form}, {origin}")),
            ("workspace", plan.workspace_bytes, format!("for {} requests at once", self.max_batch)),
            ("KV floor", floor * per_token, format!("{floor} tokens of {}", size(per_token))),
            ("total", plan.total_bytes(), format!("of device memory, while it serves on {}", device.name())),
            ("parked", plan.parked_bytes(), "of host memory, with hot prefixes".to_owned()),
        ];
        say!("{}\n", table(&[], parts.map(|(name, bytes, note)| vec![name.to_owned(), size(bytes), note])));
        let header = ["GPU", "MEMORY", "FITS", "CONTEXTS AT ONCE", "WAKE: PARKED", "CACHED", "REMOTE"];
        say!("{}\n", table(&header, fits.iter().map(Fit::row)));
        let speeds = self.speeds.on(&fits[0].gpu);
        let (disk, source, start) =
            (speed(speeds.disk), speed(speeds.source), seconds(speeds.worker_start.as_secs_f64()));
        say!("Wakes are estimates: at the GPU's PCIe speed, {disk} from disk and {source} from the source.");
        say!("Those from cached and remote include {start} to start a worker.");
        say!("A worker keeps {} of its GPU for the context, libraries and graphs.", size(reserved_bytes(Device::Cuda)));
    }
}
