//! `Model` manifests: the YAML that `kubectl apply` takes. An unknown field is an error, since it is
//! most likely a misspelt one.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};

use crate::{MAX_BATCH, ModelName, ModelSpec, Scaling};

/// In one file.
const MAX_MANIFESTS: usize = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("{0}")]
    Malformed(String),
    #[error("the model `{model}`: {cause}")]
    Invalid { model: ModelName, cause: String },
}

/// A value that is written as text.
struct Text<T>(T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(D::Error::custom)
    }
}

struct Time(Duration);

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let explain = |_| format!("`{text}` is not a time; write it with units, as in 90s, 10m or 1h30m");
        humantime::parse_duration(text).map(Self).map_err(explain)
    }
}

#[derive(Deserialize)]
enum ApiVersion {
    #[serde(rename = "rouse.dev/v1alpha1")]
    V1Alpha1,
}

#[derive(Deserialize)]
enum Kind {
    Model,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    #[serde(rename = "apiVersion")]
    _version: ApiVersion,
    #[serde(rename = "kind")]
    _kind: Kind,
    metadata: Metadata,
    spec: Spec,
    #[serde(rename = "status")]
    _status: Option<IgnoredAny>,
}

/// With the fields that `kubectl get` writes, which mean nothing outside a cluster.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[expect(dead_code)]
struct Metadata {
    name: Text<ModelName>,
    namespace: Option<String>,
    labels: Option<BTreeMap<String, IgnoredAny>>,
    annotations: Option<BTreeMap<String, IgnoredAny>>,
    creation_timestamp: Option<IgnoredAny>,
    finalizers: Option<IgnoredAny>,
    generation: Option<IgnoredAny>,
    managed_fields: Option<IgnoredAny>,
    owner_references: Option<IgnoredAny>,
    resource_version: Option<IgnoredAny>,
    uid: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Spec {
    source: String,
    aliases: Option<Vec<Alias>>,
    /// `rouse serve` has one pool.
    #[serde(rename = "pools")]
    _pools: Option<Vec<String>>,
    priority: Option<i32>,
    exclusive: Option<bool>,
    max_context: Option<u32>,
    max_batch: Option<u32>,
    scaling: Option<ScalingFields>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Alias {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ScalingFields {
    min_replicas: Option<u32>,
    max_replicas: Option<u32>,
    target_concurrency: Option<u32>,
    park_after: Option<Text<Time>>,
    release_after: Option<Text<Time>>,
    max_wait: Option<Text<Time>>,
}

impl Manifest {
    fn into_spec(self, defaults: &ModelSpec) -> Result<ModelSpec, ManifestError> {
        let (name, spec) = (self.metadata.name.0, self.spec);
        let invalid = |cause: String| ManifestError::Invalid { model: name.clone(), cause };
        let positive = |field: &str, value: Option<u32>| {
            let zero = || invalid(format!("`{field}` is 0; use 1 or more, or leave it out"));
            value.map(|value| NonZeroU32::new(value).ok_or_else(zero)).transpose()
        };
        let time = |value: Option<Text<Time>>, default| value.map_or(default, |text| text.0.0);

        let max_batch = positive("maxBatch", spec.max_batch)?.unwrap_or(defaults.max_batch);
        if max_batch.get() > MAX_BATCH {
            return Err(invalid(format!("`maxBatch` is {max_batch}; use at most {MAX_BATCH}")));
        }
        let (given, usual) = (spec.scaling.unwrap_or_default(), defaults.scaling);
        let min_replicas = given.min_replicas.unwrap_or(usual.min_replicas);
        let max_replicas = positive("maxReplicas", given.max_replicas)?
            .unwrap_or_else(|| NonZeroU32::new(min_replicas).unwrap_or(NonZeroU32::MIN).max(usual.max_replicas));
        if min_replicas > max_replicas.get() {
            return Err(invalid(format!("`minReplicas` is {min_replicas}; raise `maxReplicas` to at least that")));
        }
        Ok(ModelSpec {
            source: spec.source,
            aliases: spec.aliases.into_iter().flatten().map(|alias| alias.name).collect(),
            priority: spec.priority.unwrap_or(defaults.priority),
            exclusive: spec.exclusive.unwrap_or(defaults.exclusive),
            max_context: positive("maxContext", spec.max_context)?.or(defaults.max_context),
            max_batch,
            scaling: Scaling {
                min_replicas,
                max_replicas,
                target_concurrency: positive("targetConcurrency", given.target_concurrency)?
                    .unwrap_or(usual.target_concurrency),
                park_after: time(given.park_after, usual.park_after),
                release_after: time(given.release_after, usual.release_after),
                max_wait: time(given.max_wait, usual.max_wait),
            },
            name,
        })
    }
}

/// Reads YAML documents, or JSON. What a manifest leaves out comes from `defaults`.
pub fn read_manifests(content: &[u8], defaults: &ModelSpec) -> Result<Vec<ModelSpec>, ManifestError> {
    let text = str::from_utf8(content).map_err(|_| ManifestError::Malformed("it is not UTF-8; save it so".into()))?;
    let mut options = serde_saphyr::Options::default();
    options.with_snippet = false;
    if let Some(budget) = &mut options.budget {
        (budget.max_documents, budget.max_nodes, budget.max_events) = (MAX_MANIFESTS, usize::MAX, usize::MAX);
        // One anchor for the scaling of every model is an ordinary file.
        budget.enforce_alias_anchor_ratio = false;
    }
    let manifests: Vec<Manifest> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| ManifestError::Malformed(error.to_string()))?;
    manifests.into_iter().map(|manifest| manifest.into_spec(defaults)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest(spec: &str) -> String {
        format!(
            "apiVersion: rouse.dev/v1alpha1\nkind: Model\nmetadata: {{name: m}}\nspec:\n  source: org/m\n  {spec}\n"
        )
    }

    fn read(text: &str) -> Result<Vec<ModelSpec>, String> {
        read_manifests(text.as_bytes(), &ModelSpec::default()).map_err(|error| error.to_string())
    }

    #[test]
    fn every_field_is_read_however_the_file_was_saved() {
        let text = manifest(
            "aliases: [{name: org/M}]\n  pools: [l4]\n  priority: -2 # low\n  exclusive: true\n  maxContext: 99\n  maxBatch: 512\n  \
             scaling: {minReplicas: 6, targetConcurrency: 3, parkAfter: 1m30s, releaseAfter: 2h, maxWait: 500ms}",
        );
        let positive = |number| NonZeroU32::new(number).unwrap();
        let want = ModelSpec {
            name: "m".parse().unwrap(),
            source: "org/m".into(),
            aliases: vec!["org/M".into()],
            priority: -2,
            exclusive: true,
            max_context: Some(positive(99)),
            max_batch: positive(512),
            scaling: Scaling {
                min_replicas: 6,
                max_replicas: positive(6),
                target_concurrency: positive(3),
                park_after: Duration::from_secs(90),
                release_after: Duration::from_secs(7200),
                max_wait: Duration::from_millis(500),
            },
        };
        for text in [format!("\u{feff}{text}"), text.replace('\n', "\r\n"), format!("---\n# none\n---\n{text}---\n")] {
            assert_eq!(read(&text).unwrap(), std::slice::from_ref(&want));
        }
        assert_eq!(read(&vec![manifest(""); 3000].join("---\n")).unwrap().len(), 3000);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, mentions) in [
            (manifest("maxContxt: 1"), &["`maxContxt`", "maxContext", "line 6"][..]),
            (manifest("scaling: {parkafter: 1s}"), &["`parkafter`", "parkAfter"]),
            (manifest("scaling: {parkAfter: 60}"), &["`60` is not a time", "line 6"]),
            (manifest("scaling: {minReplicas: 3, maxReplicas: 2}"), &["`m`", "raise `maxReplicas`"]),
            (manifest("maxBatch: 0"), &["`maxBatch` is 0"]),
            (manifest("maxBatch: 513"), &["at most 512"]),
            (manifest("source: again"), &["source", "line 6"]),
            (manifest("").replace("name: m", "name: M_1"), &["`M_1` is not a valid model name"]),
            (manifest("").replace("name: m", "nmae: m"), &["`nmae`"]),
            (manifest("").replace("v1alpha1", "v2"), &["rouse.dev/v1alpha1"]),
            (manifest("").replace("Model", "Pod"), &["Pod", "Model"]),
            (manifest("").replace("source: org/m", "priority: 1"), &["source"]),
        ] {
            let error = read(&text).unwrap_err();
            assert!(mentions.iter().all(|mention| error.contains(mention)), "{error}");
        }
    }
}
