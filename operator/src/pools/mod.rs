//! From `GpuPool`s, nodes and pods to the groups of workers that the pool may have.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rouse_api::Device;
use rouse_checkpoint::reserved_bytes;
use rouse_pool::machine::{Condition, Fleet, Retirement, Speeds, Stall};
use rouse_pool::{Clearing, Group};

use crate::Settings;
use crate::crd::{Finding, GpuPool, GpuPoolSpec, GpuPoolStatus};
use crate::kind::{Kind, pool_of};
use crate::pod::{self, Key, Obstacle, Template};

/// In MiB, from NVIDIA's GPU feature discovery.
const MEMORY_LABEL: &str = "nvidia.com/gpu.memory";
/// How the keys of the taints begin by which autoscalers and clouds say that a node is about to go.
const REMOVAL_TAINTS: [&str; 5] = [
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
    "aws-node-termination-handler/",
    "cloud.google.com/impending-node-termination",
    "node.kubernetes.io/out-of-service",
];
/// A crash counts until a worker has answered, or for this long.
const CRASH_MEMORY: Duration = Duration::from_secs(600);
/// What is assumed until it has been measured.
const POD_START: Duration = Duration::from_secs(3);
const PCIE_BYTES_PER_SECOND: f64 = 22e9;

/// What the cluster holds at one moment.
pub struct Sight {
    pub pools: Vec<GpuPool>,
    /// Those that models may need.
    pub kinds: BTreeSet<Kind>,
    pub clearing: Option<Clearing>,
    pub nodes: Vec<Arc<Node>>,
    pub pods: Vec<Arc<Pod>>,
    /// Of the pods that the API server will not create.
    pub refusals: BTreeMap<Key, Obstacle>,
    /// By group: why its latest worker ended before it had answered, and when.
    pub crashes: BTreeMap<String, (String, Timestamp)>,
    pub now: Timestamp,
    pub epoch: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub group: Group,
    /// Absent if the pool is wrong, or has been deleted.
    pub template: Option<Template>,
    /// The rest is absent once it has been deleted, and for workers that run vLLM.
    pub offer: Option<Offer>,
    pub status: Option<GpuPoolStatus>,
}

/// What decides whether a model may use a pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub name: String,
    pub namespaces: Option<Vec<String>>,
    pub region: Option<String>,
    pub price: Option<f64>,
    pub device_bytes: u64,
}

impl Offer {
    pub fn admits(&self, namespace: &str) -> bool {
        self.namespaces.as_ref().is_none_or(|allowed| allowed.iter().any(|it| it == namespace))
    }
}

fn is_leaving(node: &Node) -> bool {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    node.metadata.deletion_timestamp.is_some()
        || node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
        || taints.any(|taint| REMOVAL_TAINTS.iter().any(|key| taint.key.starts_with(key)))
}

/// The workers that it has room for.
fn places(node: &Node, spec: &GpuPoolSpec) -> usize {
    let count = |device| node.status.as_ref()?.allocatable.as_ref()?.get(device)?.0.parse().ok();
    spec.resource().map_or(1, |device| count(device).unwrap_or(0))
}

/// The node that a group's new pods must keep off.
pub fn avoided<'a>(clearing: Option<&'a Clearing>, group: &str) -> Option<&'a str> {
    clearing.filter(|it| it.pool == pool_of(group) && it.group != group).map(|it| it.node.as_str())
}

/// In order of name. A group that is no longer asked for is among them while it has pods.
pub fn plan(settings: &Settings, sight: &Sight) -> Vec<Plan> {
    let of_pods = sight.pods.iter().filter_map(|pod| Some((pod::key(pod)?.0, pod::kind(pod))));
    let of_kinds = sight.kinds.iter().map(|kind| (kind.group(), Some(kind.clone())));
    let groups: BTreeMap<String, Option<Kind>> =
        sight.pools.iter().map(|pool| (pool.name_any(), None)).chain(of_pods).chain(of_kinds).collect();
    let leaving: BTreeSet<String> =
        sight.nodes.iter().filter(|node| is_leaving(node)).map(|node| node.name_any()).collect();
    groups.iter().map(|(group, kind)| plan_one(settings, sight, &leaving, group, kind.as_ref())).collect()
}

fn plan_one(settings: &Settings, sight: &Sight, leaving: &BTreeSet<String>, group: &str, kind: Option<&Kind>) -> Plan {
    let (name, gpus) = (pool_of(group), kind.map_or(1, |kind| kind.gpus as usize));
    let pool = sight.pools.iter().find(|pool| pool.name_any() == name && pool.metadata.deletion_timestamp.is_none());
    let (spec, before) =
        pool.map(|pool| (pool.spec.clone(), pool.status.clone().unwrap_or_default())).unwrap_or_default();
    let own = sight.pods.iter().filter_map(|pod| Some((pod::key(pod).filter(|key| key.0 == group)?.1, &**pod)));
    let pods: BTreeMap<u64, &Pod> = own.collect();
    let labels = spec.node_labels();
    let nodes =
        || sight.nodes.iter().filter(|node| labels.iter().all(|(key, value)| node.labels().get(key) == Some(value)));

    let labelled = nodes().filter_map(|node| node.labels().get(MEMORY_LABEL)?.parse::<u32>().ok()).min();
    let of_pods = pods.values().map(|pod| pod::device_bytes(pod)).min();
    // Workers cannot grow, and a smaller node that leaves is no reason to end them all.
    let (device, given) = (spec.device(), spec.device_memory.as_ref().map(|size| size.bytes()));
    let for_models = |bytes: u64| bytes.saturating_sub(reserved_bytes(device));
    let learned = labelled.map(|mib| for_models(u64::from(mib) << 20)).into_iter().chain(of_pods).min();
    let known = given.map(for_models).or(learned);
    let device_bytes = known.or(before.usable_bytes.map(i64::unsigned_abs)).unwrap_or_default();
    let template = match pool {
        None => Err("it has been deleted".to_owned()),
        Some(_) if known == Some(0) => Err(format!(
            "its device memory is no more than the {} that a worker needs itself; raise its `deviceMemory`",
            ByteSize(reserved_bytes(device))
        )),
        Some(_) if device_bytes == 0 => {
            Err(format!("none of its nodes has the label {MEMORY_LABEL}; set its `deviceMemory`"))
        }
        Some(_) => Template::new(settings, &spec, kind, device_bytes),
    };

    let is_on_leaving_node = |pod: &Pod| pod::node(pod).is_some_and(|node| leaving.contains(node));
    let staying = pods.values().filter(|pod| pod::node(pod).is_some() && !is_on_leaving_node(pod)).count();
    let open = || nodes().filter(|node| !is_leaving(node)).map(|node| (node.name_any(), places(node, &spec)));
    let room = open().map(|(_, places)| places / gpus).sum::<usize>();
    // A device plugin that restarts reports no device for a while, which is no reason to end a worker.
    let max_workers = spec.max_workers.map_or(room.max(staying), |count| count as usize / gpus);
    let max_workers = if template.is_ok() { max_workers } else { staying };

    let (timeout, mut conditions, mut obstacles) = (spec.pending_timeout.0, BTreeMap::new(), Vec::new());
    let mut unplaced = BTreeSet::new();
    for (&number, pod) in &pods {
        // Models that name the pool's region must not be placed on a pod from before it had that.
        let is_elsewhere = spec.region.as_deref().is_some_and(|region| pod::region(pod) != Some(region));
        // It would take a device that is being freed for another, or else keep off a node for no reason.
        let is_misdirected = pod::node(pod).is_none() && pod::avoids(pod) != avoided(sight.clearing.as_ref(), group);
        let is_unfit = is_elsewhere || is_misdirected || pod::device_bytes(pod) < device_bytes;
        let retirement = if pool.is_none() || pod.metadata.deletion_timestamp.is_some() || is_unfit {
            Some(Retirement::AtOnce)
        } else if is_on_leaving_node(pod) {
            Some(Retirement::OnceReplaced)
        } else {
            template.as_ref().is_ok_and(|template| !template.has_made(pod)).then_some(Retirement::InTurn)
        };
        let obstacle = pod::obstacle(pod, sight.now, timeout);
        // Nothing is placed until the workers that were found have been heard of, and this one may never be.
        let is_unable = pod::ip(pod).is_none() || pod.metadata.deletion_timestamp.is_some();
        let stall =
            obstacle.as_ref().map(|it| it.stall).or((number >> 32 < sight.epoch && is_unable).then_some(Stall::NoRoom));
        conditions.insert(number, Condition { retirement, stall, is_on_leaving_node: is_on_leaving_node(pod) });
        obstacles.extend(obstacle.filter(|_| retirement.is_none()));
        unplaced.extend(spec.resource().filter(|it| retirement.is_none() && pod::lacks(pod, it)).map(|_| number));
    }
    for ((_, number), refusal) in sight.refusals.iter().filter(|(key, _)| key.0 == group) {
        conditions.insert(*number, Condition { stall: Some(refusal.stall), ..Condition::default() });
        obstacles.push(refusal.clone());
    }
    let hopeless = |cause| Obstacle { stall: Stall::Broken, cause, since: None };
    let (reason, obstacle) = match &template {
        Err(cause) => ("Invalid", Some(hopeless(cause.clone()))),
        Ok(_) if max_workers == 0 && gpus > 1 => {
            let cause = match spec.max_workers {
                Some(count) => {
                    format!("`maxWorkers` is {count}, and a worker with {gpus} GPUs counts as {gpus}; raise it")
                }
                None => format!("no node has {gpus} GPUs; add one, or lower the model's `gpus` or `maxContext`"),
            };
            ("NoNode", Some(hopeless(cause)))
        }
        Ok(_) if max_workers == 0 => {
            let wanted = spec.resource().map(|device| format!(" and offers {device}")).unwrap_or_default();
            let remedy = "add one, change its `nodeSelector`, or set `maxWorkers` so that an autoscaler may add one";
            ("NoNode", Some(hopeless(format!("no node that takes pods has its labels{wanted}; {remedy}"))))
        }
        Ok(_) => ("PodStalled", obstacles.into_iter().max_by_key(|it| it.is_hopeless(sight.now, timeout))),
    };

    let host = if device == Device::Cuda { PCIE_BYTES_PER_SECOND } else { Speeds::OF_A_CPU.host };
    let has_lasting_cache = spec.cache.claim_name.is_some() || spec.cache.host_path.is_some();
    let fleet = Fleet {
        min_workers: spec.min_workers as usize,
        max_workers,
        spare_workers: spec.spare_workers as usize,
        // Which node a pod gets is the scheduler's choice, so all that keep their caches count as one.
        workers_per_node: if has_lasting_cache { usize::MAX } else { 1 },
        device_bytes,
        host_bytes: spec.host_memory.bytes(),
        min_residency: spec.min_residency.0.min(rouse_api::FOREVER),
        speeds: Speeds { host, worker_start: POD_START, ..Speeds::OF_A_CPU },
    };
    let crash =
        sight.crashes.get(group).filter(|(_, time)| sight.now.duration_since(*time).unsigned_abs() < CRASH_MEMORY);
    let finding = match &obstacle {
        Some(obstacle) => Finding::new("Ready", false, reason, &obstacle.cause),
        None if let Some((cause, _)) = crash => Finding::new(
            "Ready",
            false,
            "WorkerCrashed",
            format!("a worker ended as it started ({cause}); see the operator's log"),
        ),
        None => Finding::new("Ready", true, "Available", ""),
    };
    let pool = pool.filter(|_| kind.is_none());
    let all_pods = sight.pods.iter().filter_map(|pod| pod::key(pod)).filter(|key| pool_of(&key.0) == name);
    let status = pool.map(|pool| GpuPoolStatus {
        observed_generation: pool.metadata.generation,
        conditions: vec![finding.condition(&before.conditions, pool.metadata.generation, sight.now)],
        workers: all_pods.count().try_into().ok(),
        max_workers: max_workers.try_into().ok(),
        usable_memory: (device_bytes > 0).then(|| ByteSize(device_bytes).to_string()),
        usable_bytes: device_bytes.try_into().ok().filter(|bytes| *bytes > 0),
    });
    let offer = pool.map(|_| Offer {
        name: name.to_owned(),
        namespaces: spec.namespaces.clone(),
        region: spec.region.clone(),
        price: spec.price_per_hour,
        device_bytes,
    });
    let is_hopeless = obstacle.as_ref().is_some_and(|it| it.is_hopeless(sight.now, timeout));
    let stall = obstacle.map(|it| format!("in the pool `{name}`, {}", it.cause));
    let native = Group {
        nodes: open().filter(|_| spec.resource().is_some()).collect(),
        hosts: pods.iter().filter_map(|(number, pod)| Some((*number, pod::node(pod)?.to_owned()))).collect(),
        unplaced,
        cache_bytes: spec.cache.size.bytes(),
        region: spec.region.clone(),
        price_per_hour: spec.price_per_hour.unwrap_or_default(),
        conditions,
        stall,
        is_hopeless,
        ..Group::new(name, device, fleet)
    };
    let group = match kind {
        Some(kind) => native.for_vllm(group.to_owned(), kind.gpus, gpus),
        None => native,
    };
    Plan { group, template: template.ok(), offer, status }
}

#[cfg(test)]
mod tests;
