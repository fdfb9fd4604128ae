//! A worker's pod: how it is marked, and what its status says.

mod template;

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerState, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rouse_pool::machine::Stall;

use crate::Settings;
use crate::crd::REGION_LABEL;
use crate::kind::Kind;
pub use template::Template;

/// Labels: whose worker it is, and of which pool.
pub const OPERATOR: &str = "rouse.dev/operator";
const POOL: &str = "rouse.dev/pool";
/// Annotations: its number in its group, a hash of its template, and the memory of each of its devices.
const NUMBER: &str = "rouse.dev/number";
const TEMPLATE: &str = "rouse.dev/template";
const DEVICE_BYTES: &str = "rouse.dev/device-bytes";
/// Some have these too: their [`Kind`], and the node that was being cleared as they were made.
const KIND: &str = "rouse.dev/kind";
const AVOIDS: &str = "rouse.dev/avoids";
const CONTAINER: &str = "worker";

/// A worker, by its group and number.
pub type Key = (String, u64);

/// A number's upper half is the epoch in which it was given.
pub fn name(settings: &Settings, (group, number): &Key) -> String {
    format!("{}-{group}-{:x}-{}", settings.name, number >> 32, *number as u32)
}

pub fn key(pod: &Pod) -> Option<Key> {
    let group = kind(pod).map(|kind| kind.group()).or_else(|| pod.labels().get(POOL).cloned())?;
    Some((group, pod.annotations().get(NUMBER)?.parse().ok()?))
}

pub fn kind(pod: &Pod) -> Option<Kind> {
    serde_json::from_str(pod.annotations().get(KIND)?).ok()
}

pub fn avoids(pod: &Pod) -> Option<&str> {
    pod.annotations().get(AVOIDS).map(String::as_str)
}

/// Whether the scheduler has found too few of that device on some node, and no other node for it.
pub fn lacks(pod: &Pod, resource: &str) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let said = conditions.find(|it| it.type_ == "PodScheduled").and_then(|it| it.message.as_ref());
    node(pod).is_none() && said.is_some_and(|it| it.contains(&format!("Insufficient {resource}")))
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
