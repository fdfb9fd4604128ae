//! What a worker's pod is made from.

use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::{Container, NodeSelectorRequirement, Pod, PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use rouse_api::Device;
use serde_json::{Value, json};

use super::{AVOIDS, CONTAINER, DEVICE_BYTES, KIND, Key, NUMBER, OPERATOR, POOL, TEMPLATE, name};
use crate::Settings;
use crate::crd::{GpuPoolSpec, REGION_LABEL};
use crate::kind::{Kind, pool_of};

/// For the worker's own code, vocabularies and grammars.
const OVERHEAD_BYTES: u64 = 512 << 20;
/// For the driver, cuBLASLt and the buffers that carry weights to a GPU.
const CUDA_HOST_BYTES: u64 = 1 << 30;
/// For a process of vLLM, which has one for each GPU.
const VLLM_HOST_BYTES: u64 = 4 << 30;
/// Where the worker's program is in its own image, and where it is copied for vLLM's.
const PROGRAM: &str = "/usr/local/bin/rouse";
const COPY_FOLDER: &str = "/opt/rouse";

/// The pod of any worker of one group.
#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pod: PodTemplateSpec,
    hash: String,
    kind: Option<Kind>,
    device_bytes: u64,
}

/// The path of a field in `given` that `known` lacks.
fn unknown_field(given: &Value, known: &Value) -> Option<String> {
    match (given, known) {
        (Value::Object(given), _) => given.iter().filter(|(_, value)| !value.is_null()).find_map(|(name, value)| {
            let rest = known.get(name).map_or(Some(String::new()), |known| unknown_field(value, known));
            rest.map(|rest| format!(".{name}{rest}"))
        }),
        (Value::Array(given), Value::Array(known)) => {
            let mut pairs = given.iter().zip(known).enumerate();
            pairs.find_map(|(index, (given, known))| Some(format!("[{index}]{}", unknown_field(given, known)?)))
        }
        _ => None,
    }
}

/// Kubernetes takes `cpu: 2` for `cpu: "2"`.
fn quote_quantities(value: &mut Value, is_quantity: bool) {
    match value {
        Value::Number(number) if is_quantity => *value = number.to_string().into(),
        Value::Array(items) => items.iter_mut().for_each(|item| quote_quantities(item, false)),
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| {
            quote_quantities(
                field,
                is_quantity || ["limits", "requests", "sizeLimit", "overhead"].contains(&name.as_str()),
            );
        }),
        _ => {}
    }
}

fn read_template(mut given: Value) -> Result<PodTemplateSpec, String> {
    quote_quantities(&mut given, false);
    let template: PodTemplateSpec = serde_path_to_error::deserialize(&given)
        .map_err(|error| format!("`template.{}` is wrong: {}; write it as in a pod", error.path(), error.inner()))?;
    match unknown_field(&given, &json!(template)) {
        Some(path) => Err(format!("`template{path}` is no field of a pod; check its spelling and its place")),
        None => Ok(template),
    }
}

/// The worker runs in vLLM's image, into which its own copies it first. That is after the pool's template, which may
/// name another image of Rouse.
fn move_into_image(pod: &mut PodSpec, image: &str) -> Result<(), String> {
    let mount = |name, path| json!({"name": name, "mountPath": path});
    let Some(worker) = pod.containers.iter().find(|it| it.name == CONTAINER) else { return Ok(()) };
    let Container { image: own_image, image_pull_policy, security_context, .. } = worker;
    let copier = json!({
        "name": "copy-rouse",
        "image": own_image,
        "imagePullPolicy": image_pull_policy,
        "securityContext": security_context,
        // A quota may demand them, and they do not add to the pod's.
        "resources": worker.resources,
        "command": ["cp", PROGRAM, COPY_FOLDER],
        "volumeMounts": [mount("rouse", COPY_FOLDER)],
    });
    // The root is read-only, and the user has no entry in the image.
    let variables = [("HOME", "/tmp"), ("USER", "rouse")].map(|(name, value)| json!({"name": name, "value": value}));
    let worker = json!({
        "name": CONTAINER,
        "image": image,
        "command": [format!("{COPY_FOLDER}/rouse")],
        "env": variables,
        "volumeMounts": [mount("rouse", COPY_FOLDER), mount("shm", "/dev/shm")],
    });
    // Its processes talk through shared memory, of which a container has only 64 MiB.
    let volumes = json!([{"name": "rouse", "emptyDir": {}}, {"name": "shm", "emptyDir": {"medium": "Memory"}}]);
    let more = json!({"spec": {"initContainers": [copier], "containers": [worker], "volumes": volumes}});
    pod.merge_from(read_template(more)?.spec.unwrap_or_default());
    Ok(())
}

/// Terms are alternatives, so each must have it.
fn keep_off(pod: &mut PodSpec, node: &str) {
    let affinity = pod.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let terms =
        &mut affinity.required_during_scheduling_ignored_during_execution.get_or_insert_default().node_selector_terms;
    terms.resize(terms.len().max(1), Default::default());
    let other = NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "NotIn".into(),
        values: Some(vec![node.into()]),
    };
    terms.iter_mut().for_each(|term| term.match_fields.get_or_insert_default().push(other.clone()));
}

impl Template {
    /// The chart's, then what follows from the spec, and then the pool's own. `device_bytes` are of each device.
    pub fn new(
        settings: &Settings,
        spec: &GpuPoolSpec,
        kind: Option<&Kind>,
        device_bytes: u64,
    ) -> Result<Self, String> {
        let host_bytes = spec.host_memory.bytes();
        let for_each_device = match (spec.device(), kind) {
            (Device::Cpu, None) => device_bytes + host_bytes,
            (Device::Cpu, Some(_)) => device_bytes,
            (Device::Cuda, None) => CUDA_HOST_BYTES + host_bytes,
            (Device::Cuda, Some(_)) => VLLM_HOST_BYTES + host_bytes,
        };
        let devices = kind.map_or(1, |kind| kind.gpus);
        let memory = (u64::from(devices) * for_each_device + OVERHEAD_BYTES).div_ceil(1 << 20);
        let mut resources = json!({"requests": {"memory": format!("{memory}Mi")}});
        let mut tolerations = Value::Null;
        if let Some(device) = spec.resource() {
            (resources["requests"][device], resources["limits"][device]) = (devices.into(), devices.into());
            tolerations = json!([{"key": device, "operator": "Exists", "effect": "NoSchedule"}]);
        }
        let cache = match (&spec.cache.claim_name, &spec.cache.host_path) {
            (Some(claim), _) => json!({"name": "cache", "persistentVolumeClaim": {"claimName": claim}}),
            (_, Some(path)) => json!({"name": "cache", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}),
            _ => json!({"name": "cache", "emptyDir": {}}),
        };
        let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let mut container = json!({
            "name": CONTAINER,
            "args": [
                "worker",
                "--listen=$(POD_IP)",
                "--pod-uid=$(POD_UID)",
                format!("--operator={}", settings.pool_url),
                "--peer-certs=/etc/rouse/peer",
                format!("--device={}", spec.device().name()),
                format!("--usable-memory={device_bytes}"),
                format!("--host-memory={host_bytes}"),
                "--cache-dir=/cache",
                format!("--cache-size={}", spec.cache.size.bytes()),
            ],
            "env": [field("POD_IP", "status.podIP"), field("POD_UID", "metadata.uid")],
            "ports": [{"name": "worker", "containerPort": rouse_api::WORKER_PORT}],
            "resources": resources,
            "volumeMounts": [{"name": "cache", "mountPath": "/cache"}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        if let (Some(kind), Some(arguments)) = (kind, container["args"].as_array_mut()) {
            arguments.push(format!("--vllm-gpus={}", kind.gpus).into());
        }
        let own = json!({"spec": {"containers": [container], "volumes": [cache], "nodeSelector": spec.node_labels()}});

        let mut pod = settings.worker.clone();
        pod.merge_from(read_template(own)?);
        pod.merge_from(spec.template.clone().map(read_template).transpose()?.unwrap_or_default());
        let merged = pod.spec.get_or_insert_default();
        // A worker that has ended has lost its models, so the pool must hear of it and start another.
        merged.restart_policy = Some("Never".into());
        // No template leads out of the pool's region.
        if let Some(region) = spec.region.clone() {
            merged.node_selector.get_or_insert_default().insert(REGION_LABEL.into(), region);
        }
        // Merging would replace the list.
        merged
            .tolerations
            .get_or_insert_default()
            .extend(serde_json::from_value::<Vec<_>>(tolerations).unwrap_or_default());
        if let Some(stray) = merged.containers.iter().find(|it| it.name != CONTAINER && it.image.is_none()) {
            return Err(format!(
                "the container `{}` of `template` has no image; name it `{CONTAINER}` to change the worker's",
                stray.name
            ));
        }
        if let Some(kind) = kind {
            move_into_image(merged, kind.image.as_ref().unwrap_or(&settings.vllm_image))?;
        }
        let hash = blake3::hash(json!(pod).to_string().as_bytes()).to_hex()[..16].to_owned();
        Ok(Self { hash, pod, kind: kind.cloned(), device_bytes })
    }

    pub fn has_made(&self, pod: &Pod) -> bool {
        pod.annotations().get(TEMPLATE) == Some(&self.hash)
    }

    /// `near` are the nodes that it had best run on, and `avoids` is one that it must not.
    pub fn pod(
        &self,
        settings: &Settings,
        owner: &OwnerReference,
        key: &Key,
        near: &[String],
        avoids: Option<&str>,
    ) -> Pod {
        let PodTemplateSpec { metadata, spec } = self.pod.clone();
        let mut pod = Pod { metadata: metadata.unwrap_or_default(), spec, status: None };
        (pod.metadata.name, pod.metadata.namespace) = (Some(name(settings, key)), None);
        pod.metadata.owner_references = Some(vec![owner.clone()]);
        pod.labels_mut().extend(
            [(OPERATOR, &*settings.name), (POOL, pool_of(&key.0))].map(|(name, value)| (name.into(), value.into())),
        );
        let annotations =
            [(NUMBER, key.1.to_string()), (TEMPLATE, self.hash.clone()), (DEVICE_BYTES, self.device_bytes.to_string())];
        pod.annotations_mut().extend(annotations.map(|(name, value)| (name.into(), value)));
        pod.annotations_mut().extend(self.kind.as_ref().map(|kind| (KIND.into(), json!(kind).to_string())));
        if let Some(node) = avoids {
            pod.annotations_mut().insert(AVOIDS.into(), node.into());
            keep_off(pod.spec.get_or_insert_default(), node);
        }
        for node in near {
            let affinity =
                pod.spec.get_or_insert_default().affinity.get_or_insert_default().node_affinity.get_or_insert_default();
            let term = json!({"weight": 50, "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}});
            affinity
                .preferred_during_scheduling_ignored_during_execution
                .get_or_insert_default()
                .extend(serde_json::from_value(term));
        }
        pod
    }
}
