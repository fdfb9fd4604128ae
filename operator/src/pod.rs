//! A worker's pod: what it is made from, and what its status says.

use std::time::Duration;

use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::{ContainerState, Pod, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rouse_api::Device;
use rouse_pool::machine::Stall;
use serde_json::{Value, json};

use crate::Settings;
use crate::crd::{GpuPoolSpec, REGION_LABEL};

/// Labels: whose worker it is, and of which pool.
pub const OPERATOR: &str = "rouse.dev/operator";
const POOL: &str = "rouse.dev/pool";
/// Annotations: its number in that pool, a hash of its template, and its `--memory`.
const NUMBER: &str = "rouse.dev/number";
const TEMPLATE: &str = "rouse.dev/template";
const DEVICE_BYTES: &str = "rouse.dev/device-bytes";
const CONTAINER: &str = "worker";
/// For the worker's own code, vocabularies and grammars.
const OVERHEAD_BYTES: u64 = 512 << 20;
/// For the driver, cuBLASLt and the buffers that carry weights to a GPU.
const CUDA_HOST_BYTES: u64 = 1 << 30;

/// A worker, by its pool and number.
pub type Key = (String, u64);

/// The pod of any worker of one pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pod: PodTemplateSpec,
    hash: String,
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

impl Template {
    /// The chart's, then what follows from the spec, and then the pool's own.
    pub fn new(settings: &Settings, spec: &GpuPoolSpec, device_bytes: u64) -> Result<Self, String> {
        let in_host_memory = match spec.device() {
            Device::Cpu => device_bytes,
            Device::Cuda => CUDA_HOST_BYTES,
        };
        let memory = (in_host_memory + spec.host_memory.bytes() + OVERHEAD_BYTES).div_ceil(1 << 20);
        let mut resources = json!({"requests": {"memory": format!("{memory}Mi")}});
        let mut tolerations = Value::Null;
        if let Some(device) = spec.resource() {
            (resources["requests"][device], resources["limits"][device]) = ("1".into(), "1".into());
            tolerations = json!([{"key": device, "operator": "Exists", "effect": "NoSchedule"}]);
        }
        let cache = match (&spec.cache.claim_name, &spec.cache.host_path) {
            (Some(claim), _) => json!({"name": "cache", "persistentVolumeClaim": {"claimName": claim}}),
            (_, Some(path)) => json!({"name": "cache", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}),
            _ => json!({"name": "cache", "emptyDir": {}}),
        };
        let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let container = json!({
            "name": CONTAINER,
            "args": [
                "worker",
                "--listen=$(POD_IP)",
                "--pod-uid=$(POD_UID)",
                format!("--pool={}", settings.pool_url),
                "--peer-certs=/etc/rouse/peer",
                format!("--device={}", spec.device().name()),
                format!("--memory={device_bytes}"),
                format!("--host-memory={}", spec.host_memory.bytes()),
                "--cache-dir=/cache",
                format!("--cache-size={}", spec.cache.size.bytes()),
            ],
            "env": [field("POD_IP", "status.podIP"), field("POD_UID", "metadata.uid")],
            "ports": [{"name": "worker", "containerPort": rouse_api::WORKER_PORT}],
            "resources": resources,
            "volumeMounts": [{"name": "cache", "mountPath": "/cache"}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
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
        Ok(Self { hash: blake3::hash(json!(pod).to_string().as_bytes()).to_hex()[..16].to_owned(), pod })
    }

    pub fn has_made(&self, pod: &Pod) -> bool {
        pod.annotations().get(TEMPLATE) == Some(&self.hash)
    }

    /// `near` are the nodes that it had best run on.
    pub fn pod(
        &self,
        settings: &Settings,
        owner: &OwnerReference,
        key: &Key,
        device_bytes: u64,
        near: &[String],
    ) -> Pod {
        let PodTemplateSpec { metadata, spec } = self.pod.clone();
        let mut pod = Pod { metadata: metadata.unwrap_or_default(), spec, status: None };
        (pod.metadata.name, pod.metadata.namespace) = (Some(name(settings, key)), None);
        pod.metadata.owner_references = Some(vec![owner.clone()]);
        pod.labels_mut()
            .extend([(OPERATOR, &settings.name), (POOL, &key.0)].map(|(name, value)| (name.into(), value.clone())));
        let annotations =
            [(NUMBER, key.1.to_string()), (TEMPLATE, self.hash.clone()), (DEVICE_BYTES, device_bytes.to_string())];
        pod.annotations_mut().extend(annotations.map(|(name, value)| (name.into(), value)));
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

/// A number's upper half is the epoch in which it was given.
pub fn name(settings: &Settings, (pool, number): &Key) -> String {
    format!("{}-{pool}-{:x}-{}", settings.name, number >> 32, *number as u32)
}

pub fn key(pod: &Pod) -> Option<Key> {
    Some((pod.labels().get(POOL)?.clone(), pod.annotations().get(NUMBER)?.parse().ok()?))
}

pub fn device_bytes(pod: &Pod) -> u64 {
    pod.annotations().get(DEVICE_BYTES).and_then(|text| text.parse().ok()).unwrap_or_default()
}

/// The one that it was made for.
pub fn region(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_selector.as_ref()?.get(REGION_LABEL).map(String::as_str)
}

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

fn state(pod: &Pod) -> Option<&ContainerState> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|it| it.name == CONTAINER)?.state.as_ref()
}

/// Once the worker runs.
pub fn ip(pod: &Pod) -> Option<&str> {
    state(pod)?.running.as_ref().and(pod.status.as_ref()?.pod_ip.as_deref())
}

/// Why the worker has ended, if it has, and the end of its log.
pub fn ending(pod: &Pod) -> Option<(String, Option<&str>)> {
    let status = pod.status.as_ref()?;
    if let Some(end) = state(pod).and_then(|state| state.terminated.as_ref()) {
        let reason = status.reason.as_deref().or(end.reason.as_deref()).unwrap_or("ended");
        return Some((format!("{reason}, exit code {}", end.exit_code), end.message.as_deref()));
    }
    let cause =
        || status.message.clone().or_else(|| status.reason.clone()).unwrap_or_else(|| "its pod has failed".into());
    matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")).then(|| (cause(), None))
}

/// Why a worker does not start.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub stall: Stall,
    pub cause: String,
    /// `None` if waiting will not help.
    pub since: Option<Timestamp>,
}

impl Obstacle {
    pub fn is_hopeless(&self, now: Timestamp, timeout: Duration) -> bool {
        self.since.is_none_or(|since| now.duration_since(since).as_secs_f64() >= timeout.as_secs_f64())
    }
}

pub fn obstacle(pod: &Pod, now: Timestamp, timeout: Duration) -> Option<Obstacle> {
    let (name, since, state) = (pod.name_any(), pod.creation_timestamp().map(|time| time.0), state(pod));
    if state.is_some_and(|state| state.running.is_some()) || ending(pod).is_some() {
        return None;
    }
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let scheduling = conditions.into_iter().find(|it| it.type_ == "PodScheduled");
    if let Some(refusal) = scheduling.filter(|it| it.status == "False") {
        // What follows is about preemption, and seldom of help.
        let said =
            refusal.message.as_deref().unwrap_or_default().split(". ").next().unwrap_or_default().trim_end_matches('.');
        let cause = format!(
            "no node takes the pod {name} ({said}); add a node, or change the pool's `nodeSelector`, memory or `template`"
        );
        return Some(Obstacle { stall: Stall::NoRoom, cause, since });
    }
    // The wait for a node takes nothing from the time to pull an image.
    let since = scheduling.and_then(|it| Some(it.last_transition_time.as_ref()?.0)).or(since);
    let reason = state.and_then(|state| state.waiting.as_ref()?.reason.as_deref()).unwrap_or("Pending");
    let describe = format!("see `kubectl describe pod -n {} {name}`", pod.namespace().unwrap_or_default());
    let (cause, since) = if reason.contains("Image") {
        let image = pod.spec.iter().flat_map(|spec| &spec.containers).find(|it| it.name == CONTAINER);
        let image = image.and_then(|it| it.image.as_deref()).unwrap_or_default();
        (format!("the image {image} cannot be pulled; check its name and `imagePullSecrets`, and {describe}"), None)
    } else {
        (format!("the pod {name} does not start ({reason}); {describe}"), since.filter(|_| !reason.ends_with("Error")))
    };
    Some(Obstacle { stall: Stall::Broken, cause, since }).filter(|it| it.is_hopeless(now, timeout))
}
