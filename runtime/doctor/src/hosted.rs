//! A worker in this process with one model, commanded as a pool and a gateway would.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt};
use rouse_api::rpc::worker_server::Worker as _;
use rouse_api::rpc::{
    Access, GenerateRequest, GeneratedToken, Order, Orders, Phase, Resident, Sampling, Tier, WatchRequest,
};
use rouse_backend::Backend;
use rouse_checkpoint::{Cache, Checkpoint, MemoryPlan, Source};
use rouse_runtime::{Memory, Worker};
use tonic::Request;

const PLACEMENT: u64 = 1;

pub struct Hosted<B: Backend> {
    worker: Worker<B>,
    backend: Arc<B>,
    order: Order,
    sequence: u64,
}

/// Greedy, and to its full length.
pub fn request(prompt: Vec<u32>, max_tokens: u32) -> GenerateRequest {
    let sampling = Some(Sampling { temperature: 0.0, ..Sampling::neutral() });
    GenerateRequest {
        placement: PLACEMENT,
        prompt,
        max_tokens,
        sampling,
        ignore_eos: true,
        ..GenerateRequest::default()
    }
}

impl<B: Backend> Hosted<B> {
    /// The model is remote, and may have KV for `kv_tokens` once it serves.
    pub async fn new(
        backend: Arc<B>,
        source: &Path,
        cache: &Path,
        plan: &MemoryPlan,
        kv_tokens: u64,
    ) -> anyhow::Result<Self> {
        let revision =
            Checkpoint::resolve(&Source::Folder(source.into()), &Access::default()).await?.revision().clone();
        let device_bytes = plan.total_bytes() + kv_tokens.saturating_sub(plan.floor_tokens()) * plan.kv_bytes_per_token;
        let allowance = Some(plan.fit(&revision.id, device_bytes)?);
        let order = Order {
            placement: PLACEMENT,
            model: "seeded".into(),
            revision: Some(revision),
            allowance,
            ..Order::default()
        };
        let memory = Memory { device_bytes, host_bytes: plan.parked_bytes() };
        let worker = Worker::new(backend.clone(), memory, Cache { folder: cache.into(), max_bytes: u64::MAX })?;
        Ok(Self { worker, backend, order, sequence: 0 })
    }

    /// Orders the model to a tier, and waits until it is there.
    pub async fn bring(&mut self, tier: Tier) -> anyhow::Result<Option<Resident>> {
        self.sequence += 1;
        let stays = matches!(tier, Tier::Serving | Tier::Parked);
        let orders = stays.then(|| Order { tier: tier.into(), ..self.order.clone() }).into_iter().collect();
        self.worker.place(Request::new(Orders { epoch: 0, sequence: self.sequence, orders })).await?;
        self.until(|it| it.map_or(!stays, |it| matches!(it.phase(), Phase::Serving | Phase::Parked))).await
    }

    async fn until(&self, holds: impl Fn(Option<&Resident>) -> bool) -> anyhow::Result<Option<Resident>> {
        let mut states = self.worker.watch(Request::new(WatchRequest { epoch: 0 })).await?.into_inner();
        loop {
            let resident = states.next().await.context("the worker has ended")??.residents.pop();
            self.backend.fault().map_or(Ok(()), Err)?;
            if let Some(failed) = resident.as_ref().filter(|it| it.phase() == Phase::Failed) {
                anyhow::bail!("the model cannot be loaded: {}", failed.failure);
            }
            if holds(resident.as_ref()) {
                return Ok(resident);
            }
        }
    }

    /// Each token, and when it came.
    pub async fn generate(&self, request: GenerateRequest) -> anyhow::Result<Vec<(GeneratedToken, Instant)>> {
        let wanted = request.max_tokens as usize - request.generated.len();
        let replies = self.worker.generate(Request::new(request)).await?.into_inner();
        let tokens: Vec<_> = replies.map_ok(|token| (token, Instant::now())).try_collect().await?;
        self.backend.fault().map_or(Ok(()), Err)?;
        ensure!(tokens.len() == wanted, "a request got {} of its {wanted} tokens", tokens.len());
        Ok(tokens)
    }
}
