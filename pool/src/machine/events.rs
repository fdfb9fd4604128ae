//! What the machine is told, and what it answers.

use std::time::Duration;

use rouse_api::ModelSpec;
use rouse_api::rpc::{Allowance, ModelDemand, Tier, WorkerState};

use super::{Condition, Speeds};

/// An index into [`super::Machine::models`]. A name keeps its id, also when it is removed and defined again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GatewayId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkerId {
    /// The device that it has.
    pub slot: usize,
    /// Never used twice.
    pub number: u64,
}

/// The workers that a pool may have, all alike.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fleet {
    pub min_workers: usize,
    pub max_workers: usize,
    /// Empty workers that are kept ready.
    pub spare_workers: usize,
    /// Neighbouring slots that share a disk cache.
    pub workers_per_node: usize,
    /// Of each worker.
    pub device_bytes: u64,
    pub host_bytes: u64,
    /// A busy replica serves at least this long before it gives way to another model.
    pub min_residency: Duration,
    /// What is assumed until it has been measured.
    pub speeds: Speeds,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// Only time has passed.
    Tick,
    /// A model is new, or its spec has changed.
    Define(Box<ModelSpec>),
    Remove(ModelId),
    /// What has failed for the model may work now.
    Retry(ModelId),
    /// What it was described with is of an earlier spec.
    Update(ModelId),
    /// What the driver adds to its orders has changed, so its workers are to get them again.
    Reorder(ModelId),
    /// Its waiters are to be failed, for a cause that lies outside the pool.
    Fail(ModelId, String),
    /// New limits. Workers of another size must have been told to retire at once.
    Fleet(Fleet),
    /// Of several workers at once, so that no model moves to another that is to go too.
    Conditions(Vec<(WorkerId, Condition)>),
    /// A gateway's whole demand for one model. Its name is not read.
    Demand(GatewayId, ModelId, ModelDemand),
    /// All of a gateway's demand still holds.
    Heartbeat(GatewayId),
    GatewayGone(GatewayId),
    /// The answer to the latest [`Action::Describe`].
    Described(ModelId, Result<Allowance, String>),
    /// Whether a node's disk holds a model. It is only a hint.
    Cached {
        model: ModelId,
        node: usize,
        is_cached: bool,
    },
    /// A worker's whole state. The first report says that it is ready.
    Report(WorkerId, WorkerState),
    /// The worker has ended, or never started, for the reason given.
    Exited(WorkerId, String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Pin the model's files and plan its memory.
    Describe(ModelId),
    StartWorker(WorkerId),
    StopWorker(WorkerId),
    /// All that the worker is to hold.
    Place {
        worker: WorkerId,
        sequence: u64,
        orders: Vec<Order>,
    },
    /// What gateways must know of the model has changed.
    Publish(ModelId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Order {
    pub placement: u64,
    pub model: ModelId,
    pub tier: Tier,
    pub allowance: Allowance,
}
