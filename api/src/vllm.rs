//! What a `Model` asks of vLLM, if that is its engine.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A worker is one pod, so its GPUs are of one node.
pub const MAX_GPUS: u32 = 16;
/// Of the arguments and the environment together. They are sent with every order.
const MAX_SETTINGS_BYTES: usize = 32 << 10;

/// The flags that Rouse must have its own way, and what to use instead.
const OWN_FLAGS: [(&str, &str); 9] = [
    ("--tensor-parallel-size", "set `gpus`"),
    ("-tp", "set `gpus`"),
    ("--max-model-len", "set `maxContext`"),
    ("--max-num-seqs", "set `maxBatch`"),
    ("--model", "set `source`"),
    ("--served-model-name", "set `aliases`"),
    ("--uds", "clients reach it through the gateway"),
    ("--port", "clients reach it through the gateway"),
    ("--api-key", "the gateway checks keys"),
];

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Native,
    Vllm,
}

impl std::str::FromStr for Engine {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "native" => Ok(Self::Native),
            "vllm" => Ok(Self::Vllm),
            _ => Err("use native or vllm"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VllmFields {
    /// In a cluster, an image that has `vllm` on its PATH. Left out, the chart's.
    #[schemars(length(min = 1, max = 512))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Further arguments of `vllm serve`.
    #[schemars(length(max = 128))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// Variables for vLLM's process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vllm {
    /// Left out, as its plan says.
    pub gpus: Option<u32>,
    pub fields: VllmFields,
}

impl Vllm {
    pub(crate) fn new(gpus: Option<u32>, fields: VllmFields) -> Result<Self, String> {
        if let Some(gpus) = gpus.filter(|gpus| !(1..=MAX_GPUS).contains(gpus)) {
            return Err(format!("`gpus` is {gpus}; use 1 to {MAX_GPUS}, or leave it out"));
        }
        let (arguments, variables) = (fields.args.iter().flatten(), fields.env.iter().flatten());
        let flags = arguments.clone().filter_map(|it| Some(it.split(['=', ' ']).next()?.replace('_', "-")));
        if let Some((flag, remedy)) = flags.filter_map(|flag| OWN_FLAGS.iter().find(|own| own.0 == flag)).next() {
            return Err(format!("`vllm.args` has {flag}, which is Rouse's to set; leave it out: {remedy}"));
        }
        if let Some((name, _)) = variables.clone().find(|(name, _)| name.is_empty() || name.contains('=')) {
            return Err(format!("`vllm.env` has `{name}`, which is no name of a variable; write NAME: value"));
        }
        let texts = arguments.chain(variables.flat_map(|(name, value)| [name, value]));
        if texts.map(String::len).sum::<usize>() > MAX_SETTINGS_BYTES {
            return Err(format!("`vllm.args` and `vllm.env` have more than {MAX_SETTINGS_BYTES} bytes; shorten them"));
        }
        Ok(Self { gpus, fields })
    }

    /// Whether it can make a worker run code of its author's choice.
    pub fn is_custom(&self) -> bool {
        let VllmFields { image, args, env } = &self.fields;
        image.is_some() || args.iter().flatten().next().is_some() || env.iter().flatten().next().is_some()
    }
}
