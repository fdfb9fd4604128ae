//! The worker through its service, on the tiny checkpoints.

mod batching;
mod families;
mod residency;
mod sharing;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{Stream, StreamExt, TryStreamExt};
use rouse_api::rpc::worker_server::Worker as _;
use rouse_api::rpc::*;
use rouse_checkpoint::{Cache, Checkpoint, MemoryPlan, Source};
use rouse_cpu::{Cpu, Kernels};
use rouse_runtime::Worker;
use tempfile::TempDir;
use tonic::{Code, Request, Status};

const PLACEMENT: u64 = 7;

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

async fn plan(folder: &Path, max_context: u32) -> (Revision, MemoryPlan) {
    let checkpoint = Checkpoint::resolve(&Source::Folder(folder.into()), &Access::default()).await.unwrap();
    let config = checkpoint.config().await.unwrap();
    (checkpoint.revision().clone(), MemoryPlan::new(&config, Some(max_context), 16))
}

/// A copy of a tiny model whose context has no practical end.
fn endless(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(fixture(name)).unwrap().flatten() {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let config = folder.path().join("config.json");
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap().replace("2048", "1048576")).unwrap();
    folder
}

struct Hosted {
    worker: Worker<Cpu>,
    /// To serve the model as [`PLACEMENT`].
    order: Order,
    sequence: AtomicU64,
    source: TempDir,
    cache: TempDir,
}

impl Hosted {
    /// A worker that holds nothing. `memory` gives its size from the model's plan.
    async fn empty(name: &str, kernels: Kernels, max_context: u32, memory: impl Fn(&MemoryPlan) -> u64) -> Self {
        let (source, cache) = (endless(name), tempfile::tempdir().unwrap());
        let (revision, plan) = plan(source.path(), max_context).await;
        let allowance = Some(plan.fit(&revision.id, memory(&plan)).unwrap());
        let order = Order {
            placement: PLACEMENT,
            tier: Tier::Serving.into(),
            model: name.into(),
            revision: Some(revision),
            allowance,
            access: None,
        };
        let cpu = Cpu::new(kernels, 2.try_into().unwrap()).unwrap();
        let worker =
            Worker::new(cpu, memory(&plan), Cache { folder: cache.path().into(), max_bytes: u64::MAX }).unwrap();
        Self { worker, order, sequence: AtomicU64::new(1), source, cache }
    }

    /// Serving, with KV for this many tokens, which is its context too.
    async fn new(name: &str, kernels: Kernels, kv_tokens: u64) -> Self {
        let memory =
            |plan: &MemoryPlan| plan.weights_bytes + plan.workspace_bytes + kv_tokens * plan.kv_bytes_per_token;
        let hosted = Self::empty(name, kernels, kv_tokens as u32, memory).await;
        hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
        hosted
    }

    async fn granite(kv_tokens: u64) -> Self {
        Self::new("granite", "auto".parse().unwrap(), kv_tokens).await
    }

    fn orders(&self, tiers: &[(u64, Tier)]) -> Orders {
        let order = |&(placement, tier): &(u64, Tier)| Order { placement, tier: tier.into(), ..self.order.clone() };
        Orders {
            epoch: 0,
            sequence: self.sequence.fetch_add(1, Ordering::Relaxed),
            orders: tiers.iter().map(order).collect(),
        }
    }

    async fn place(&self, tiers: &[(u64, Tier)]) {
        self.worker.place(Request::new(self.orders(tiers))).await.unwrap();
    }

    /// Orders these tiers, and waits until they are reached and all else has left.
    async fn bring(&self, tiers: &[(u64, Tier)]) -> Vec<Resident> {
        self.place(tiers).await;
        let has_arrived = |it: &Resident| {
            assert_ne!(it.phase(), Phase::Failed, "{}", it.failure);
            matches!(it.phase(), Phase::Serving | Phase::Parked)
        };
        self.until_all(|all| all.len() == tiers.len() && all.iter().all(has_arrived)).await
    }

    async fn until_all(&self, holds: impl Fn(&[Resident]) -> bool) -> Vec<Resident> {
        let mut states = self.worker.watch(Request::new(WatchRequest { epoch: 0 })).await.unwrap().into_inner();
        let wait = async {
            loop {
                let residents = states.next().await.unwrap().unwrap().residents;
                if holds(&residents) {
                    return residents;
                }
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(60), wait)
            .await
            .expect("the worker never reached the state")
    }

    async fn until(&self, holds: impl Fn(Option<&Resident>) -> bool) {
        self.until_all(|all| holds(all.iter().find(|it| it.placement == PLACEMENT))).await;
    }

    async fn start(&self, request: GenerateRequest) -> impl Stream<Item = Result<GeneratedToken, Status>> + use<> {
        self.worker.generate(Request::new(request)).await.unwrap().into_inner()
    }

    async fn until_usage(&self, holds: impl Fn(Usage) -> bool) {
        self.until(|it| it.and_then(|it| it.usage).is_some_and(&holds)).await;
    }

    async fn generate(&self, request: GenerateRequest) -> Result<Vec<GeneratedToken>, Status> {
        self.worker.generate(Request::new(request)).await?.into_inner().try_collect().await
    }
}

fn request(prompt: &[u32], max_tokens: u32) -> GenerateRequest {
    GenerateRequest {
        placement: PLACEMENT,
        prompt: prompt.to_vec(),
        max_tokens,
        ignore_eos: true,
        logprobs: Some(0),
        ..Default::default()
    }
}

/// Log probabilities too, so that a difference in the last bit shows before it flips a token.
fn bits(tokens: &[GeneratedToken]) -> Vec<(u32, u32)> {
    tokens.iter().map(|token| (token.token, token.logprob.to_bits())).collect()
}
