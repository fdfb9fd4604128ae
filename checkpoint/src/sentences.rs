//! What the files of `sentence-transformers` say of an embedding model. Without them it is pooled by the mean.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use rouse_api::rpc::Pooling;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::parse_json;
use crate::{Checkpoint, Error};

pub(crate) const MODULES: &str = "modules.json";
pub(crate) const POOLING: &str = "1_Pooling/config.json";
pub(crate) const LIMITS: &str = "sentence_bert_config.json";

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
}

#[derive(Default, Deserialize)]
struct Limits {
    max_seq_length: Option<NonZeroU32>,
}

fn unsupported(what: String) -> Error {
    Error::Unsupported { what, remedy: "use an embedding model that only pools, by the mean or by its first token" }
}

impl Checkpoint {
    async fn json_or_default<T: DeserializeOwned + Default>(&self, path: &str) -> Result<T, Error> {
        self.read_optional(path).await?.map_or_else(|| Ok(T::default()), |bytes| parse_json(path, &bytes))
    }

    /// The longest text that it was trained on.
    pub(crate) async fn trained_length(&self) -> Result<Option<u32>, Error> {
        Ok(self.json_or_default::<Limits>(LIMITS).await?.max_seq_length.map(Into::into))
    }

    /// Of an encoder.
    pub async fn pooling(&self) -> Result<Pooling, Error> {
        let (modules, settings): (Vec<Module>, BTreeMap<String, Value>) =
            tokio::try_join!(self.json_or_default(MODULES), self.json_or_default(POOLING))?;
        let mut classes = modules.iter().filter_map(|module| module.class.rsplit('.').next());
        if let Some(class) = classes.find(|class| !["Transformer", "Pooling", "Normalize"].contains(class)) {
            return Err(unsupported(format!("the module `{class}` in {MODULES}")));
        }
        let modes = settings.iter().filter_map(|(name, value)| match value {
            Value::String(mode) if name == "pooling_mode" => Some(mode.as_str()),
            Value::Array(_) if name == "pooling_mode" => Some("several modes"),
            Value::Bool(true) => name.strip_prefix("pooling_mode_"),
            _ => None,
        });
        match modes.collect::<Vec<_>>()[..] {
            [] | ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
            ["cls" | "cls_token"] => Ok(Pooling::First),
            ref others => Err(unsupported(format!("pooling by {}", others.join(" and ")))),
        }
    }
}
