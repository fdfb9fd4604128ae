//! The `tools` of a `Model`'s `spec`, as users write it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fields::Time;
use crate::rpc::{Cascade, Handling, Routing};
use crate::{ModelName, milliseconds};

/// Every gateway is sent them with each catalogue.
const MAX_CACHED_TOOLS: usize = 128;
const MIN_CONFIDENCE: f64 = 0.5;
const TOP_TOOLS: u32 = 8;
const MAX_TOP_TOOLS: u32 = 512;

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ToolFields {
    /// Shows the model its tools' schemas without what tells it nothing. Calls are still held to the whole schemas.
    slim_schemas: Option<bool>,
    /// The tools whose results are remembered. When the model makes the same call again for the same API key, it is given that result, and the caller is not asked.
    #[schemars(length(max = MAX_CACHED_TOOLS))]
    result_cache: Option<Vec<CachedTool>>,
    /// A smaller model that is asked first. This one is asked only if that writes no call, or is unsure.
    cascade: Option<CascadeFields>,
    /// Of a request with many tools, shows the model only those that its user's messages are about.
    routing: Option<RoutingFields>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct RoutingFields {
    /// The name of a Model in this namespace that makes embeddings.
    #[schemars(length(min = 1, max = 253))]
    model: String,
    /// How many tools a message brings in. A request with no more than these is left as it is.
    #[schemars(range(min = 1, max = MAX_TOP_TOOLS), extend("default" = TOP_TOOLS))]
    top_tools: Option<u32>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CachedTool {
    /// The tool's name.
    #[schemars(length(min = 1, max = 256))]
    name: String,
    /// How long a result is used, from when it arrives.
    lifetime: Time,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct CascadeFields {
    /// The name of a Model in this namespace.
    #[schemars(length(min = 1, max = 253))]
    model: String,
    /// Its calls are taken if it gave each of their tokens at least this probability.
    #[schemars(range(min = 0, max = 1), extend("default" = MIN_CONFIDENCE))]
    min_confidence: Option<f64>,
}

/// `field` names a model that works for `owner`.
fn helper(field: &str, name: &str, owner: &ModelName, remedy: &str) -> Result<String, String> {
    match name.parse::<ModelName>() {
        Ok(model) if model == *owner => Err(format!("`{field}` is the model itself; name {remedy}")),
        Ok(model) => Ok(model.to_string()),
        Err(error) => Err(format!("in `{field}`, {error}")),
    }
}

impl CascadeFields {
    fn to_cascade(&self, owner: &ModelName) -> Result<Cascade, String> {
        let model = helper("cascade.model", &self.model, owner, "a smaller one")?;
        match self.min_confidence.unwrap_or(MIN_CONFIDENCE) {
            least @ 0.0..=1.0 => Ok(Cascade { model, min_confidence: least as f32 }),
            other => Err(format!("`minConfidence` is {other}; use a number from 0 to 1")),
        }
    }
}

impl RoutingFields {
    fn to_routing(&self, owner: &ModelName) -> Result<Routing, String> {
        let model = helper("routing.model", &self.model, owner, "an embedding model")?;
        match self.top_tools.unwrap_or(TOP_TOOLS) {
            top_tools @ 1..=MAX_TOP_TOOLS => Ok(Routing { model, top_tools }),
            other => Err(format!("`topTools` is {other}; use a number from 1 to {MAX_TOP_TOOLS}")),
        }
    }
}

impl ToolFields {
    /// With only its own part filled in.
    pub fn to_handling(&self, owner: &ModelName) -> Result<Handling, String> {
        let mut result_lifetimes_ms = BTreeMap::new();
        for CachedTool { name, lifetime } in self.result_cache.iter().flatten() {
            if result_lifetimes_ms.insert(name.clone(), milliseconds(lifetime.0)).is_some() {
                return Err(format!("`resultCache` names `{name}` twice; delete one"));
            }
        }
        if result_lifetimes_ms.len() > MAX_CACHED_TOOLS {
            return Err(format!(
                "`resultCache` has {} tools; keep at most {MAX_CACHED_TOOLS}",
                result_lifetimes_ms.len()
            ));
        }
        Ok(Handling {
            slims_schemas: self.slim_schemas.unwrap_or_default(),
            result_lifetimes_ms,
            cascade: self.cascade.as_ref().map(|cascade| cascade.to_cascade(owner)).transpose()?,
            routing: self.routing.as_ref().map(|routing| routing.to_routing(owner)).transpose()?,
            ..Handling::default()
        })
    }
}
