//! Continuous batching for one model: which tokens of which sequences make the next step.
//!
//! Decodes go first, then prompts in order of arrival, cut to the step's budget. When KV runs out
//! the newest sequence gives its blocks back and is recomputed later, so the oldest always finishes.
//! A sequence that is longer than all the KV is stalled: others pass it while it waits for more.
//!
//! A step is planned, launched and completed. The next may be planned while one is launched: a sequence
//! then goes on from the token that the device is about to pick, and if that ends it, its row is wasted.
//! So is a row whose mask is not ready at the launch. That sequence then sits out until it is.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use rouse_backend::{BLOCK_TOKENS, Batch, Sample, StepBudget, Token};
use tonic::Status;

use crate::kv::{Key, KvCache, Lease};
use crate::meter::Meter;
use crate::sequence::Sequence;
use crate::share::Claim;

/// A sequence's part in one step.
#[derive(Clone, Copy, Default)]
struct Part {
    tokens: usize,
    /// Its row among the step's picks, if it gets a token.
    pick: Option<usize>,
}

struct Running {
    sequence: Sequence,
    lease: Lease,
    /// Tokens whose KV is stored.
    computed: usize,
    launched: Part,
    planned: Part,
}

impl Running {
    /// With the token that is being picked, unless that is sure to be the last.
    fn length(&self) -> usize {
        self.sequence.tokens.len() + usize::from(self.launched.pick.is_some() && !self.sequence.is_before_last())
    }

    fn blocks(&self) -> usize {
        self.length().div_ceil(BLOCK_TOKENS)
    }

    /// Of the first token that no step has taken.
    fn position(&self) -> usize {
        self.computed + self.launched.tokens
    }

    fn pending(&self) -> usize {
        Some(self.length() - self.position()).filter(|left| *left > 1 || !self.sequence.awaits_guide()).unwrap_or(0)
    }

    fn token(&self, position: usize) -> Token {
        match self.sequence.tokens.get(position) {
            Some(token) => Token::Known(*token),
            None => Token::Picked(self.launched.pick.expect("only a pick adds to the length") as u32),
        }
    }
}

pub struct Scheduler {
    kv: KvCache,
    max_batch: usize,
    step_tokens: usize,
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
    pub fn new(kv: KvCache, max_batch: usize, step_tokens: usize) -> Self {
        Self {
            longest: kv.capacity(),
            kv,
            max_batch: max_batch.min(step_tokens),
            step_tokens,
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
        let missing = self.running.iter().map(|running| running.blocks() - running.lease.blocks().len());
        let next = self.waiting.iter().take(self.max_batch - self.running.len()).map(blocks_of);
        Claim {
            current: self.kv.capacity(),
            running: self.running.iter().map(Running::blocks).max().unwrap_or_default(),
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

    /// Chooses the next step, which [`Self::launch`] or [`Self::fail_running`] must follow unless it is empty.
    pub fn plan(&mut self, budget: StepBudget, now: Instant) -> Batch {
        self.waiting
            .retain_mut(|sequence| sequence.keeps_waiting(blocks_of(sequence) > self.longest, self.is_draining, now));
        self.retire(|running| running.sequence.has_ended());
        let Some(preempted) = self.make_room() else { return Batch::default() };

        let decodes = self.running.iter().filter(|running| running.pending() == 1).count();
        // Prompts keep a share of the step however many streams there are.
        let total = if decodes == 0 { budget.prefill } else { budget.mixed.max(decodes + budget.mixed / 2) };
        let mut left = total.min(self.step_tokens) - decodes;
        let mut index = 0;
        while index < self.running.len() || (left > 0 && !preempted && self.admit()) {
            let running = &mut self.running[index];
            if running.planned.tokens == 0 {
                running.planned.tokens = running.pending().min(left);
                left -= running.planned.tokens;
            }
            index += 1;
        }

        let (mut batch, mut picks) = (Batch::default(), 0..);
        for running in self.running.iter_mut().filter(|running| running.planned.tokens > 0) {
            let (position, samples) = (running.position(), running.planned.tokens == running.pending());
            running.planned.pick = samples.then(|| picks.next()).flatten();
            let tokens = (position..position + running.planned.tokens).map(|position| running.token(position));
            batch.push(tokens, position, running.lease.blocks(), samples);
        }
        assert!(self.requests() > 0 || self.kv.held_blocks() == 0, "a lease was lost");
        batch
    }

    /// Gives every running sequence room for its last token, and plans those that need only that.
    /// Returns whether any was preempted, or `None` if the launched step must end first: a sequence
    /// that gave up its pick could need the same room for it again and again.
    fn make_room(&mut self) -> Option<bool> {
        let before = self.preemptions;
        let mut index = 0;
        while let Some(running) = self.running.get_mut(index) {
            let length = running.length();
            if self.kv.grow(&mut running.lease, length) {
                index += 1;
            } else if self.running.iter().any(|running| running.launched.tokens > 0) {
                return None;
            } else {
                self.preempt_newest();
            }
        }
        self.running.iter_mut().for_each(|running| running.planned.tokens = usize::from(running.pending() == 1));
        Some(self.preemptions > before)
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
        self.running.push(Running { sequence, lease, computed, launched: Part::default(), planned: Part::default() });
        true
    }

    /// Launches the planned step, once the last is complete. Returns the sequences that get a token, by row.
    pub fn launch(&mut self) -> impl Iterator<Item = (usize, &Sequence)> {
        for running in &mut self.running {
            running.launched = std::mem::take(&mut running.planned);
            if running.launched.pick.is_some() && !running.sequence.prepare_pick() {
                running.launched = Part { tokens: running.launched.tokens - 1, pick: None };
            }
        }
        self.running.iter().filter_map(|running| Some((running.launched.pick?, &running.sequence)))
    }

    /// Ends the launched step, with its picks.
    pub fn complete(&mut self, mut picks: Vec<Option<Sample>>, end_tokens: &[u32], meter: &mut Meter) {
        for running in &mut self.running {
            running.computed += running.launched.tokens;
            self.kv.publish(&mut running.lease, &running.sequence.tokens[..running.computed]);
        }
        self.retire(|running| {
            let pick = std::mem::take(&mut running.launched).pick;
            pick.is_some_and(|row| !running.sequence.advance(picks[row].take(), end_tokens, meter))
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
