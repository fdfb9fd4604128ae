//! The files that users write: manifests, and keys.

use std::time::Instant;

use rouse_api::keys::{Key, Keys, with_key};
use rouse_api::{MAX_BATCH, ModelName, ModelSpec, read_manifests, settle_aliases};
use rouse_checkpoint::Source;
use serde_json::json;

const YAML: &str = "\
apiVersion: rouse.dev/v1alpha1
kind: Model
metadata: {name: m, labels: &labels {a: b}, annotations: *labels}
spec:
  source: s3://bucket/m # A remark.
  chatTemplate: |
    {{ messages }}
  scaling: {minReplicas: 1, parkAfter: 1m30s}
---
apiVersion: rouse.dev/v1alpha1
kind: GpuPool
metadata: {name: l4}
spec: {maxWorkers: 2}
";

pub fn seeds() -> Vec<Vec<u8>> {
    let scaling = json!({"maxReplicas": 2, "targetConcurrency": 3, "releaseAfter": "2h", "maxWait": "500ms"});
    let spec = json!({
        "source": "org/m@main", "aliases": [{"name": "org/M", "weight": 3}], "pools": ["l4"], "priority": -2,
        "exclusive": true, "maxContext": 99, "maxBatch": 8, "maxPrefillChunk": 12, "quantization": "int8",
        "toolFormat": "hermes", "speculation": {"enabled": true, "draftSource": "./d"}, "scaling": scaling,
    });
    let model = json!({"apiVersion": "rouse.dev/v1alpha1", "kind": "Model", "metadata": {"name": "n"}, "spec": spec});
    let key = json!({"name": "k", "sha256": "0".repeat(64), "tenant": "t", "models": ["m*"], "tokensPerMinute": 9});
    let keys = [format!("version: 1\nkeys:\n- {key}\n"), json!({"version": 1, "keys": [key]}).to_string()];
    [YAML.into(), model.to_string()].into_iter().chain(keys).map(String::into_bytes).collect()
}

fn check_spec(spec: &ModelSpec) {
    let ModelSpec { name, scaling, max_batch, .. } = spec;
    assert_eq!(name.to_string().parse::<ModelName>().ok().as_ref(), Some(name));
    assert!(scaling.min_replicas <= scaling.max_replicas.get() && max_batch.get() <= MAX_BATCH);
    let times = [scaling.park_after, scaling.release_after, scaling.max_wait];
    assert!(times.into_iter().all(|time| Instant::now().checked_add(time).is_some()), "{scaling:?}");
    // An allow list sees the full form, so that must name what a worker then reads.
    if let Ok(source) = spec.source.parse::<Source>() {
        assert_eq!(source.to_string().parse::<Source>().ok(), Some(source));
    }
}

pub fn check(input: &[u8]) -> bool {
    if Keys::read(input).is_ok() {
        let key = Key { name: "new".into(), ..Key::default() };
        if let Ok(text) = with_key(input, &key, "secret") {
            let keys = Keys::read(text.as_bytes()).unwrap_or_else(|error| panic!("{error}: {text}"));
            assert_eq!(keys.find("secret").map(|key| &key.name), Some(&key.name));
        }
        return true;
    }
    let Ok(manifests) = read_manifests(input, &ModelSpec::default()) else { return false };
    let mut specs: Vec<ModelSpec> = manifests.into_iter().map(|(_, spec)| spec).collect();
    specs.iter().for_each(check_spec);
    settle_aliases(&mut specs, &[]);
    true
}
