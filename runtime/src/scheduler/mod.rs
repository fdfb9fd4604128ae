//! Continuous batching for one model: which tokens of which sequences make the next step.
//!
//! Decodes go first, then prompts, cut to the step's budget. When KV runs out
//! the newest sequence gives its blocks back and is recomputed later, so the oldest always finishes.
//! A sequence that is longer than all the KV is stalled: others pass it while it waits for more.
//!
//! A step is planned, launched and completed. The next may be planned while one is launched: a sequence
//! then goes on from the token that the device is about to pick, and if that ends it, its row is wasted.
//! So is a row whose mask is not ready at the launch. That sequence then sits out until it is.

mod drafts;
mod prompts;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

use rouse_backend::{BLOCK_TOKENS, Batch, Sample, SampleSpec, StepBudget, Token};
use tonic::Status;

use crate::draft::Drafter;
use crate::kv::{Fill, KvCache, Lease};
use crate::meter::Meter;
use crate::sequence::Sequence;
use crate::share::Claim;

/// A sequence's part in one step.
#[derive(Clone, Copy, Default)]
struct Part {
    tokens: usize,
    /// Its first row among the step's picks, if it gets a token. Its draft's follow, and are not among `tokens`.
    pick: Option<usize>,
    /// Its rows that a draft model has seen already.
    shown: usize,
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

    /// Of the first token that no step has taken.
    fn position(&self) -> usize {
        self.computed + self.launched.tokens
    }

    fn pending(&self) -> usize {
        Some(self.length() - self.position()).filter(|left| *left > 1 || !self.sequence.awaits_guide()).unwrap_or(0)
    }

    /// Whether the planned step reaches its end.
    fn is_to_sample(&self) -> bool {
        self.planned.tokens > 0 && self.position() + self.planned.tokens == self.length()
    }

    /// Whether it has yet to store a block that the other's tokens begin with too.
    fn is_computing_start_of(&self, other: &Sequence) -> bool {
        let (own, block_end) = (&self.sequence, (self.computed / BLOCK_TOKENS + 1) * BLOCK_TOKENS);
        let is_shared = |start: &[u32]| other.tokens.len() > block_end && other.tokens.starts_with(start);
        own.scope == other.scope && own.tokens.len() > block_end && is_shared(&own.tokens[..block_end])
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
    pub drafter: Drafter,
    max_batch: usize,
    step_tokens: usize,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Running>,
    /// By tenant, the rows that its prompts have had of late.
    recent_rows: HashMap<String, f32>,
    preemptions: u64,
    /// The blocks of the longest sequence that may start.
    longest: usize,
    /// Stalled sequences are then handed back, since no more KV will come.
    pub is_draining: bool,
}

impl Scheduler {
    pub fn new(kv: KvCache, drafter: Drafter, max_batch: usize, step_tokens: usize) -> Self {
        Self {
            longest: kv.capacity(),
            kv,
            drafter,
            max_batch: max_batch.min(step_tokens),
            step_tokens,
            waiting: VecDeque::new(),
            running: Vec::new(),
            recent_rows: HashMap::new(),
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

    pub fn running(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().map(|running| &running.sequence)
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Sequence> {
        self.waiting.iter()
    }

    pub fn waiting_mut(&mut self) -> &mut VecDeque<Sequence> {
        &mut self.waiting
    }

    /// Those of the planned step's spans.
    pub fn planned(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().filter(|running| running.planned.tokens > 0).map(|running| &running.sequence)
    }

    /// Fills in what it could use now.
    pub fn claim(&self, fixed: Claim) -> Claim {
        let blocks_of = |sequence: &Sequence| self.kv.blocks_for(sequence.tokens.len());
        let missing = self.running.iter().flat_map(|running| self.kv.missing(&running.lease, running.length()));
        let next = self.waiting.iter().take(self.max_batch - self.running.len()).map(blocks_of);
        Claim {
            current: self.kv.capacity(),
            running: self.running.iter().map(|it| self.kv.blocks_for(it.length())).max().unwrap_or_default(),
            waiting: self.waiting.iter().map(blocks_of).max().unwrap_or_default(),
            working: self.kv.held_blocks() + missing.chain(next).sum::<usize>(),
            cached: self.kv.cached_blocks(),
            ..fixed
        }
    }

    /// Sets the KV's capacity and the longest sequence that may start. Returns the blocks to copy.
    pub fn resize(&mut self, capacity: usize, longest: usize, now: Instant) -> BTreeMap<u32, u32> {
        self.kv.lapse(now);
        self.longest = longest;
        while self.kv.held_blocks() > capacity {
            self.preempt_newest();
        }
        self.kv.resize(capacity, self.running.iter_mut().map(|running| &mut running.lease))
    }

    pub fn spill_awaited(&mut self, now: Instant) {
        self.kv.lapse(now);
        self.kv.spill_awaited();
    }

    pub fn into_parts(self) -> (KvCache, Drafter) {
        (self.kv, self.drafter)
    }

    pub fn take_fills(&mut self) -> Vec<(u32, Fill)> {
        self.kv.take_fills()
    }

    pub fn submit(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    /// Chooses the next step, all but its drafts.
    pub fn plan(&mut self, budget: StepBudget, now: Instant) {
        self.kv.lapse(now);
        self.waiting.retain_mut(|sequence| {
            sequence.keeps_waiting(self.kv.blocks_for(sequence.tokens.len()) > self.longest, self.is_draining, now)
        });
        self.retire(|running| running.sequence.has_ended());
        let Some(preempted) = self.make_room() else { return };
        self.plan_prompts(budget, !preempted);
        if self.has_trial() {
            for running in &mut self.running {
                let rows = if running.sequence.is_on_trial() { budget.prefill.min(self.step_tokens) } else { 0 };
                running.planned.tokens = running.pending().min(rows);
            }
        }
    }

    /// Whether a sequence runs alone.
    pub fn has_trial(&self) -> bool {
        self.running.iter().any(|running| running.sequence.is_on_trial())
    }

    /// The planned step, which [`Self::launch`] or [`Self::fail_running`] must follow unless it is empty.
    pub fn batch(&mut self) -> Batch {
        let (mut batch, mut picks) = (Batch::default(), 0);
        for running in self.running.iter_mut().filter(|running| running.planned.tokens > 0) {
            let (position, samples) = (running.position(), running.is_to_sample());
            running.planned.pick = samples.then_some(picks);
            let tokens = (position..position + running.planned.tokens).map(|position| running.token(position));
            let draft = running.sequence.draft.iter().map(|token| Token::Known(*token));
            let samples = usize::from(samples) + draft.len();
            batch.push(tokens.chain(draft), position, running.lease.blocks(), samples);
            running.lease.second_table().into_iter().for_each(|table| batch.push_second_table(table));
            picks += samples;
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

    /// Launches the planned step, once the last is complete.
    pub fn launch(&mut self) {
        for running in &mut self.running {
            running.launched = std::mem::take(&mut running.planned);
            if running.launched.pick.is_some() && !running.sequence.prepare_pick() {
                running.launched = Part { tokens: running.launched.tokens - 1, ..Part::default() };
            }
        }
    }

    /// How the launched step picks its tokens. A wasted row's pick is never read.
    pub fn sample_specs(&self, batch: &Batch) -> Vec<SampleSpec<'_>> {
        let mut specs = vec![SampleSpec::GREEDY; batch.sampled_rows().count()];
        for (row, sequence) in self.running.iter().filter_map(|it| Some((it.launched.pick?, &it.sequence))) {
            (0..=sequence.draft.len()).for_each(|drafted| specs[row + drafted] = sequence.sample_spec(drafted));
        }
        specs
    }

    /// Ends the launched step, with its picks. Returns how many tokens they gave.
    pub fn complete(
        &mut self,
        mut picks: Vec<Option<Sample>>,
        end_tokens: &[u32],
        meter: &mut Meter,
        now: Instant,
    ) -> usize {
        let (mut tokens, mut ends) = (0, Vec::new());
        for Running { sequence, lease, computed, launched, .. } in &mut self.running {
            let Part { tokens: taken, pick, .. } = std::mem::take(launched);
            let own = pick.map(|row| &mut picks[row..=row + sequence.draft.len()]);
            let (gained, goes_on) =
                own.map_or((0, true), |own| sequence.advance(own, end_tokens, meter, &mut self.drafter));
            // Each but the last was in the draft, and has its KV stored.
            *computed += taken + gained.saturating_sub(1);
            self.kv.publish(lease, &sequence.tokens[..*computed]);
            if !goes_on {
                self.kv.publish_rest(lease, &sequence.tokens[..*computed]);
                sequence.sequel_within().into_iter().for_each(|time| self.kv.await_sequel(lease, now + time));
            }
            tokens += gained;
            ends.push(!goes_on);
        }
        let mut ends = ends.into_iter();
        self.retire(|_| ends.next() == Some(true));
        tokens
    }

    /// After a fault of the device, none of its KV is trusted.
    pub fn fail_running(&mut self, status: &Status) {
        self.running.iter().for_each(|running| running.sequence.fail(status.clone()));
        self.retire(|_| true);
        self.kv.forget();
    }

    fn retire(&mut self, is_done: impl FnMut(&mut Running) -> bool) {
        self.running.extract_if(.., is_done).for_each(|running| self.kv.release(running.lease));
    }
}
