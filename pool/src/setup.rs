//! What the pool is asked for, and what it tells in return.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use rouse_api::rpc::Quantization;
use rouse_api::rpc::{Access, Catalogue};
use rouse_api::{Device, ModelSpec};
use rouse_checkpoint::Plans;

use crate::machine::{Condition, Fleet};

/// A model, with all that it takes to serve it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    pub spec: ModelSpec,
    pub access: Access,
    /// The groups that may serve it, in order of preference.
    pub groups: Vec<String>,
    /// Why its source cannot be read as it is defined.
    pub problem: Option<String>,
    /// What an earlier pool was serving. It is read only when the model is new to this one.
    pub pinned: Option<Pinned>,
    /// Comes back in [`Standing`], to tell which definition that is about.
    pub stamp: String,
}

/// A version of a model, in a form that leads to the same files again.
#[derive(Clone, Debug, PartialEq)]
pub struct Pinned {
    pub group: String,
    /// As the spec had them.
    pub source: String,
    pub max_context: Option<NonZeroU32>,
    pub max_batch: NonZeroU32,
    pub quantization: Quantization,
    pub draft_source: Option<String>,
    /// With a commit in place of a branch or tag.
    pub exact_source: String,
    pub exact_draft_source: Option<String>,
}

/// Workers that are all alike: a `GpuPool`, or the children of `rouse serve`.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: String,
    pub device: Device,
    pub region: Option<String>,
    /// Of a worker.
    pub price_per_hour: f64,
    pub fleet: Fleet,
    /// By the workers' numbers.
    pub conditions: BTreeMap<u64, Condition>,
    /// Why it gets no new worker for now.
    pub stall: Option<String>,
    /// Whether models that need a new worker are to stop waiting for it.
    pub is_hopeless: bool,
}

impl Group {
    /// A model that has no plans yet may fit anywhere.
    pub(crate) fn fits(&self, plans: Option<&Plans>) -> bool {
        let plan = plans.map(|plans| plans.on(self.device));
        plan.is_none_or(|plan| plan.check().is_ok() && plan.total_bytes() <= self.fleet.device_bytes)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub catalogue: Catalogue,
    /// For each model of the catalogue.
    pub standings: Vec<Standing>,
    /// For each worker of the catalogue, by the hour. One that waits for a node has none, and is not metered.
    pub prices: Vec<Option<f64>>,
}

/// What gateways need not know of a model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    pub stamp: String,
    pub group: String,
    /// The version that last served, or else the one that is to.
    pub pinned: Option<Pinned>,
    /// By its latest plan, also if that does not fit.
    pub predicted_bytes: Option<u64>,
    pub is_too_large: bool,
    pub is_updating: bool,
    pub is_waking: bool,
    /// Whether its group's stall leaves it no worker.
    pub is_stranded: bool,
}
