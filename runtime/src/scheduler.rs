//! Continuous batching for one model: which tokens of which sequences make the next step.
//!
//! Decodes go first, then prompts in order of arrival, cut to the step's budget. When KV runs out
//! the newest sequence gives its blocks back and is recomputed later, so the oldest always finishes.
//! A sequence that is longer than all the KV is stalled: others pass it while it waits for more.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use rouse_backend::{BLOCK_TOKENS, Batch, Sample, StepBudget};
use rouse_checkpoint::STEP_TOKENS;
use tonic::Status;

use crate::kv::{Key, KvCache, Lease};
use crate::meter::Meter;
use crate::sequence::Sequence;
use crate::share::Claim;

struct Running {
    sequence: Sequence,
    lease: Lease,
    /// Tokens whose KV is stored.
    computed: usize,
    /// Tokens in the step under way.
    planned: usize,
}

impl Running {
    fn pending(&self) -> usize {
        self.sequence.tokens.len() - self.computed
    }

    fn samples(&self) -> bool {
        self.planned == self.pending()
    }
}

pub struct Scheduler {
    kv: KvCache,
    max_batch: usize,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Running>,
    preemptions: u64,
    /// The blocks of the longest sequence that may start.
    longest: usize,
    /// Stalled sequences are then handed back, since no more KV will come.
    pub is_draining: bool,
}

fn blocks_of(sequence: &Sequence) -> usize {
    sequence.tokens.len().div_ceil(BLOCK_TOKENS)
}

impl Scheduler {
    pub fn new(kv: KvCache, max_batch: usize) -> Self {
        Self {
            longest: kv.capacity(),
            kv,
            max_batch: max_batch.min(STEP_TOKENS),
            waiting: VecDeque::new(),
            running: Vec::new(),
            preemptions: 0,
            is_draining: false,
        }
    }

    pub fn kv(&self) -> &KvCache {
        &self.kv
    }

    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    pub fn requests(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    /// Fills in what it could use now.
    pub fn claim(&self, fixed: Claim) -> Claim {
        let missing = self.running.iter().map(|running| blocks_of(&running.sequence) - running.lease.blocks().len());
        let next = self.waiting.iter().take(self.max_batch - self.running.len()).map(blocks_of);
        Claim {
            current: self.kv.capacity(),
            running: self.running.iter().map(|running| blocks_of(&running.sequence)).max().unwrap_or_default(),
            waiting: self.waiting.iter().map(blocks_of).max().unwrap_or_default(),
            working: self.kv.held_blocks() + missing.chain(next).sum::<usize>(),
            cached: self.kv.cached_blocks(),
            ..fixed
        }
    }

    /// Sets the KV's capacity and the longest sequence that may start. Returns the blocks to copy.
    pub fn resize(&mut self, capacity: usize, longest: usize) -> BTreeMap<u32, u32> {
        self.longest = longest;
        while self.kv.held_blocks() > capacity {
            self.preempt_newest();
        }
        self.kv.resize(capacity, self.running.iter_mut().map(|running| &mut running.lease))
    }

    pub fn take_restores(&mut self) -> Vec<(Key, u32)> {
        self.kv.take_restores()
    }

    pub fn submit(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    /// Chooses the next step, which [`Self::complete`] or [`Self::fail_running`] must then end.
    pub fn plan(&mut self, budget: StepBudget, now: Instant) -> Batch {
        self.waiting
            .retain_mut(|sequence| sequence.keeps_waiting(blocks_of(sequence) > self.longest, self.is_draining, now));
        self.retire(|running| running.sequence.is_abandoned());
        let preempted = self.make_room();

        let decodes = self.running.iter().filter(|running| running.pending() == 1).count();
        // Prompts keep a share of the step however many streams there are.
        let total = if decodes == 0 { budget.prefill } else { budget.mixed.max(decodes + budget.mixed / 2) };
        let mut left = total.min(STEP_TOKENS) - decodes;
        let mut index = 0;
        while index < self.running.len() || (left > 0 && !preempted && self.admit()) {
            let running = &mut self.running[index];
            let is_counted = running.pending() == 1 && running.planned > 0;
            if !is_counted {
                running.planned = running.pending().min(left);
                left -= running.planned;
            }
            index += 1;
        }

        let mut batch = Batch::default();
        for running in self.running.iter().filter(|running| running.planned > 0) {
            let tokens = &running.sequence.tokens[running.computed..][..running.planned];
            batch.push(tokens, running.computed, running.lease.blocks(), running.samples());
        }
        assert!(self.requests() > 0 || self.kv.held_blocks() == 0, "a lease was lost");
        batch
    }

    /// Gives every running sequence room for its last token, and plans those that need only that.
    /// Returns whether any was preempted.
    fn make_room(&mut self) -> bool {
        let before = self.preemptions;
        let mut index = 0;
        while let Some(running) = self.running.get_mut(index) {
            if self.kv.grow(&mut running.lease, running.sequence.tokens.len()) {
                running.planned = usize::from(running.pending() == 1);
                index += 1;
            } else {
                self.preempt_newest();
            }
        }
        self.preemptions > before
    }

    fn preempt_newest(&mut self) {
        let newest = self.running.pop().expect("only running sequences hold or need blocks");
        self.kv.release(newest.lease);
        self.waiting.push_front(newest.sequence);
        self.preemptions += 1;
    }

    fn admit(&mut self) -> bool {
        let next = self.waiting.iter().enumerate().find(|(_, sequence)| blocks_of(sequence) <= self.longest);
        let Some((index, next)) = next.filter(|_| self.running.len() < self.max_batch) else { return false };
        let Some((lease, computed)) = self.kv.acquire(&next.tenant, &next.tokens) else { return false };
        let mut sequence = self.waiting.remove(index).expect("it was just looked at");
        sequence.cached_tokens.get_or_insert(computed);
        self.running.push(Running { sequence, lease, computed, planned: 0 });
        true
    }

    /// The sequences that get a token from the planned step, in the batch's order.
    pub fn sampling(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.running.iter_mut().filter(|running| running.samples()).map(|running| &mut running.sequence)
    }

    /// Ends the step, with one sample for each of [`Self::sampling`].
    pub fn complete(&mut self, samples: Vec<Option<Sample>>, end_tokens: &[u32], meter: &mut Meter) {
        let mut samples = samples.into_iter();
        for running in &mut self.running {
            running.computed += running.planned;
            self.kv.publish(&mut running.lease, &running.sequence.tokens[..running.computed]);
        }
        self.retire(|running| {
            running.pending() == 0 && !running.sequence.advance(samples.next().flatten(), end_tokens, meter)
        });
    }

    /// After a fault of the device, none of its KV is trusted.
    pub fn fail_running(&mut self, status: &Status) {
        self.running.iter().for_each(|running| running.sequence.fail(status.clone()));
        self.retire(|_| true);
        self.kv.keep_cached(0);
    }

    fn retire(&mut self, is_done: impl FnMut(&mut Running) -> bool) {
        self.running.extract_if(.., is_done).for_each(|running| self.kv.release(running.lease));
    }
}
