//! `Model` manifests: the YAML that `kubectl apply` takes. An unknown field is an error, since it is
//! most likely a misspelt one.

use std::collections::BTreeMap;

use serde::de::{Error as _, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use crate::fields::{ModelFields, from_text};
use crate::{ModelName, ModelSpec, yaml};

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("{0}")]
    Malformed(String),
    #[error("the model `{model}` at line {line}: {cause}")]
    Invalid { model: ModelName, line: u64, cause: String },
}

#[derive(Deserialize)]
enum ApiVersion {
    #[serde(rename = "rouse.dev/v1alpha1")]
    V1Alpha1,
}

#[derive(Deserialize, PartialEq)]
enum Kind {
    Model,
    GpuPool,
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum Field {
    ApiVersion,
    Kind,
    Metadata,
    Spec,
    Status,
}

/// `None` for a `GpuPool`, which means nothing outside a cluster. Serde's own tagged enums would lose the
/// line of a mistake.
struct Manifest(Option<(Metadata, ModelFields)>);

impl<'de> Deserialize<'de> for Manifest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(None))
    }
}

impl<'de> Visitor<'de> for Manifest {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a manifest with apiVersion, kind, metadata and spec")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let (mut version, mut kind, mut metadata, mut spec) = (None::<ApiVersion>, None, None, None);
        while let Some(field) = map.next_key()? {
            match field {
                Field::ApiVersion => version = Some(map.next_value()?),
                Field::Kind => kind = Some(map.next_value()?),
                Field::Metadata => metadata = Some(map.next_value()?),
                Field::Spec if kind != Some(Kind::GpuPool) => spec = Some(map.next_value()?),
                Field::Spec | Field::Status => map.next_value().map(|IgnoredAny| ())?,
            }
        }
        let missing = |field| move || A::Error::missing_field(field);
        version.ok_or_else(missing("apiVersion"))?;
        Ok(Self(match kind.ok_or_else(missing("kind"))? {
            Kind::Model => Some((metadata.ok_or_else(missing("metadata"))?, spec.ok_or_else(missing("spec"))?)),
            Kind::GpuPool => None,
        }))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Name(#[serde(deserialize_with = "from_text")] ModelName);

/// With the fields that `kubectl get` writes, which mean nothing outside a cluster.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[expect(dead_code)]
struct Metadata {
    name: Spanned<Name>,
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

/// Reads YAML documents, or JSON. What a manifest leaves out comes from `defaults`. Each comes with the line of its name.
pub fn read_manifests(content: &[u8], defaults: &ModelSpec) -> Result<Vec<(u64, ModelSpec)>, ManifestError> {
    let manifests: Vec<Manifest> = yaml::documents(content).map_err(|flaw| ManifestError::Malformed(flaw.cause))?;
    let spec = |(Metadata { name, namespace, .. }, spec): (_, ModelFields)| {
        let (line, Name(model)) = (name.referenced.line(), name.value);
        let spec = spec.to_spec(model.clone(), namespace, defaults);
        Ok((line, spec.map_err(|cause| ManifestError::Invalid { model, line, cause })?))
    };
    manifests.into_iter().filter_map(|manifest| manifest.0).map(spec).collect()
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;
    use std::time::Duration;

    use super::*;
    use crate::Scaling;
    use crate::rpc::{Alias, Cascade, Handling, Quantization, Routing};

    fn manifest(spec: &str) -> String {
        format!(
            "apiVersion: rouse.dev/v1alpha1\nkind: Model\nmetadata: {{name: m}}\nspec:\n  source: org/m\n  {spec}\n"
        )
    }

    fn read(text: &str) -> Result<Vec<ModelSpec>, String> {
        let specs = read_manifests(text.as_bytes(), &ModelSpec::default()).map_err(|error| error.to_string())?;
        Ok(specs.into_iter().map(|(_, spec)| spec).collect())
    }

    #[test]
    fn every_field_is_read_however_the_file_was_saved() {
        let text = manifest(
            "aliases: [{name: org/M, weight: 3}]\n  pools: [l4]\n  priority: -2 # low\n  exclusive: true\n  maxContext: 99\n  maxBatch: 512\n  \
             maxPrefillChunk: 12\n  quantization: int8\n  speculation: {enabled: true, draftSource: org/d}\n  scaling: {minReplicas: 6, targetConcurrency: 3, parkAfter: 1m30s, releaseAfter: 2h, maxWait: 500ms, toolWait: 2s}\n  \
             regions: [eu]\n  capture: true\n  tools: {slimSchemas: true, resultCache: [{name: f, lifetime: 1m}], cascade: {model: s, minConfidence: 1},\
             routing: {model: e}}",
        );
        let positive = |number| NonZeroU32::new(number).unwrap();
        let want = ModelSpec {
            name: "m".parse().unwrap(),
            source: "org/m".into(),
            base: None,
            vllm: None,
            namespace: None,
            aliases: vec![Alias { name: "org/M".into(), weight: Some(3) }],
            priority: -2,
            exclusive: true,
            max_context: Some(positive(99)),
            chat_template: None,
            tool_format: None,
            speculates: true,
            draft_source: Some("org/d".into()),
            max_prefill_chunk: Some(positive(12)),
            quantization: Quantization::Int8,
            max_batch: positive(512),
            scaling: Scaling {
                min_replicas: 6,
                max_replicas: positive(6),
                target_concurrency: positive(3),
                park_after: Duration::from_secs(90),
                release_after: Duration::from_secs(7200),
                max_wait: Duration::from_millis(500),
            },
            regions: ["eu".to_owned()].into(),
            handling: Box::new(Handling {
                tool_wait_ms: 2000,
                slims_schemas: true,
                result_lifetimes_ms: [("f".into(), 60_000)].into(),
                cascade: Some(Cascade { model: "s".into(), min_confidence: 1.0 }),
                captures: true,
                routing: Some(Routing { model: "e".into(), top_tools: 8 }),
            }),
        };
        let pool = "apiVersion: rouse.dev/v1alpha1\nkind: GpuPool\nmetadata: {name: l4}\nspec: {maxWorkers: 2}\n---\n";
        for text in [
            format!("{pool}{text}"),
            format!("\u{feff}{text}"),
            text.replace('\n', "\r\n"),
            format!("---\n# none\n---\n{text}---\n"),
            format!("\u{feff}# Mine.\r\n\r\n---\r\n{}\r\n...\r\n", text.replace('\n', " \t\r\n\r\n")),
            // Two files that each begin with a mark, joined by `cat`.
            format!("\u{feff}{}\u{feff}---\n{text}", pool.trim_end_matches("---\n")),
            text.trim_end().to_owned(),
            text.replace("1m30s", "90s").replace("2h", "'120m'").replace("500ms", "0.5s"),
        ] {
            assert_eq!(read(&text).unwrap(), std::slice::from_ref(&want));
        }
        let off = read(&manifest("quantization: none\n  speculation: {enabled: false, draftSource: org/d}")).unwrap();
        assert_eq!((off[0].speculates, &off[0].draft_source, off[0].quantization), (false, &None, Quantization::None));
        let vllm = read(&manifest("engine: vllm\n  gpus: 4\n  vllm: {args: [--model-impl=x], env: {A: b}}")).unwrap();
        let vllm = vllm[0].vllm.as_ref().unwrap();
        assert_eq!((vllm.gpus, vllm.is_custom(), &*vllm.fields.env.as_ref().unwrap()["A"]), (Some(4), true, "b"));
        assert_eq!(read(&vec![manifest(""); 3000].join("---\n")).unwrap().len(), 3000);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, mentions) in [
            (manifest("maxContxt: 1"), &["`maxContxt`", "maxContext", "line 6"][..]),
            (manifest("scaling: {parkafter: 1s}"), &["`parkafter`", "parkAfter"]),
            (manifest("scaling: {parkAfter: 60}"), &["`60` is not a time", "line 6"]),
            (manifest("scaling: {minReplicas: 3, maxReplicas: 2}"), &["`m`", "raise `maxReplicas`"]),
            (manifest("regions: []"), &["`regions` is empty", "line 3"]),
            (format!("\u{feff}#\r\n---\r\n---\r\n{}", manifest("regions: []")), &["`m` at line 6"]),
            (manifest("").replace("  source", "\tsource"), &["tab", "line 5"]),
            (manifest("tools: {slim: true}"), &["`slim`", "slimSchemas", "line 6"]),
            (manifest("tools: {resultCache: [{name: f}]}"), &["lifetime"]),
            (manifest("tools: {resultCache: [{name: f, lifetime: 1s}, {name: f, lifetime: 2s}]}"), &["`f` twice"]),
            (manifest("tools: {cascade: {model: m}}"), &["the model itself"]),
            (manifest("tools: {cascade: {model: org/S}}"), &["`cascade.model`", "not a valid model name"]),
            (manifest("tools: {cascade: {model: s, minConfidence: 80}}"), &["from 0 to 1"]),
            (manifest("tools: {routing: {model: m}}"), &["`routing.model` is the model itself"]),
            (manifest("tools: {routing: {model: e, topTools: 0}}"), &["from 1 to 512"]),
            (manifest("base: org/B"), &["`base` must name a Model"]),
            (manifest("base: m"), &["`base` is the model itself"]),
            (manifest("base: b\n  scaling: {minReplicas: 1}"), &["`minReplicas`", "set it on `b`"]),
            (manifest("base: b\n  quantization: int8"), &["`quantization`", "set it on `b`"]),
            (manifest("engine: sglang"), &["sglang", "vllm"]),
            (manifest("gpus: 2"), &["`engine: vllm`"]),
            (manifest("vllm: {args: [--enforce-eager]}"), &["`engine: vllm`"]),
            (manifest("engine: vllm\n  base: b"), &["`engine`", "set it on `b`"]),
            (manifest("engine: vllm\n  gpus: 0"), &["use 1 to 16"]),
            (manifest("engine: vllm\n  quantization: int8"), &["`quantization`", "`vllm.args`"]),
            (manifest("engine: vllm\n  vllm: {args: [--max_model_len=9]}"), &["--max-model-len", "`maxContext`"]),
            (manifest("engine: vllm\n  vllm: {args: [-tp, '2']}"), &["-tp", "`gpus`"]),
            (manifest("engine: vllm\n  vllm: {env: {A=b: c}}"), &["`A=b`"]),
            (manifest("maxBatch: 0"), &["`maxBatch` is 0"]),
            (manifest("quantization: fp8"), &["fp8", "int8"]),
            (manifest("maxPrefillChunk: 0"), &["`maxPrefillChunk` is 0"]),
            (manifest("maxBatch: 513"), &["at most 512"]),
            (manifest("source: again"), &["source", "line 6"]),
            (manifest("").replace("name: m", "name: M_1"), &["`M_1` is not a valid model name"]),
            (manifest("").replace("name: m", "nmae: m"), &["`nmae`"]),
            (manifest("").replace("v1alpha1", "v2"), &["rouse.dev/v1alpha1"]),
            (manifest("").replace("Model", "Pod"), &["Pod", "Model"]),
            (manifest("").replace("source: org/m", "priority: 1"), &["source"]),
        ] {
            let error = read(&text).unwrap_err();
            assert!(mentions.iter().chain(&["line "]).all(|mention| error.contains(mention)), "{error}");
        }
    }
}
