//! The custom resources. Their comments are what `kubectl explain` shows.

#[expect(clippy::duplicated_attributes, reason = "it takes two columns of one type for a repetition")]
mod model;
mod pool;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::CustomResourceExt;

pub use model::{Model, ModelStatus};
pub use pool::{GpuPool, GpuPoolSpec, GpuPoolStatus, REGION_LABEL};

/// As YAML documents.
pub fn crds() -> String {
    let document = |crd| format!("---\n{}", serde_saphyr::to_string(&crd).expect("a CRD is plain data"));
    // Kubernetes knows no unsigned format, and every such field has a maximum that fits a signed one.
    [Model::crd(), GpuPool::crd()].map(document).concat().replace("format: uint32", "format: int32")
}

/// A condition, short of its times.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: &'static str,
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Events take no more.
const MAX_MESSAGE_BYTES: usize = 1000;

impl Finding {
    pub fn new(kind: &'static str, holds: bool, reason: &'static str, message: impl AsRef<str>) -> Self {
        let message = message.as_ref();
        Self { kind, holds, reason, message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned() }
    }

    /// Its time stays as it is in `before`, unless its status has changed.
    pub fn condition(self, before: &[Condition], generation: Option<i64>, now: Timestamp) -> Condition {
        let status = if self.holds { "True" } else { "False" };
        let old = before.iter().find(|old| old.type_ == self.kind && old.status == status);
        // The API server keeps whole seconds.
        let now = || Time(Timestamp::from_second(now.as_second()).unwrap_or(now));
        Condition {
            type_: self.kind.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: self.message,
            observed_generation: generation,
            last_transition_time: old.map_or_else(now, |old| old.last_transition_time.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_crds_are_the_generated_ones() {
        let committed = include_str!("../../../charts/rouse/files/crds.yaml");
        assert!(
            committed.trim_end() == super::crds().trim_end(),
            "run `cargo run -- crds > charts/rouse/files/crds.yaml`"
        );
    }
}
