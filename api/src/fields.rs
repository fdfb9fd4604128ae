//! A `Model`'s `spec` as users write it. `rouse serve -f` reads these types, and the CRD's schema is
//! generated from them, so their comments are what `kubectl explain` shows.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::rpc::{Alias, Handling, Quantization};
use crate::spec::TOOL_WAIT;
use crate::tool_fields::ToolFields;
use crate::{Engine, MAX_BATCH, MAX_GPUS, ModelName, ModelSpec, Scaling, ToolFormat, Vllm, VllmFields, milliseconds};

/// For a value that is written as text.
pub fn from_text<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(deserializer: D) -> Result<T, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub Duration);

const TIME_REMEDY: &str = "write it with units, as in 90s, 10m or 1h30m";

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        humantime::parse_duration(&text).map(Self).map_err(|_| format!("`{text}` is not a time; {TIME_REMEDY}"))
    }
}

impl Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&humantime::format_duration(self.0).to_string().replace(' ', ""))
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        time.to_string()
    }
}

impl JsonSchema for Time {
    fn schema_name() -> Cow<'static, str> {
        "Time".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let rule = "self.matches('^([0-9]{1,9}(ms|s|m|h|d) ?)+$')";
        let message = format!("is not a time; {TIME_REMEDY}");
        json_schema!({"type": "string", "maxLength": 32, "x-kubernetes-validations": [{"rule": rule, "message": message}]})
    }
}

fn source_rules() -> serde_json::Value {
    serde_json::json!([{
        "rule": "self.matches('^(s3://[^/]+(/.*)?|(hf://)?[A-Za-z0-9_][-A-Za-z0-9_.]*/[A-Za-z0-9_][-A-Za-z0-9_.]*(@.+)?/?|/.+)$')",
        "message": "is not a model source; write s3://bucket/prefix, hf://org/name[@revision] or an absolute path",
    }])
}

/// What is served, and how it scales.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ModelFields {
    /// The checkpoint: s3://bucket/prefix, hf://org/name[@revision], a bare org/name, or the absolute path of a folder.
    #[schemars(length(max = 1024), extend("x-kubernetes-validations" = source_rules()))]
    pub source: String,
    /// Another Model of this namespace, if `source` is a PEFT LoRA adapter of it. The adapter is served by that one's replicas, and follows its pools, priority, batch and scaling.
    #[schemars(length(min = 1, max = 253))]
    pub base: Option<String>,
    /// With vllm, its worker runs a vLLM, which has more architectures and can use several GPUs, but takes far longer to start. Left out, native.
    pub engine: Option<Engine>,
    /// The GPUs of one node that a replica is spread over, with `engine: vllm`. Left out, as its memory plan says.
    #[schemars(range(min = 1, max = MAX_GPUS))]
    pub gpus: Option<u32>,
    /// How vLLM is started. In a cluster, the chart must allow this to the namespace.
    pub vllm: Option<VllmFields>,
    /// A Secret in this namespace with the settings for the source, such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL, AWS_REGION or HF_TOKEN. Left out, the pods' own identity is used.
    pub secret_ref: Option<SecretRef>,
    /// What clients may also put in `model`.
    #[schemars(length(max = 32))]
    pub aliases: Option<Vec<AliasFields>>,
    /// The GpuPools that may serve it, in order of preference. Left out, any that fits, the cheapest first.
    #[schemars(length(max = 32))]
    pub pools: Option<Vec<String>>,
    /// It is placed and cached only in GpuPools whose `region` is one of these. Left out, in any.
    #[schemars(length(min = 1, max = 32))]
    pub regions: Option<Vec<String>>,
    /// A model never evicts one of higher priority.
    #[schemars(extend("default" = ModelSpec::default().priority))]
    pub priority: Option<i32>,
    /// While it serves, no other model does on its device.
    #[schemars(extend("default" = ModelSpec::default().exclusive))]
    pub exclusive: Option<bool>,
    /// The most tokens in a prompt and its reply. Left out, the checkpoint's own context.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub max_context: Option<u32>,
    /// Requests that a replica runs at once.
    #[schemars(range(min = 1, max = MAX_BATCH), extend("default" = ModelSpec::default().max_batch))]
    pub max_batch: Option<u32>,
    /// The most prompt tokens in a step while other requests decode. Fewer keep their streams smoother, and make prompts slower. Left out, as suits the device.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub max_prefill_chunk: Option<u32>,
    /// With int8 the weights are rounded as they are loaded, and take about half the memory. Only CPU workers serve that.
    pub quantization: Option<Quantization>,
    /// A Jinja chat template, to use instead of the checkpoint's.
    #[schemars(length(min = 1, max = 131072))]
    pub chat_template: Option<String>,
    /// How the model writes tool calls. Left out, as its chat template teaches it.
    pub tool_format: Option<ToolFormat>,
    /// Ways to make tool calls cheaper. Each is off unless it is set, and a reply says when one was applied.
    pub tools: Option<ToolFields>,
    /// Keeps the prompt and raw output of its latest requests in memory, for the API key that sent them to read.
    pub capture: Option<bool>,
    /// Drafts of a reply's next tokens, which make it faster and leave it the same.
    pub speculation: Option<SpeculationFields>,
    /// How many replicas it has, and when they sleep.
    #[schemars(extend("default" = {}))]
    pub scaling: Option<ScalingFields>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SpeculationFields {
    /// Whether there are any drafts.
    #[schemars(extend("default" = ModelSpec::default().speculates))]
    enabled: Option<bool>,
    /// A much smaller checkpoint with the same tokenizer, which drafts where nothing can be looked up. It is written as `source` is, and read with the same Secret.
    #[schemars(length(max = 1024), extend("x-kubernetes-validations" = source_rules()))]
    draft_source: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub name: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AliasFields {
    /// The alias.
    #[schemars(length(min = 1, max = 253))]
    name: String,
    /// Models of one namespace that each give an alias a weight split its conversations in that proportion.
    #[schemars(range(max = i32::MAX))]
    weight: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
    "message": "minReplicas is above maxReplicas; raise maxReplicas, or leave it out",
}]))]
pub struct ScalingFields {
    /// Replicas that are kept serving without requests, and never evicted.
    #[schemars(range(max = i32::MAX), extend("default" = Scaling::default().min_replicas))]
    min_replicas: Option<u32>,
    /// The most replicas, each on a worker of its own. Left out, 4, or minReplicas if that is more.
    #[schemars(range(min = 1, max = i32::MAX))]
    max_replicas: Option<u32>,
    /// Queued and running requests for each replica.
    #[schemars(range(min = 1, max = i32::MAX), extend("default" = Scaling::default().target_concurrency))]
    target_concurrency: Option<u32>,
    /// It moves to host memory this long after its last request ends.
    #[schemars(extend("default" = Time(Scaling::default().park_after)))]
    park_after: Option<Time>,
    /// It is unloaded this long after its last request ends.
    #[schemars(extend("default" = Time(Scaling::default().release_after)))]
    release_after: Option<Time>,
    /// A request that has waited this long in the queue fails.
    #[schemars(extend("default" = Time(Scaling::default().max_wait)))]
    max_wait: Option<Time>,
    /// After a reply with tool calls, the model and that conversation's KV are the last to be evicted for this long. 0s turns that off.
    #[schemars(extend("default" = Time(TOOL_WAIT)))]
    tool_wait: Option<Time>,
}

impl ModelFields {
    /// Of the fields that are the base's to set, it refuses those for which Kubernetes fills in no such value.
    fn check_base(&self, name: &ModelName, base: &str) -> Result<ModelName, String> {
        let scaling = self.scaling.clone().unwrap_or_default();
        let of_base = [
            ("engine", self.engine.is_some()),
            ("pools", self.pools.is_some()),
            ("exclusive", self.exclusive == Some(true)),
            ("quantization", self.quantization.is_some()),
            ("draftSource", self.speculation.as_ref().is_some_and(|it| it.draft_source.is_some())),
            ("minReplicas", scaling.min_replicas > Some(0)),
            ("maxReplicas", scaling.max_replicas.is_some()),
        ];
        match (base.parse::<ModelName>(), of_base.into_iter().find(|(_, is_set)| *is_set)) {
            (Err(error), _) => Err(format!("`base` must name a Model: {error}")),
            (Ok(base), _) if base == *name => Err("`base` is the model itself; name the one that it adapts".into()),
            (Ok(base), Some((field, _))) => {
                Err(format!("an adapter has the `{field}` of its base; set it on `{base}`"))
            }
            (Ok(base), None) => Ok(base),
        }
    }

    fn check_engine(&self, defaults: &ModelSpec) -> Result<Option<Box<Vllm>>, String> {
        let is_usual = defaults.vllm.is_some() && self.base.is_none();
        let is_vllm = self.engine.map_or(is_usual, |engine| engine == Engine::Vllm);
        let has_draft = self.speculation.as_ref().is_some_and(|it| it.draft_source.is_some());
        let native_only = |field| Err(format!("`{field}` is for the native engine; give vLLM its own in `vllm.args`"));
        match is_vllm {
            false if self.gpus > Some(1) => Err("`gpus` is above 1, which takes `engine: vllm`; set that".into()),
            false if self.vllm.is_some() => Err("`vllm` has no effect without `engine: vllm`; set that".into()),
            false => Vllm::new(self.gpus, VllmFields::default()).map(|_| None),
            true if has_draft => native_only("draftSource"),
            true if self.quantization == Some(Quantization::Int8) => native_only("quantization"),
            true => Vllm::new(self.gpus, self.vllm.clone().unwrap_or_default()).map(|vllm| Some(vllm.into())),
        }
    }

    /// What they leave out comes from `defaults`.
    pub fn to_spec(
        &self,
        name: ModelName,
        namespace: Option<String>,
        defaults: &ModelSpec,
    ) -> Result<ModelSpec, String> {
        let positive = |field: &str, value: Option<u32>| {
            let zero = || format!("`{field}` is 0; use 1 or more, or leave it out");
            value.map(|value| NonZeroU32::new(value).ok_or_else(zero)).transpose()
        };
        let time = |value: Option<Time>, default| value.map_or(default, |time| time.0);

        let max_batch = positive("maxBatch", self.max_batch)?.unwrap_or(defaults.max_batch);
        if max_batch.get() > MAX_BATCH {
            return Err(format!("`maxBatch` is {max_batch}; use at most {MAX_BATCH}"));
        }
        let (given, usual) = (self.scaling.clone().unwrap_or_default(), defaults.scaling);
        let min_replicas = given.min_replicas.unwrap_or(usual.min_replicas);
        let max_replicas = positive("maxReplicas", given.max_replicas)?
            .unwrap_or_else(|| NonZeroU32::new(min_replicas).unwrap_or(NonZeroU32::MIN).max(usual.max_replicas));
        if min_replicas > max_replicas.get() {
            return Err(format!("`minReplicas` is {min_replicas}; raise `maxReplicas` to at least that"));
        }
        let SpeculationFields { enabled, draft_source } = self.speculation.clone().unwrap_or_default();
        let speculates = enabled.unwrap_or(defaults.speculates);
        if self.regions.as_ref().is_some_and(Vec::is_empty) {
            return Err("`regions` is empty; name one, or leave it out".into());
        }
        let handling = Handling {
            tool_wait_ms: given.tool_wait.map_or(defaults.handling.tool_wait_ms, |time| milliseconds(time.0)),
            captures: self.capture.unwrap_or_default(),
            ..self.tools.clone().unwrap_or_default().to_handling(&name)?
        };
        let base = self.base.as_deref().map(|base| self.check_base(&name, base)).transpose()?;
        let alias = |alias: &AliasFields| Alias { name: alias.name.clone(), weight: alias.weight };
        Ok(ModelSpec {
            name,
            namespace,
            source: self.source.clone(),
            base,
            aliases: self.aliases.iter().flatten().map(alias).collect(),
            priority: self.priority.unwrap_or(defaults.priority),
            exclusive: self.exclusive.unwrap_or(defaults.exclusive),
            max_context: positive("maxContext", self.max_context)?.or(defaults.max_context),
            max_batch,
            max_prefill_chunk: positive("maxPrefillChunk", self.max_prefill_chunk)?.or(defaults.max_prefill_chunk),
            quantization: self.quantization.unwrap_or(defaults.quantization),
            chat_template: self.chat_template.clone(),
            tool_format: self.tool_format,
            speculates,
            draft_source: draft_source.filter(|_| speculates),
            scaling: Scaling {
                min_replicas,
                max_replicas,
                target_concurrency: positive("targetConcurrency", given.target_concurrency)?
                    .unwrap_or(usual.target_concurrency),
                park_after: time(given.park_after, usual.park_after),
                release_after: time(given.release_after, usual.release_after),
                max_wait: time(given.max_wait, usual.max_wait),
            },
            regions: self.regions.clone().unwrap_or_default().into(),
            handling: handling.into(),
            vllm: self.check_engine(defaults)?,
        })
    }
}
