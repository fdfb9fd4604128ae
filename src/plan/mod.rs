//! `rouse plan`.

mod native;
mod vllm;

use std::num::NonZeroU32;

use anyhow::ensure;
use rouse_api::rpc::Quantization;
use rouse_api::{Device, Engine, MAX_GPUS};
use rouse_checkpoint::{Error, Footprint, Source, Survey, VllmPlan};

use crate::device::Wish;
use crate::gpu::{self, Gpu, WakeSpeeds};
use crate::models::batch;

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

    /// What serves it [default: native, or vllm for the large families that only it serves]
    #[arg(long, value_name = "native|vllm")]
    engine: Option<Engine>,

    /// The GPUs that vLLM spreads it over [default: the fewest that have room]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_GPUS)))]
    gpus: Option<u32>,

    /// With int8, the weights are rounded as they are loaded
    #[arg(long, value_name = "none|int8", default_value = "none")]
    quantization: Quantization,

    /// A smaller checkpoint that drafts for it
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

impl Plan {
    pub async fn run(self) -> anyhow::Result<()> {
        let survey = Survey::of(&self.source).await?;
        if self.engine == Some(Engine::Vllm) || self.engine.is_none() && self.gpus > Some(1) {
            return self.for_vllm(&survey, survey.footprint().await?, None);
        }
        ensure!(self.gpus <= Some(1), "--gpus is above 1, which takes --engine vllm");
        match survey.config().await {
            Err(lack @ Error::Unsupported { .. }) if self.engine.is_none() => match survey.footprint().await {
                Ok(footprint) if footprint.is_checked => self.for_vllm(&survey, footprint, Some(lack)),
                _ => Err(lack.into()),
            },
            config => self.for_native(&survey, config?).await,
        }
    }

    fn device(&self) -> anyhow::Result<Device> {
        Ok(match (self.device, &self.gpu) {
            (Some(Wish::Cuda), _) | (None, Some(_)) => Device::Cuda,
            (wish, _) => wish.unwrap_or(Wish::Auto).choose()?.device(),
        })
    }

    fn gpu_types(&self) -> Vec<Gpu> {
        self.gpu.clone().map_or_else(|| gpu::known().collect(), |gpu| vec![gpu])
    }

    fn vllm_plan(&self, footprint: Footprint) -> VllmPlan {
        VllmPlan {
            footprint,
            gpus: self.gpus,
            max_context: self.context.map(NonZeroU32::get),
            max_batch: self.max_batch.get(),
        }
    }

    fn check_context(&self, context: u32) {
        if self.context.is_some_and(|asked| asked.get() > context) {
            tracing::warn!("the checkpoint's context is only {context} tokens");
        }
    }
}
