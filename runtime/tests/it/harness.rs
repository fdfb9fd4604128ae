//! A worker with one tiny checkpoint, commanded as a pool and a gateway would.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use futures::Stream;
use futures::future::OptionFuture;
use rouse_api::Device;
use rouse_checkpoint::{Cache, Checkpoint, Configs, Recipe, Source};
use rouse_runtime::{Memory, Worker};
use tempfile::TempDir;
use tonic::Status;

use super::*;

pub const PLACEMENT: u64 = 7;
/// What a worker's host memory holds beside one parked model.
const SPILL_TOKENS: u64 = 256;

pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

/// A tiny checkpoint, and how it is loaded.
#[derive(Clone, Copy, Default)]
pub struct Tiny {
    pub name: &'static str,
    pub draft: Option<&'static str>,
    pub quantization: Quantization,
}

impl From<&'static str> for Tiny {
    fn from(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }
}

pub async fn plan(folder: &Path, tiny: Tiny, device: Device, max_context: u32) -> (Recipe, MemoryPlan) {
    let read = async |folder: PathBuf| {
        let checkpoint = Checkpoint::resolve(&Source::Folder(folder), &Access::default()).await.unwrap();
        (checkpoint.revision().clone(), checkpoint.config().await.unwrap())
    };
    let (revision, config) = read(folder.into()).await;
    let (draft, draft_config) = OptionFuture::from(tiny.draft.map(fixture).map(read)).await.unzip();
    let configs = Configs::new(config, draft_config, tiny.quantization).unwrap();
    (
        Recipe { revision, draft, quantization: tiny.quantization, vllm: None },
        MemoryPlan::new(&configs, device, Some(max_context), 16),
    )
}

/// A copy of a fixture. If that is a model, its context has no practical end.
pub fn endless(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(fixture(name)).unwrap().flatten() {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let config = folder.path().join("config.json");
    if let Ok(text) = std::fs::read_to_string(&config) {
        std::fs::write(&config, text.replace("2048", "1048576")).unwrap();
    }
    folder
}

pub struct Hosted<B: Tested> {
    pub worker: Worker<B>,
    pub bed: Bed<B>,
    name: &'static str,
    /// To serve the model as [`PLACEMENT`].
    pub order: Order,
    sequence: AtomicU64,
    pub source: TempDir,
    pub cache: TempDir,
}

impl<B: Tested> Hosted<B> {
    /// A worker that holds nothing. `memory` gives its size from the model's plan.
    pub async fn empty(
        tiny: impl Into<Tiny>,
        bed: Bed<B>,
        max_context: u32,
        memory: impl Fn(&MemoryPlan) -> u64,
    ) -> Self {
        let tiny @ Tiny { name, .. } = tiny.into();
        let (source, cache) = (endless(name), tempfile::tempdir().unwrap());
        let (recipe, plan) = plan(source.path(), tiny, B::DEVICE, max_context).await;
        let allowance = Some(plan.fit(&recipe.id(), memory(&plan)).unwrap());
        let order =
            Order { placement: PLACEMENT, tier: Tier::Serving.into(), model: name.into(), allowance, ..recipe.order() };
        let (memory, folder) = (
            Memory {
                device_bytes: memory(&plan),
                host_bytes: plan.parked_bytes() + SPILL_TOKENS * plan.kv_bytes_per_token,
            },
            cache.path().into(),
        );
        let worker = Worker::new(bed.backend.clone(), memory, Cache { folder, max_bytes: u64::MAX }).unwrap();
        Self { worker, bed, name, order, sequence: AtomicU64::new(1), source, cache }
    }

    /// Serving, with KV for this many tokens, which is its context too.
    pub async fn new(tiny: impl Into<Tiny>, bed: Bed<B>, kv_tokens: u64) -> Self {
        let memory =
            |plan: &MemoryPlan| plan.weights_bytes + plan.workspace_bytes + kv_tokens * plan.kv_bytes_per_token;
        let hosted = Self::empty(tiny, bed, kv_tokens as u32, memory).await;
        hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
        hosted
    }

    pub async fn granite(kv_tokens: u64) -> Self {
        Self::new("granite", B::usual(), kv_tokens).await
    }

    pub fn orders(&self, tiers: &[(u64, Tier)]) -> Orders {
        let order = |&(placement, tier): &(u64, Tier)| Order { placement, tier: tier.into(), ..self.order.clone() };
        Orders {
            epoch: 0,
            sequence: self.sequence.fetch_add(1, Ordering::Relaxed),
            orders: tiers.iter().map(order).collect(),
        }
    }

    pub async fn place(&self, tiers: &[(u64, Tier)]) {
        self.worker.place(Request::new(self.orders(tiers))).await.unwrap();
    }

    /// Orders these tiers, and waits until they are reached and all else has left.
    pub async fn bring(&self, tiers: &[(u64, Tier)]) -> Vec<Resident> {
        self.place(tiers).await;
        let has_arrived = |it: &Resident| {
            assert_ne!(it.phase(), Phase::Failed, "{}", it.failure);
            matches!(it.phase(), Phase::Serving | Phase::Parked)
        };
        self.until_all(|all| all.len() == tiers.len() && all.iter().all(has_arrived)).await
    }

    pub async fn until_all(&self, holds: impl Fn(&[Resident]) -> bool) -> Vec<Resident> {
        let mut states = self.worker.watch(Request::new(WatchRequest { epoch: 0 })).await.unwrap().into_inner();
        let wait = async {
            loop {
                let residents = states.next().await.unwrap().unwrap().residents;
                if holds(&residents) {
                    return residents;
                }
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(120), wait)
            .await
            .expect("the worker never reached the state")
    }

    pub async fn until(&self, holds: impl Fn(Option<&Resident>) -> bool) {
        self.until_all(|all| holds(all.iter().find(|it| it.placement == PLACEMENT))).await;
    }

    pub async fn start(&self, request: GenerateRequest) -> impl Stream<Item = Result<GeneratedToken, Status>> + use<B> {
        self.worker.generate(Request::new(request)).await.unwrap().into_inner()
    }

    pub async fn until_usage(&self, holds: impl Fn(Usage) -> bool) {
        self.until(|it| it.and_then(|it| it.usage).is_some_and(&holds)).await;
    }

    pub async fn generate(&self, request: GenerateRequest) -> Result<Vec<GeneratedToken>, Status> {
        self.worker.generate(Request::new(request)).await?.into_inner().try_collect().await
    }

    /// `got` is what `request` gave when `want` was due. On a CPU they are the same to the bit. On a GPU sums come in
    /// other orders and may tip a pick, so the CPU follows its tokens: one that is lost, repeated or computed from the
    /// wrong KV has another probability there.
    pub async fn assert_same(&self, request: &GenerateRequest, got: &[GeneratedToken], want: &[GeneratedToken]) {
        assert_eq!(got.len(), want.len());
        if B::IS_EXACT {
            return assert_eq!(bits(got), bits(want), "{}", self.bed.name);
        }
        // Kernels that round their inputs would add their own error, on some machines only.
        let exact = Cpu::all().into_iter().find(|bed| !bed.name.ends_with("16")).unwrap();
        let reference = Hosted::<Cpu>::new(self.name, exact, 2048).await;
        let (mut forced, mut tipped) =
            (GenerateRequest { placement: PLACEMENT, logprobs: Some(341), ..request.clone() }, 0);
        for token in got {
            forced.max_tokens = forced.generated.len() as u32 + 1;
            let own = reference.generate(forced.clone()).await.unwrap().remove(0);
            let logprob = own.alternatives.iter().find(|it| it.token == token.token).unwrap().logprob;
            assert!((logprob - token.logprob).abs() < GPU_TOLERANCE, "{token:?} has {logprob} after {forced:?}");
            tipped += usize::from(own.token != token.token);
            forced.generated.push(token.token);
        }
        assert!(tipped <= 1 + got.len() / 3, "{tipped} of {} picks are not the CPU's", got.len());
    }
}

pub fn request(prompt: &[u32], max_tokens: u32) -> GenerateRequest {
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
pub fn bits(tokens: &[GeneratedToken]) -> Vec<(u32, u32)> {
    tokens.iter().map(|token| (token.token, token.logprob.to_bits())).collect()
}
