use std::num::NonZeroU32;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use rouse_api::fields::ModelFields;
use rouse_api::rpc::Quantization;
use rouse_api::{Vllm, VllmFields};
use rouse_pool::Pinned;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, CustomResource, Deserialize, Serialize, JsonSchema)]
#[serde(transparent)]
#[kube(
    group = "rouse.dev",
    version = "v1alpha1",
    kind = "Model",
    namespaced,
    status = "ModelStatus",
    shortname = "mdl",
    category = "rouse",
    doc = "A model that Rouse serves, and wakes when a request comes.",
    annotation("helm.sh/resource-policy", "keep"),
    annotation("argocd.argoproj.io/sync-options", "Delete=false,Prune=false"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Tier", type_ = "string", json_path = ".status.tier"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicas"),
    printcolumn(name = "VRAM", type_ = "string", json_path = ".status.predictedMemory"),
    printcolumn(name = "URL", type_ = "string", json_path = ".status.url"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Pool", type_ = "string", json_path = ".status.pool", priority = "1"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
pub struct ModelSpec(pub ModelFields);

/// What the operator has found.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ModelStatus {
    /// The generation of the spec that this is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: it takes requests, asleep or not. Awake: a replica serves. UpToDate: its latest spec is in use. AliasesAccepted: it has all its aliases.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The nearest place that holds its weights: serving, parked, cached or remote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tier: Option<String>,
    /// The replicas that serve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The device memory that a replica needs, rounded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_memory: Option<String>,
    /// The same in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_bytes: Option<i64>,
    /// The GpuPool that it is served in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// The base URL for an OpenAI client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// A hash of the exact files that requests go to, and their quantization if they have one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The version that last served. A new operator begins with it, whatever the spec says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pinned: Option<PinnedFields>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PinnedFields {
    /// As the spec had it.
    source: String,
    /// With a commit in place of a branch or tag.
    exact_source: String,
    /// As the spec had it.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_context: Option<i64>,
    /// As the spec had it.
    max_batch: i64,
    /// As the spec had it.
    #[serde(default)]
    quantization: Quantization,
    /// As the spec had it.
    #[serde(skip_serializing_if = "Option::is_none")]
    draft_source: Option<String>,
    /// With a commit in place of a branch or tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    exact_draft_source: Option<String>,
    /// Present if its engine was vLLM.
    #[serde(skip_serializing_if = "Option::is_none")]
    vllm: Option<PinnedVllm>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct PinnedVllm {
    /// Which of the pool's workers served it.
    workers: String,
    /// As the spec had it.
    #[serde(skip_serializing_if = "Option::is_none")]
    gpus: Option<i32>,
    /// As the spec had them.
    settings: VllmFields,
}

impl From<&Pinned> for PinnedFields {
    fn from(pinned: &Pinned) -> Self {
        let Pinned {
            source, exact_source, max_context, max_batch, quantization, draft_source, exact_draft_source, ..
        } = pinned.clone();
        let (max_context, max_batch) = (max_context.map(|it| it.get().into()), max_batch.get().into());
        let vllm = pinned.vllm.as_deref().cloned().map(|Vllm { gpus, fields }| PinnedVllm {
            workers: pinned.group.clone(),
            gpus: gpus.and_then(|it| it.try_into().ok()),
            settings: fields,
        });
        Self { source, exact_source, max_context, max_batch, quantization, draft_source, exact_draft_source, vllm }
    }
}

impl ModelStatus {
    pub fn to_pinned(&self) -> Option<Pinned> {
        let PinnedFields {
            source,
            exact_source,
            max_context,
            max_batch,
            quantization,
            draft_source,
            exact_draft_source,
            vllm,
        } = self.pinned.clone()?;
        let positive = |number: i64| NonZeroU32::new(number.try_into().ok()?);
        let (max_context, max_batch) = (max_context.and_then(positive), positive(max_batch)?);
        let group = vllm.as_ref().map(|it| it.workers.clone()).or_else(|| self.pool.clone()).unwrap_or_default();
        let vllm = vllm.map(|it| Vllm { gpus: it.gpus.map(i32::unsigned_abs), fields: it.settings }.into());
        Some(Pinned {
            vllm,
            group,
            source,
            exact_source,
            max_context,
            max_batch,
            quantization,
            draft_source,
            exact_draft_source,
        })
    }
}
