//! The ways in which model families write tool calls, by name.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ToolFormat {
    Generic,
    Hermes,
    Qwen3Xml,
    Granite3,
    Llama3,
    Mistral,
    MistralId,
    MistralList,
    Internlm2,
    Harmony,
    #[serde(rename = "deepseek-v3.1")]
    DeepseekV31,
    #[serde(rename = "deepseek-v3.2")]
    DeepseekV32,
    DeepseekV4,
    #[serde(rename = "deepseek-v4.1")]
    DeepseekV41,
}

impl ToolFormat {
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().expect("it is written as text").to_owned()
    }
}

impl FromStr for ToolFormat {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}
