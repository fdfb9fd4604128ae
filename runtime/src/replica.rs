//! One serving model on the engine's thread: a decoder and the scheduler that feeds it.

use std::time::{Duration, Instant};

use rouse_api::rpc::{Allowance, Usage};
use rouse_backend::{BLOCK_TOKENS, Backend, Batch, DeviceError, Packing, Result};
use rouse_checkpoint::{HOT_PREFIX_TOKENS, Layout, MemoryPlan};
use tonic::Status;

use crate::decoder::{Decoder, Sizes};
use crate::draft::Drafter;
use crate::kv::{KvCache, Prefixes};
use crate::load::{Image, Packed, Uploaded};
use crate::meter::Meter;
use crate::scheduler::Scheduler;
use crate::share::Claim;

/// After the device has refused it more KV, a replica makes do with what it has for this long.
const SHORTAGE_PAUSE: Duration = Duration::from_secs(5);

/// What a replica leaves behind when it is parked, and takes up again when it wakes.
#[derive(Default)]
pub struct Keepsake {
    prefixes: Prefixes,
    meter: Meter,
    drafter: Option<Drafter>,
}

pub struct Replica<B: Backend> {
    pub scheduler: Scheduler,
    decoder: Decoder<B>,
    meter: Meter,
    prefixes: Prefixes,
    end_tokens: Vec<u32>,
    planned_bytes: u64,
    measured_bytes: u64,
    /// With only what never changes filled in.
    claim: Claim,
    short_since: Option<Instant>,
    /// The step whose picks have not come back yet.
    launched: Option<Batch>,
}

impl<B: Backend> Replica<B> {
    /// `device_bytes` is all that the worker may use.
    pub fn new(
        backend: &B,
        model: &Packed,
        uploaded: Uploaded<B>,
        allowance: &Allowance,
        device_bytes: u64,
        kept: Keepsake,
    ) -> Result<Self> {
        let (config, layout) = (model.config.clone(), Layout::of(&model.config));
        let plan = MemoryPlan::new(&config, B::DEVICE, Some(allowance.max_context), allowance.max_batch);
        let blocks = |tokens: u64| tokens as usize / BLOCK_TOKENS;
        let (floor, limit) = (blocks(plan.floor_tokens()), blocks(plan.usable_tokens(device_bytes)));
        if plan.total_bytes() > allowance.device_bytes || limit * BLOCK_TOKENS < allowance.max_context as usize {
            return Err(DeviceError("the pool's memory plan is not this worker's; give both the same --memory".into()));
        }
        let weights = Image::weights(backend, &layout, &Packing { host: &model.weights, store: &uploaded.store })?;
        let (step_tokens, max_batch) = (plan.step_tokens, allowance.max_batch as usize);
        let sizes =
            Sizes { step_tokens, max_batch, max_context: allowance.max_context as usize, blocks: floor..=limit };
        let decoder = Decoder::new(backend, &uploaded.addresses, config, layout, weights, sizes)?;
        backend.await_uploads(&uploaded.store)?;
        let drafter = kept.drafter.unwrap_or_else(|| Drafter::new(model.notes.clone()));
        Ok(Self {
            scheduler: Scheduler::new(KvCache::new(floor, kept.prefixes.keys()), drafter, max_batch, step_tokens),
            short_since: None,
            launched: None,
            measured_bytes: decoder.measured_bytes(),
            decoder,
            meter: kept.meter,
            prefixes: kept.prefixes,
            end_tokens: model.notes.end_tokens.clone(),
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
        let is_short = self.short_since.is_some_and(|since| since.elapsed() < SHORTAGE_PAUSE);
        let limit = if is_short { self.scheduler.kv().capacity() } else { self.claim.limit };
        self.scheduler.claim(Claim { limit, ..self.claim })
    }

    /// Gives it this many blocks of KV. While a neighbour `is_waking`, no request starts that is longer
    /// than the floor, so that those which hold the room run out.
    pub fn resize(&mut self, backend: &B, mut blocks: usize, is_waking: bool) {
        let (current, kv) = (self.scheduler.kv().capacity(), self.decoder.kv_mut());
        if blocks > current
            && let Err(error) = backend.resize_kv(kv, blocks)
        {
            tracing::warn!("a model's KV cannot grow, so its requests take turns: {error}");
            (blocks, self.short_since) = (current, Some(Instant::now()));
        }
        let moves = self.scheduler.resize(blocks, if is_waking { self.claim.floor } else { blocks });
        if blocks < current {
            let moved = moves.into_iter().try_for_each(|(from, to)| backend.copy_block(kv, from, to));
            if let Err(error) = moved.and_then(|()| backend.resize_kv(kv, blocks)) {
                self.fail(backend, &error);
            }
        }
    }

    /// Returns whether there was anything to compute.
    pub fn step(&mut self, backend: &B) -> bool {
        let started = Instant::now();
        let batch = Some(self.scheduler.plan(backend.budget(), started)).filter(|batch| !batch.tokens().is_empty());
        let has_work = batch.is_some() || self.launched.is_some();
        if let Err(error) = self.advance(backend, batch, started) {
            self.fail(backend, &error);
        }
        has_work
    }

    /// A device that queues its work has the next pass before the host waits for the last, and computes it
    /// while the host sends tokens and fills masks.
    fn advance(&mut self, backend: &B, batch: Option<Batch>, started: Instant) -> Result<()> {
        for (key, block) in self.scheduler.take_restores() {
            backend.write_block(self.decoder.kv_mut(), block, self.prefixes.content(&key))?;
        }
        let Some(batch) = batch else { return self.complete(backend, started) };
        self.decoder.forward(backend, &batch)?;
        self.complete(backend, started)?;

        self.scheduler.launch();
        self.decoder.sample(backend, &self.scheduler.sample_specs(&batch))?;
        self.launched = Some(batch);
        let looks_ahead = backend.budget().looks_ahead && !self.scheduler.needs_picks(backend.budget());
        if looks_ahead { Ok(()) } else { self.complete(backend, started) }
    }

    fn complete(&mut self, backend: &B, started: Instant) -> Result<()> {
        if let Some(batch) = self.launched.take() {
            let tokens = self.scheduler.complete(self.decoder.picks(backend)?, &self.end_tokens, &mut self.meter);
            self.meter.step(&batch, tokens, started.elapsed());
            if batch.only_decodes() {
                self.scheduler.drafter.pace.step(batch.tokens().len(), started.elapsed());
            }
        }
        Ok(())
    }

    /// A spoilt device ends the worker instead, and gateways take its requests to another.
    fn fail(&mut self, backend: &B, error: &DeviceError) {
        self.launched = None;
        if backend.fault().is_none() {
            self.scheduler.fail_running(&Status::internal(format!("the device failed: {error}")));
        }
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
        Keepsake { prefixes, meter: self.meter, drafter: Some(self.scheduler.drafter) }
    }
}
