//! One serving model on the engine's thread: a decoder and the scheduler that feeds it.

use std::time::Instant;

use rouse_api::rpc::{Allowance, Usage};
use rouse_backend::{BLOCK_TOKENS, Backend, DeviceError, Result};
use rouse_checkpoint::{HOT_PREFIX_TOKENS, Layout, MemoryPlan};
use tonic::Status;

use crate::decoder::Decoder;
use crate::kv::{KvCache, Prefixes};
use crate::load::{Image, Packed};
use crate::meter::Meter;
use crate::scheduler::Scheduler;
use crate::share::Claim;

/// What a replica leaves behind when it is parked, and takes up again when it wakes.
#[derive(Default)]
pub struct Keepsake {
    prefixes: Prefixes,
    meter: Meter,
}

pub struct Replica<B: Backend> {
    pub scheduler: Scheduler,
    decoder: Decoder<B>,
    meter: Meter,
    prefixes: Prefixes,
    end_tokens: Vec<u32>,
    /// A mask of zeros.
    nothing_allowed: Vec<u32>,
    planned_bytes: u64,
    measured_bytes: u64,
    /// With only what never changes filled in.
    claim: Claim,
}

impl<B: Backend> Replica<B> {
    /// `device_bytes` is all that the worker may use.
    pub fn new(backend: &B, model: &Packed, allowance: &Allowance, device_bytes: u64, kept: Keepsake) -> Result<Self> {
        let (config, layout) = (model.config.clone(), Layout::of(&model.config));
        let plan = MemoryPlan::new(&config, Some(allowance.max_context), allowance.max_batch);
        let blocks = |tokens: u64| tokens as usize / BLOCK_TOKENS;
        let (floor, limit) = (blocks(plan.floor_tokens()), blocks(plan.usable_tokens(device_bytes)));
        if plan.total_bytes() > allowance.device_bytes || limit * BLOCK_TOKENS < allowance.max_context as usize {
            return Err(DeviceError("the pool's memory plan is not this worker's; give both the same --memory".into()));
        }
        let (weights, max_batch) = (Image::upload(backend, &layout, &model.weights)?, allowance.max_batch as usize);
        let decoder = Decoder::new(backend, config, layout, weights, limit, max_batch)?;
        Ok(Self {
            scheduler: Scheduler::new(KvCache::new(floor, kept.prefixes.keys()), max_batch),
            measured_bytes: decoder.measured_bytes(),
            decoder,
            meter: kept.meter,
            prefixes: kept.prefixes,
            end_tokens: model.notes.end_tokens.clone(),
            nothing_allowed: vec![0; model.config.vocab_size.div_ceil(32)],
            planned_bytes: allowance.device_bytes,
            claim: Claim {
                block_bytes: plan.kv_bytes_per_token * BLOCK_TOKENS as u64,
                floor,
                limit,
                ..Claim::default()
            },
        })
    }

    pub fn claim(&self) -> Claim {
        self.scheduler.claim(self.claim)
    }

    /// Gives it this many blocks of KV. While a neighbour `is_waking`, no request starts that is longer
    /// than the floor, so that those which hold the room run out.
    pub fn resize(&mut self, backend: &B, blocks: usize, is_waking: bool) {
        let shrinks = blocks < self.scheduler.kv().capacity();
        let moves = self.scheduler.resize(blocks, if is_waking { self.claim.floor } else { blocks });
        if shrinks {
            let kv = self.decoder.kv_mut();
            let moved = moves.into_iter().try_for_each(|(from, to)| {
                let content = backend.read_block(kv, from)?;
                backend.write_block(kv, to, &content)
            });
            if let Err(error) = moved.and_then(|()| backend.trim_kv(kv, blocks)) {
                self.fail(&error);
            }
        }
    }

    /// Returns whether there was anything to compute.
    pub fn step(&mut self, backend: &B) -> bool {
        let started = Instant::now();
        let batch = self.scheduler.plan(backend.budget(), started);
        if batch.tokens().is_empty() {
            return false;
        }
        let restored = self.scheduler.take_restores().into_iter().try_for_each(|(key, block)| {
            backend.write_block(self.decoder.kv_mut(), block, self.prefixes.content(&key))
        });
        let samples = restored.and_then(|()| self.decoder.forward(backend, &batch)).and_then(|()| {
            // On a device that queues its work, masks are filled while it computes.
            let specs: Vec<_> =
                self.scheduler.sampling().map(|sequence| sequence.sample_spec(&self.nothing_allowed)).collect();
            self.decoder.sample(backend, &specs)
        });
        match samples {
            Ok(samples) => self.scheduler.complete(samples, &self.end_tokens, &mut self.meter),
            Err(error) => self.fail(&error),
        }
        self.meter.step(&batch, started.elapsed());
        true
    }

    fn fail(&mut self, error: &DeviceError) {
        self.scheduler.fail_running(&Status::internal(format!("the device failed: {error}")));
    }

    pub fn measure(&mut self) {
        self.measured_bytes = self.decoder.measured_bytes();
    }

    pub fn usage(&self) -> Usage {
        let Claim { block_bytes, floor, running, waiting, .. } = self.claim();
        Usage {
            measured_bytes: self.measured_bytes,
            kv_tokens_in_use: (self.scheduler.kv().held_blocks() * BLOCK_TOKENS) as u64,
            preemptions: self.scheduler.preemptions(),
            needed_bytes: self.planned_bytes + running.max(waiting).saturating_sub(floor) as u64 * block_bytes,
            requests: self.scheduler.requests() as u32,
            rates: self.meter.rates(),
        }
    }

    /// It must have no requests left.
    pub fn park(mut self, backend: &B) -> Keepsake {
        let kv = self.decoder.kv_mut();
        let read = |block| backend.read_block(kv, block).ok();
        let prefixes = self.prefixes.renew(self.scheduler.kv().hottest(), read, HOT_PREFIX_TOKENS / BLOCK_TOKENS);
        Keepsake { prefixes, meter: self.meter }
    }
}
