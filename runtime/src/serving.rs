//! What the engine asks of a model that serves, whether it generates or embeds.

use rouse_api::rpc::{Allowance, Usage};
use rouse_backend::{Backend, DeviceError, Result};
use rouse_checkpoint::MemoryPlan;
use tonic::Status;

use crate::embedder::Embedder;
use crate::kv::Spill;
use crate::load::{Packed, Uploaded};
use crate::replica::{Keepsake, Replica};
use crate::sequence::Sequence;
use crate::share::Claim;

pub trait Serving<B: Backend>: Send {
    fn submit(&mut self, sequence: Sequence);
    /// While it drains, it hands back the requests that wait for memory.
    fn set_draining(&mut self, is_draining: bool);
    fn requests(&self) -> usize;
    /// Whether a request runs alone.
    fn has_trial(&self) -> bool;
    fn claim(&self) -> Claim;
    /// Gives it this many blocks of KV. While a neighbour `is_waking`, no request starts that is longer
    /// than the floor, so that those which hold the room run out.
    fn resize(&mut self, backend: &B, blocks: usize, is_waking: bool);
    /// The same two for its adapters, in bytes.
    fn adapters_claim(&self) -> Claim {
        Claim { block_bytes: 1, ..Claim::default() }
    }
    fn resize_adapters(&mut self, _: &B, _bytes: usize, _is_waking: bool) {}
    /// Returns whether there was anything to compute.
    fn step(&mut self, backend: &B) -> bool;
    /// Does a little of what would slow its first requests. Returns whether anything was left.
    fn warm(&mut self, _: &B) -> bool {
        false
    }
    fn measure(&mut self);
    fn usage(&self) -> Usage;
    /// It must have no requests left.
    fn park(self: Box<Self>, backend: &B) -> Keepsake;
}

/// What a model is given to serve with.
pub struct Grant {
    pub allowance: Allowance,
    /// All that the worker may use.
    pub device_bytes: u64,
    pub kept: Keepsake,
    pub spill: Spill,
}

pub fn start<B: Backend>(
    backend: &B,
    model: &Packed,
    uploaded: Uploaded<B>,
    grant: Grant,
) -> Result<Box<dyn Serving<B>>> {
    let Allowance { max_context, max_batch, device_bytes, .. } = grant.allowance;
    let plan = MemoryPlan::new(&model.configs, B::DEVICE, Some(max_context), max_batch);
    if plan.total_bytes() > device_bytes || plan.usable_tokens(grant.device_bytes) < max_context.into() {
        return Err(DeviceError("the pool's memory plan is not this worker's; give both the same --memory".into()));
    }
    let serving: Box<dyn Serving<B>> = match model.configs.target.is_encoder() {
        true => Box::new(Embedder::new(backend, model, &uploaded, &plan, &grant.allowance)?),
        false => Box::new(Replica::new(backend, model, &uploaded, &plan, grant)?),
    };
    backend.await_uploads(&uploaded.store).map(|()| serving)
}

/// What the requests of a failed step are told. A spoilt device ends the worker instead, and gateways take its requests to
/// another.
pub fn failure(backend: &impl Backend, error: &DeviceError) -> Option<Status> {
    backend.fault().is_none().then(|| Status::internal(format!("the device failed: {error}")))
}
