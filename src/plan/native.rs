//! The plan for the native engine.

use std::num::NonZeroU32;

use futures::future::OptionFuture;
use rouse_api::rpc::{Quantization, Tier};
use rouse_api::{Device, Format};
use rouse_checkpoint::{Config, Configs, MemoryPlan, Plans, Survey, reserved_bytes};
use serde_json::{Value, json};

use super::Plan;
use crate::gpu::Gpu;
use crate::table::{seconds, size, speed, table};

struct Fit {
    gpu: Gpu,
    /// `None` if it does not fit.
    max_context: Option<u32>,
    /// How many it needs. More than one take vLLM.
    gpus: Option<u32>,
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
            "gpus": self.gpus,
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
            None => vec![self.gpus.map_or("no".into(), |gpus| format!("no; on {gpus} with --engine vllm"))],
        };
        [vec![self.gpu.name.clone(), size(self.gpu.bytes)], rest].concat()
    }
}

impl Plan {
    pub(super) async fn for_native(&self, survey: &Survey, config: Config) -> anyhow::Result<()> {
        let draft = OptionFuture::from(self.draft_source.as_ref().map(Survey::of)).await.transpose()?;
        let stored_bytes = survey.stored_bytes().zip(draft.as_ref().map_or(Some(0), Survey::stored_bytes));
        let stored_bytes = stored_bytes.map(|(own, draft)| own + draft);
        let in_vllm = survey.footprint().await.ok().filter(|_| !config.is_encoder()).map(|it| self.vllm_plan(it));
        let draft = OptionFuture::from(draft.as_ref().map(Survey::config)).await.transpose()?;
        let configs = Configs::new(config, draft, self.quantization)?;
        let plans = Plans::new(&configs, self.context.map(NonZeroU32::get), self.max_batch.get());
        let device = self.device()?;
        let (plan, on_gpu) = (plans.on(device), plans.on(Device::Cuda));
        (if self.gpu.is_some() { on_gpu } else { plan }).check()?;
        self.check_context(plan.context());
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
            let shards = in_vllm.as_ref().map(|plan| plan.choose(Device::Cuda, gpu.usable_bytes()));
            let vllm_gpus = shards.filter(|it| it.gpus > 1 && it.fits(gpu.usable_bytes())).map(|it| it.gpus);
            Fit { gpus: max_context.map(|_| 1).or(vllm_gpus), max_context, kv_tokens, wakes, gpu }
        };
        let fits: Vec<Fit> = self.gpu_types().into_iter().map(fit).collect();
        if self.json {
            let report = json!({
                "engine": "native",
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
            self.print(plan, device, configs.target.stored, stored_bytes.is_some(), &fits);
        }
        if let (Some(gpu), [Fit { max_context: None, kv_tokens, gpus, .. }]) = (&self.gpu, &fits[..]) {
            let shorter = (*kv_tokens > 0).then(|| format!(", or a context of {kv_tokens}"));
            let several = gpus.map(|gpus| format!(", or {gpus} of them with `engine: vllm`"));
            let remedy: String = shorter.into_iter().chain(several).collect();
            let (needed, has) = (size(on_gpu.total_bytes()), size(gpu.usable_bytes()));
            anyhow::bail!("the model needs {needed} but the GPU has {has} for models; choose a larger one{remedy}");
        }
        Ok(())
    }

    fn print(&self, plan: &MemoryPlan, device: Device, stored: Format, has_headers: bool, fits: &[Fit]) {
        let (floor, per_token) = (plan.floor_tokens(), plan.kv_bytes_per_token);
        let origin = if has_headers { "checked against the tensor headers" } else { "from the config alone" };
        let usual = if self.quantization == Quantization::Int8 { "Int8" } else { "BF16" };
        let form = match stored {
            Format::Fp8 => format!("FP8 and {usual}"),
            Format::Mxfp4 => format!("MXFP4 and {usual}, without the padding that vLLM adds"),
            Format::Bf16 | Format::Int16 | Format::SplitInt16 | Format::Int8 => usual.to_owned(),
        };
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
