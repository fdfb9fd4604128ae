//! The kinds of worker that a pool has besides its native ones.

use rouse_api::Vllm;
use rouse_checkpoint::VllmPlan;
use serde::{Deserialize, Serialize};

/// Workers that run vLLM, and may stand in for each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Kind {
    pub pool: String,
    pub gpus: u32,
    /// Left out, the chart's.
    pub image: Option<String>,
    /// If its models choose what it runs, they share it with no other namespace.
    namespace: Option<String>,
}

impl Kind {
    /// Those of a pool that a model may need, the smallest first.
    pub fn all_for(vllm: &Vllm, namespace: &str, pool: &str) -> Vec<Self> {
        let (image, namespace) = (vllm.fields.image.clone(), vllm.is_custom().then(|| namespace.to_owned()));
        let kind = |gpus| Self { pool: pool.to_owned(), gpus, image: image.clone(), namespace: namespace.clone() };
        vllm.gpus.map_or_else(|| VllmPlan::COUNTS.map(kind).into(), |gpus| vec![kind(gpus)])
    }

    /// No pool's name has a dot.
    pub fn group(&self) -> String {
        let hash = |namespace| blake3::hash(format!("{namespace} {:?}", self.image).as_bytes()).to_hex();
        let own = self.namespace.as_ref().map(|namespace| format!("-{}", &hash(namespace)[..16]));
        format!("{}.vllm{}{}", self.pool, self.gpus, own.unwrap_or_default())
    }
}

pub fn pool_of(group: &str) -> &str {
    group.split_once('.').map_or(group, |(pool, _)| pool)
}
