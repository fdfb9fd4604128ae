//! The worker through its service, on the tiny checkpoints.

mod batching;
mod families;
mod residency;

use std::path::PathBuf;

use futures::{StreamExt, TryStreamExt};
use rouse_api::rpc::worker_server::Worker as _;
use rouse_api::rpc::*;
use rouse_checkpoint::{Checkpoint, Source};
use rouse_cpu::{Cpu, Kernels};
use rouse_runtime::Worker;
use tonic::{Request, Status};

const PLACEMENT: u64 = 7;

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

struct Hosted(Worker<Cpu>);

impl Hosted {
    async fn new(name: &str, kernels: Kernels, kv_tokens: u64) -> Self {
        let revision = Checkpoint::resolve(&Source::Folder(fixture(name))).await.unwrap().revision().clone();
        let allowance = Allowance { max_context: kv_tokens as u32, max_batch: 16, kv_tokens };
        let hosted = Self(Worker::new(Cpu::new(kernels, 2.try_into().unwrap()).unwrap()).unwrap());
        let place = PlaceRequest {
            placement: PLACEMENT,
            tier: Tier::Serving.into(),
            model: name.into(),
            revision: Some(revision),
            allowance: Some(allowance),
        };
        hosted.0.place(Request::new(place)).await.unwrap();
        let resident = hosted.until(|it| it.is_some_and(|it| it.phase() != Phase::Loading)).await.unwrap();
        assert_eq!(resident.phase(), Phase::Serving, "{}", resident.failure);
        hosted
    }

    async fn granite(kv_tokens: u64) -> Self {
        Self::new("granite", "auto".parse().unwrap(), kv_tokens).await
    }

    async fn until(&self, holds: impl Fn(Option<&Resident>) -> bool) -> Option<Resident> {
        let mut states = self.0.watch(Request::new(WatchRequest {})).await.unwrap().into_inner();
        let wait = async {
            loop {
                let resident = states.next().await.unwrap().unwrap().residents.pop();
                if holds(resident.as_ref()) {
                    return resident;
                }
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(60), wait)
            .await
            .expect("the worker never reached the state")
    }

    async fn until_usage(&self, holds: impl Fn(Usage) -> bool) {
        self.until(|it| it.and_then(|it| it.usage).is_some_and(&holds)).await;
    }

    async fn generate(&self, request: GenerateRequest) -> Result<Vec<GeneratedToken>, Status> {
        self.0.generate(Request::new(request)).await?.into_inner().try_collect().await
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
