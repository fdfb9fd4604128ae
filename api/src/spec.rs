//! What a user asks of a model.

use std::num::NonZeroU32;
use std::time::Duration;

use crate::rpc::{Alias, Handling, Quantization};
use crate::{ModelName, ToolFormat, Vllm, milliseconds};

/// The largest `max_batch`: a step must have room for a token of each request.
pub const MAX_BATCH: u32 = 512;
/// Most tools answer within it.
pub const TOOL_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub name: ModelName,
    /// Only models of one namespace may share an alias.
    pub namespace: Option<String>,
    /// `s3://bucket/prefix`, `hf://org/name[@rev]` or a folder.
    pub source: String,
    /// If `source` is an adapter, the model that it changes.
    pub base: Option<ModelName>,
    /// What clients may also put in `model`.
    pub aliases: Vec<Alias>,
    /// A model never evicts one of higher priority.
    pub priority: i32,
    /// Whether it shares its device with no other serving model.
    pub exclusive: bool,
    /// Left out, the checkpoint's own context.
    pub max_context: Option<NonZeroU32>,
    /// Requests that one replica runs at once.
    pub max_batch: NonZeroU32,
    /// Prompt tokens in a step that other requests wait for. Left out, as suits the device.
    pub max_prefill_chunk: Option<NonZeroU32>,
    pub quantization: Quantization,
    /// Left out, the checkpoint's own template, and the format that the template teaches.
    pub chat_template: Option<String>,
    pub tool_format: Option<ToolFormat>,
    /// Whether its steps verify drafts.
    pub speculates: bool,
    /// Of a smaller model that writes some of them. It is `None` unless the model speculates.
    pub draft_source: Option<String>,
    pub scaling: Scaling,
    /// Where it may be served. Empty is anywhere.
    pub regions: Box<[String]>,
    pub handling: Box<Handling>,
    /// Present if that is its engine.
    pub vllm: Option<Box<Vllm>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scaling {
    pub min_replicas: u32,
    pub max_replicas: NonZeroU32,
    /// Queued and running requests for each replica.
    pub target_concurrency: NonZeroU32,
    /// Both count from the end of the last request.
    pub park_after: Duration,
    pub release_after: Duration,
    /// A request's deadline in the queue.
    pub max_wait: Duration,
}

impl Default for Scaling {
    fn default() -> Self {
        Self {
            min_replicas: 0,
            max_replicas: const { NonZeroU32::new(4).unwrap() },
            target_concurrency: const { NonZeroU32::new(8).unwrap() },
            park_after: Duration::from_secs(60),
            release_after: Duration::from_secs(600),
            max_wait: Duration::from_secs(600),
        }
    }
}

impl ModelSpec {
    pub fn may_be_in(&self, region: Option<&str>) -> bool {
        self.regions.is_empty() || self.regions.iter().any(|it| Some(it.as_str()) == region)
    }

    /// Whether its requests stay within its regions if they go to the other.
    pub fn may_use(&self, other: &Self) -> bool {
        self.regions.is_empty() || !other.regions.is_empty() && other.regions.iter().all(|it| self.may_be_in(Some(it)))
    }

    /// Whether the other is served by the same replicas, with the same description.
    pub fn loads_as(&self, other: &Self) -> bool {
        (&self.source, self.max_context, self.max_batch) == (&other.source, other.max_context, other.max_batch)
            && (&self.chat_template, self.tool_format) == (&other.chat_template, other.tool_format)
            && (&self.draft_source, self.quantization) == (&other.draft_source, other.quantization)
            && self.vllm == other.vllm
    }
}

/// The defaults, under a name that is only a placeholder and without a source.
impl Default for ModelSpec {
    fn default() -> Self {
        Self {
            name: "unnamed".parse().expect("it is a valid name"),
            namespace: None,
            source: String::new(),
            base: None,
            aliases: Vec::new(),
            priority: 0,
            exclusive: false,
            max_context: None,
            max_batch: const { NonZeroU32::new(64).unwrap() },
            max_prefill_chunk: None,
            quantization: Quantization::None,
            chat_template: None,
            tool_format: None,
            speculates: true,
            draft_source: None,
            scaling: Scaling::default(),
            regions: Box::default(),
            vllm: None,
            handling: Box::new(Handling { tool_wait_ms: milliseconds(TOOL_WAIT), ..Handling::default() }),
        }
    }
}
