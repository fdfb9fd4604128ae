//! One generating model on the engine's thread: its decoders and the scheduler that feeds them.

use std::time::{Duration, Instant};

use rouse_api::rpc::Usage;
use rouse_backend::{BLOCK_TOKENS, Backend, Batch, Bytes, DeviceError, Result, SampleSpec};
use rouse_checkpoint::{HOT_PREFIX_TOKENS, MemoryPlan};

use crate::adapters::Residents;
use crate::decoder::Sizes;
use crate::decoders::Decoders;
use crate::draft::Drafter;
use crate::kv::{Fill, InHost, KvCache, Prefixes, Spill, Window};
use crate::load::{Packed, Uploaded};
use crate::meter::Meter;
use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::serving::{Grant, Serving, failure};
use crate::share::Claim;

/// After the device has refused it more KV, a replica makes do with what it has for this long.
const SHORTAGE_PAUSE: Duration = Duration::from_secs(5);
/// All models wait while KV is copied to the host. Of more than this at once, what is awaited least long is lost.
const MAX_SPILL_BYTES: u64 = 2 << 30;

/// What a replica leaves behind when it is parked, and takes up again when it wakes.
#[derive(Default)]
pub struct Keepsake {
    prefixes: Prefixes,
    meter: Meter,
    drafter: Option<Drafter>,
}

#[derive(Clone, Copy)]
struct Started {
    planning: Instant,
    pass: Instant,
}

pub struct Replica<B: Backend> {
    scheduler: Scheduler,
    decoders: Decoders<B>,
    adapters: Residents<B>,
    meter: Meter,
    spill: Spill,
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
    pub fn new(
        backend: &B,
        model: &Packed,
        uploaded: &Uploaded<B>,
        plan: &MemoryPlan,
        Grant { allowance, device_bytes, kept, spill }: Grant,
    ) -> Result<Self> {
        let blocks = |tokens: u64| tokens as usize / BLOCK_TOKENS + plan.window_blocks;
        let (floor, limit) = (blocks(plan.floor_tokens()), blocks(plan.usable_tokens(device_bytes)));
        let (step_tokens, max_batch) = (plan.step_tokens, allowance.max_batch as usize);
        let sizes =
            Sizes { step_tokens, max_batch, max_context: allowance.max_context as usize, blocks: floor..=limit };
        let decoders = Decoders::new(backend, model, uploaded, &sizes)?;
        let drafter = kept.drafter.unwrap_or_else(|| Drafter::new(model.notes.clone()));
        let mut kv = KvCache::new(floor, InHost { prefixes: kept.prefixes, spill: spill.clone() });
        // One step is planned while another is launched.
        kv.window = model.configs.target.freed_window.map(|tokens| Window { tokens, ahead: 2 * step_tokens });
        Ok(Self {
            scheduler: Scheduler::new(kv, drafter, max_batch, step_tokens),
            short_since: None,
            launched: None,
            measured_bytes: decoders.measured_bytes(),
            decoders,
            adapters: Residents::default(),
            meter: kept.meter,
            spill,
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

    fn fill(&mut self, backend: &B) -> Result<()> {
        let fills = self.scheduler.take_fills();
        let rank = |(_, fill): &(u32, Fill)| if let Fill::ToHost(_, rank) = fill { Some(*rank) } else { None };
        let mut ranks: Vec<_> = fills.iter().filter_map(rank).collect();
        ranks.sort_unstable();
        let best_lost = ranks.into_iter().rev().nth((MAX_SPILL_BYTES / self.claim.block_bytes) as usize);
        for (block, fill) in fills {
            match fill {
                Fill::FromHost(content) => self.decoders.write_block(backend, block, &content)?,
                Fill::FromBlock(from) => self.decoders.copy_block(backend, from, block)?,
                Fill::ToHost(_, rank) if Some(rank) <= best_lost => {}
                Fill::ToHost(key, rank) => {
                    let read = || self.decoders.read_block(backend, block).ok().map(Bytes::from);
                    self.spill.put(key, rank, self.claim.block_bytes, read);
                }
            }
        }
        Ok(())
    }

    fn plan(&mut self, backend: &B, now: Instant) -> Result<Batch> {
        self.scheduler.plan(backend.budget(), now);
        self.fill(backend)?;
        let Self { scheduler, decoders, .. } = self;
        let has_draft = decoders.has_draft();
        let mut propose = |batch, specs: Vec<SampleSpec<'_>>| decoders.propose(backend, batch, specs);
        scheduler.add_drafts(backend.budget(), has_draft.then_some(&mut propose))?;
        // Drafts evict too. A draft model may have written to such a block already, which can spoil only its own guesses.
        self.fill(backend)?;
        Ok(self.scheduler.batch())
    }

    /// A device that queues its work has the next pass before the host waits for the last, and computes it
    /// while the host sends tokens and fills masks. Returns whether it has launched one.
    fn advance(&mut self, backend: &B) -> Result<bool> {
        let planning = Instant::now();
        let batch = self.plan(backend, planning)?;
        let started = Started { planning, pass: Instant::now() };
        if batch.tokens().is_empty() {
            return self.complete(backend, started).map(|()| false);
        }
        let adapters: Vec<_> = self.scheduler.planned().map(|sequence| self.adapters.of(sequence)).collect();
        self.decoders.target.forward(backend, &batch, &adapters)?;
        self.complete(backend, started)?;

        self.decoders.follow(backend, &batch)?;
        self.scheduler.launch();
        self.decoders.target.sample(backend, &self.scheduler.sample_specs(&batch))?;
        self.launched = Some(batch);
        if !backend.budget().looks_ahead || self.decoders.has_draft() || self.scheduler.needs_picks(backend.budget()) {
            self.complete(backend, started)?;
        }
        Ok(true)
    }

    fn complete(&mut self, backend: &B, started: Started) -> Result<()> {
        if let Some(batch) = self.launched.take() {
            let picks = self.decoders.target.picks(backend)?;
            let tokens = self.scheduler.complete(picks, &self.end_tokens, &mut self.meter, Instant::now());
            self.meter.step(&batch, tokens, started.planning.elapsed());
            if batch.only_decodes() {
                self.scheduler.drafter.pace.step(batch.tokens().len(), started.pass.elapsed());
            }
        }
        Ok(())
    }

    fn fail(&mut self, backend: &B, error: &DeviceError) {
        self.launched = None;
        failure(backend, error).iter().for_each(|status| self.scheduler.fail_running(status));
    }
}

impl<B: Backend> Serving<B> for Replica<B> {
    fn submit(&mut self, sequence: Sequence) {
        self.scheduler.submit(sequence);
    }

    fn set_draining(&mut self, is_draining: bool) {
        self.scheduler.is_draining = is_draining;
    }

    fn requests(&self) -> usize {
        self.scheduler.requests()
    }

    fn has_trial(&self) -> bool {
        self.scheduler.has_trial()
    }

    fn claim(&self) -> Claim {
        let is_short = self.short_since.is_some_and(|since| since.elapsed() < SHORTAGE_PAUSE);
        let limit = if is_short { self.scheduler.kv().capacity() } else { self.claim.limit };
        self.scheduler.claim(Claim { limit, ..self.claim })
    }

    fn resize(&mut self, backend: &B, mut blocks: usize, is_waking: bool) {
        let (current, decoders) = (self.scheduler.kv().capacity(), &mut self.decoders);
        if blocks > current
            && let Err(error) = decoders.resize_kv(backend, blocks)
        {
            tracing::warn!("a model's KV cannot grow, so its requests take turns: {error}");
            decoders.resize_kv(backend, current).ok();
            (blocks, self.short_since) = (current, Some(Instant::now()));
        }
        let moves = self.scheduler.resize(blocks, if is_waking { self.claim.floor } else { blocks }, Instant::now());
        if blocks < current {
            let (spilled, decoders) = (self.fill(backend), &mut self.decoders);
            let moved = spilled
                .and_then(|()| moves.into_iter().try_for_each(|(from, to)| decoders.copy_block(backend, from, to)));
            if let Err(error) = moved.and_then(|()| decoders.resize_kv(backend, blocks)) {
                self.fail(backend, &error);
            }
        }
    }

    fn adapters_claim(&self) -> Claim {
        self.adapters.claim(&self.scheduler)
    }

    fn resize_adapters(&mut self, backend: &B, bytes: usize, is_waking: bool) {
        self.adapters.resize(backend, &mut self.scheduler, bytes, is_waking);
    }

    fn step(&mut self, backend: &B) -> bool {
        let had_launched = self.launched.is_some();
        self.advance(backend).inspect_err(|error| self.fail(backend, error)).unwrap_or(true) || had_launched
    }

    fn warm(&mut self, backend: &B) -> bool {
        self.decoders.warm_kv(backend)
    }

    fn measure(&mut self) {
        self.measured_bytes = self.decoders.measured_bytes() + self.adapters.measured_bytes();
    }

    fn usage(&self) -> Usage {
        let Claim { block_bytes, floor, running, waiting, .. } = self.claim();
        Usage {
            measured_bytes: self.measured_bytes,
            kv_tokens_in_use: (self.scheduler.kv().held_blocks() * BLOCK_TOKENS) as u64,
            preemptions: self.scheduler.preemptions(),
            needed_bytes: self.planned_bytes
                + running.max(waiting).saturating_sub(floor) as u64 * block_bytes
                + Residents::<B>::needed_bytes(&self.scheduler),
            requests: self.scheduler.requests() as u32,
            rates: self.meter.rates(),
        }
    }

    fn park(mut self: Box<Self>, backend: &B) -> Keepsake {
        self.scheduler.spill_awaited(Instant::now());
        self.fill(backend).ok();
        let (mut kv, drafter) = self.scheduler.into_parts();
        let read =
            |key, block| self.spill.get(&key).or_else(|| Some(self.decoders.read_block(backend, block).ok()?.into()));
        let prefixes =
            std::mem::take(&mut kv.in_host.prefixes).renew(kv.hottest(), read, HOT_PREFIX_TOKENS / BLOCK_TOKENS);
        Keepsake { prefixes, meter: self.meter, drafter: Some(drafter) }
    }
}
