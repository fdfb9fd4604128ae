//! The plan for vLLM, all of which is an estimate.

use anyhow::ensure;
use rouse_api::rpc::Quantization;
use rouse_api::{Device, MAX_GPUS};
use rouse_checkpoint::{Error, Footprint, GPU_SHARE, Shards, Survey, VllmPlan};
use serde_json::{Value, json};

use super::Plan;
use crate::gpu::Gpu;
use crate::table::{size, table};

struct Fit {
    gpu: Gpu,
    shards: Shards,
    max_context: Result<u32, Error>,
}

impl Fit {
    fn new(plan: &VllmPlan, gpu: Gpu) -> Self {
        let shards = plan.choose(Device::Cuda, gpu.usable_bytes());
        let max_context = plan.fit("", Device::Cuda, shards.gpus, gpu.usable_bytes()).map(|(it, _)| it.max_context);
        Self { gpu, shards, max_context }
    }

    fn kv_tokens(&self) -> u64 {
        self.shards.room_tokens(self.gpu.usable_bytes())
    }

    /// Each has its own windows and recurrent state.
    fn contexts(&self) -> u64 {
        let per_token = self.shards.kv_bytes_per_token.max(1);
        let state = self.shards.state_bytes_per_request.div_ceil(per_token);
        self.max_context.as_ref().map_or(0, |context| (self.kv_tokens() + state) / (u64::from(*context) + state))
    }

    fn json(&self) -> Value {
        json!({
            "name": self.gpu.name,
            "memory_bytes": self.gpu.bytes,
            "fits": self.max_context.is_ok(),
            "gpus": self.max_context.as_ref().ok().map(|_| self.shards.gpus),
            "weights_bytes_per_gpu": self.shards.weights_bytes,
            "max_context": self.max_context.as_ref().ok(),
            "kv_tokens": self.kv_tokens(),
            "concurrent_contexts": self.contexts(),
        })
    }

    fn row(&self) -> Vec<String> {
        let Shards { gpus, weights_bytes, .. } = self.shards;
        let rest = match &self.max_context {
            Ok(context) => vec![gpus.to_string(), size(weights_bytes), format!("{} of {context}", self.contexts())],
            Err(_) => vec![format!("not on {gpus}"), size(weights_bytes)],
        };
        [vec![self.gpu.name.clone(), size(self.gpu.bytes)], rest].concat()
    }
}

impl Plan {
    /// `lack` is why the native engine was passed over.
    pub(super) fn for_vllm(&self, survey: &Survey, footprint: Footprint, lack: Option<Error>) -> anyhow::Result<()> {
        let is_plain = self.quantization == Quantization::None && self.draft_source.is_none();
        ensure!(is_plain, "--quantization and --draft-source are for the native engine, and this plan is for vLLM");
        let (device, plan) = (self.device()?, self.vllm_plan(footprint));
        self.check_context(plan.context());
        let (whole, host_bytes) = (plan.shards(device, 1), plan.footprint.host_bytes());
        let fits: Vec<Fit> = self.gpu_types().into_iter().map(|gpu| Fit::new(&plan, gpu)).collect();
        if self.json {
            let report = json!({
                "engine": "vllm",
                "native_refusal": lack.map(|it| it.to_string()),
                "estimated": true,
                "device": device,
                "weights_bytes": whole.weights_bytes,
                "workspace_bytes": whole.workspace_bytes,
                "kv_bytes_per_token": whole.kv_bytes_per_token,
                "state_bytes_per_request": whole.state_bytes_per_request,
                "kv_floor_tokens": whole.floor_tokens,
                "total_bytes": whole.total_bytes(),
                "host_bytes": host_bytes,
                "parked_bytes": plan.parked_bytes(whole),
                "download_bytes": survey.stored_bytes(),
                "context": plan.context(),
                "gpus": fits.iter().map(Fit::json).collect::<Value>(),
            });
            say!("{report:#}");
        } else {
            lack.inspect(|lack| say!("Note: {lack}.\n"));
            self.print_estimate(whole, &plan.footprint, survey.stored_bytes().is_some(), &fits);
        }
        fits.into_iter().filter(|_| self.gpu.is_some()).try_for_each(|fit| Ok(fit.max_context.map(drop)?))
    }

    fn print_estimate(&self, whole: Shards, footprint: &Footprint, has_headers: bool, fits: &[Fit]) {
        let (floor, per_token) = (whole.floor_tokens, whole.kv_bytes_per_token);
        let origin = if has_headers { "from the tensor headers" } else { "from the config alone" };
        let padded = if footprint.is_padded() { "; vLLM pads 4-bit experts to whole tiles" } else { "" };
        let parts = [
            ("weights", whole.weights_bytes, format!("for text, {origin}{padded}")),
            ("workspace", whole.workspace_bytes, format!("on each device, for {} requests at once", self.max_batch)),
            ("KV floor", floor.saturating_mul(per_token), format!("{floor} tokens of {}", size(per_token))),
            ("state", whole.state_bytes_per_request, "of each request, in sliding and recurrent layers".into()),
            ("total", whole.total_bytes(), "of device memory, if one device had it all".into()),
            ("tables", footprint.host_bytes(), "of host memory, while it serves".into()),
        ];
        let rows =
            parts.into_iter().filter(|it| it.1 > 0).map(|(name, bytes, note)| vec![name.into(), size(bytes), note]);
        say!("{}\n", table(&[], rows));
        say!(
            "{}\n",
            table(&["GPU", "MEMORY", "GPUS", "WEIGHTS ON EACH", "CONTEXTS AT ONCE"], fits.iter().map(Fit::row))
        );
        say!("These are estimates, for `engine: vllm` with {:.0}% of each GPU.", 100.0 * GPU_SHARE);
        if fits.iter().any(|it| it.shards.gpus > VllmPlan::COUNTS.into_iter().max().unwrap_or(MAX_GPUS)) {
            say!(
                "A replica's GPUs must be in one node. Above 8, it gets them only if `gpus` says so, up to {MAX_GPUS}."
            );
        }
    }
}
