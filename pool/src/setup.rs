//! What the pool is asked for, and what it tells in return.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use rouse_api::rpc::Quantization;
use rouse_api::rpc::{Access, Catalogue};
use rouse_api::{Device, ModelSpec, Vllm};

use crate::machine::{Condition, Fleet};
use crate::needs::Needs;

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
    pub vllm: Option<Box<Vllm>>,
    /// With a commit in place of a branch or tag.
    pub exact_source: String,
    pub exact_draft_source: Option<String>,
}

/// Workers that are all alike, of a `GpuPool` or of `rouse serve`.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: String,
    /// The groups of one pool share its devices, and take them from each other.
    pub pool: String,
    /// If its workers run vLLM, the devices of each.
    pub vllm_gpus: Option<u32>,
    /// The places for native workers that each of the pool's nodes has, and how many of them a worker takes.
    pub nodes: BTreeMap<String, usize>,
    pub places: usize,
    /// By their numbers: the nodes of its workers, and those workers that wait only for places.
    pub hosts: BTreeMap<u64, String>,
    pub unplaced: BTreeSet<u64>,
    pub device: Device,
    /// What its workers may keep on disk.
    pub cache_bytes: u64,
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
    /// A pool's native workers, with nothing known of them or their nodes.
    pub fn new(name: &str, device: Device, fleet: Fleet) -> Self {
        Self {
            name: name.to_owned(),
            pool: name.to_owned(),
            vllm_gpus: None,
            nodes: BTreeMap::new(),
            places: 1,
            hosts: BTreeMap::new(),
            unplaced: BTreeSet::new(),
            device,
            cache_bytes: u64::MAX,
            region: None,
            price_per_hour: 0.0,
            fleet,
            conditions: BTreeMap::new(),
            stall: None,
            is_hopeless: false,
        }
    }

    /// Makes it one of workers that run vLLM, each with the room and the price of `places` native ones.
    pub fn for_vllm(mut self, name: String, gpus: u32, places: usize) -> Self {
        let Fleet { device_bytes, host_bytes, .. } = self.fleet;
        // On the CPU vLLM cannot sleep, so nothing is parked.
        let host_bytes = if self.device == Device::Cuda { host_bytes * places as u64 } else { 0 };
        let device_bytes = device_bytes * places as u64;
        self.fleet = Fleet { min_workers: 0, spare_workers: 0, device_bytes, host_bytes, ..self.fleet };
        Self { name, vllm_gpus: Some(gpus), places, price_per_hour: self.price_per_hour * places as f64, ..self }
    }

    pub(crate) fn devices(&self) -> u32 {
        self.vllm_gpus.unwrap_or(1)
    }

    pub(crate) fn bytes_per_device(&self) -> u64 {
        self.fleet.device_bytes / u64::from(self.devices())
    }

    /// A model whose needs are not known yet may fit anywhere.
    pub(crate) fn fits(&self, needs: Option<&Needs>) -> bool {
        needs.is_none_or(|needs| needs.fits(self))
    }
}

/// A node that workers are leaving, to make room for one that waits. No other of that pool may start there meanwhile.
#[derive(Clone, Debug, PartialEq)]
pub struct Clearing {
    pub pool: String,
    pub node: String,
    /// Of the worker that waits.
    pub group: String,
    pub number: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub catalogue: Catalogue,
    /// For each model of the catalogue.
    pub standings: Vec<Standing>,
    /// For each worker of the catalogue, by the hour. One that waits for a node has none, and is not metered.
    pub prices: Vec<Option<f64>>,
    /// The devices, and their price by the hour, if every model that can be served had workers of its own.
    pub always_on: (u32, f64),
}

/// What gateways need not know of a model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    pub stamp: String,
    pub pool: String,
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
