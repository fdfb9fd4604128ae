use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use rouse_api::Device;
use rouse_api::fields::Time;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const REGION_LABEL: &str = "topology.kubernetes.io/region";
/// The most workers that a pool may be allowed.
const MAX_WORKERS: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Size(String);

impl Size {
    /// The schema lets nothing through that cannot be read.
    pub fn bytes(&self) -> u64 {
        self.0.parse::<ByteSize>().map_or(0, |size| size.as_u64())
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let rule = "self.matches('^(0|[0-9]{1,6}([.][0-9]+)? ?(Ki|Mi|Gi|Ti|k|M|G|T)B?)$')";
        let message = "is not a size; write it with a unit, as in 512Mi or 80Gi";
        json_schema!({"type": "string", "maxLength": 32, "x-kubernetes-validations": [{"rule": rule, "message": message}]})
    }
}

/// Which nodes, which device, and how many workers.
#[derive(Clone, Debug, CustomResource, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[kube(
    group = "rouse.dev",
    version = "v1alpha1",
    kind = "GpuPool",
    status = "GpuPoolStatus",
    shortname = "gpool",
    category = "rouse",
    doc = "Workers that are all alike. Models in one pool may share a process.",
    annotation("helm.sh/resource-policy", "keep"),
    annotation("argocd.argoproj.io/sync-options", "Delete=false,Prune=false"),
    validation = Rule::new("self.metadata.name.matches('^[a-z0-9][-a-z0-9]{0,31}$')")
        .message("the name goes into those of pods; use at most 32 lower-case letters, digits and dashes"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Resource", type_ = "string", json_path = ".spec.resource"),
    printcolumn(name = "Memory", type_ = "string", json_path = ".status.usableMemory"),
    printcolumn(name = "Workers", type_ = "integer", json_path = ".status.workers"),
    printcolumn(name = "Max", type_ = "integer", json_path = ".status.maxWorkers"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.resource != 'none' || has(self.deviceMemory)", "message": "a pool without a device needs deviceMemory"},
    {
        "rule": "!has(self.maxWorkers) || (self.minWorkers <= self.maxWorkers && self.spareWorkers <= self.maxWorkers)",
        "message": "minWorkers or spareWorkers is above maxWorkers; raise maxWorkers",
    },
]))]
pub struct GpuPoolSpec {
    /// The labels of its nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<BTreeMap<String, String>>,
    /// Only nodes with this topology.kubernetes.io/region.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// The device resource of which each worker requests one, or `none` for the CPU.
    #[schemars(length(max = 253), regex(pattern = "^(none|[^/]+/[^/]+)$"))]
    pub resource: String,
    /// What its workers compute on. Left out, cuda, unless resource is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<Device>,
    /// Each worker's, of which a GPU's keeps 1.75Gi for itself. Left out, the least nvidia.com/gpu.memory label of its nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_memory: Option<Size>,
    /// Each worker's memory for parked models.
    pub host_memory: Size,
    /// Where workers keep packed weights.
    pub cache: Cache,
    /// Workers that are kept, with or without models.
    #[schemars(range(max = MAX_WORKERS))]
    pub min_workers: u32,
    /// Left out, as many as its nodes have devices, or for the CPU one for each node. Set it higher to have a node autoscaler add nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_WORKERS))]
    pub max_workers: Option<u32>,
    /// Empty workers that are kept ready.
    #[schemars(range(max = MAX_WORKERS))]
    pub spare_workers: u32,
    /// When a pod has not started for this long, the models that need it try their next pool, or else fail their requests.
    pub pending_timeout: Time,
    /// A busy model serves at least this long before it gives way to one that waits.
    pub min_residency: Time,
    /// Of a worker. Usage is priced by it, and a model that names no pools tries the cheapest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub price_per_hour: Option<f64>,
    /// The namespaces whose Models may use it. Left out, all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespaces: Option<Vec<String>>,
    /// A pod template, which is merged over the workers' own. Their container is named `worker`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub template: Option<Value>,
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.claimName) || !has(self.hostPath)", "message": "set claimName or hostPath, not both"},
]))]
pub struct Cache {
    /// Beyond this, the weights least recently used are deleted.
    pub size: Size,
    /// A PersistentVolumeClaim in the operator's namespace, which all its workers mount. With neither this nor hostPath, a worker's cache ends with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_name: Option<String>,
    /// A folder on each node, which user 65532 must be able to write. The `restricted` security profile forbids it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^/.+"))]
    pub host_path: Option<String>,
}

impl Default for Cache {
    fn default() -> Self {
        Self { size: Size("50Gi".into()), claim_name: None, host_path: None }
    }
}

impl Default for GpuPoolSpec {
    fn default() -> Self {
        Self {
            node_selector: None,
            region: None,
            resource: "nvidia.com/gpu".into(),
            device: None,
            device_memory: None,
            host_memory: Size("8Gi".into()),
            cache: Cache::default(),
            min_workers: 0,
            max_workers: None,
            spare_workers: 0,
            pending_timeout: Time(Duration::from_secs(300)),
            min_residency: Time(Duration::from_secs(5)),
            price_per_hour: None,
            namespaces: None,
            template: None,
        }
    }
}

impl GpuPoolSpec {
    pub fn resource(&self) -> Option<&str> {
        (self.resource != "none").then_some(&self.resource)
    }

    pub fn device(&self) -> Device {
        self.device.unwrap_or(if self.resource().is_some() { Device::Cuda } else { Device::Cpu })
    }

    pub fn node_labels(&self) -> BTreeMap<String, String> {
        let region = self.region.clone().map(|region| (REGION_LABEL.to_owned(), region));
        self.node_selector.clone().into_iter().flatten().chain(region).collect()
    }
}

/// What the operator has found.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuPoolStatus {
    /// The generation of the spec that this is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: it can start a worker, or has all that it may have.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Its pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workers: Option<i32>,
    /// The most that it may have now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_workers: Option<i32>,
    /// What each worker has for its models, rounded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usable_memory: Option<String>,
    /// The same in bytes. It is kept while the pool has no node to tell it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usable_bytes: Option<i64>,
}
