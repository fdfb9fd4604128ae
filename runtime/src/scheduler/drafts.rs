//! Which guesses get a row in a step: the likeliest of all sequences first, for as long as a row gains more than it costs.

use std::time::Instant;

use rouse_backend::{Batch, Result, SampleSpec, StepBudget, Token};

use super::Scheduler;

/// No guess is surer than this, so a step whose rows cost more is not worth guessing for.
const SUREST: f32 = 0.95;
/// Beside a prompt, a guess that is this likely is always worth its row. A token that waits for the next step takes a row
/// too, and another reading of its sequence's KV, and it keeps its stream waiting for a whole chunk.
const ENOUGH_BESIDE_PROMPT: f32 = 0.7;
/// A guess that is this likely is taken as a sign that the next will be too.
const PROMISING: f32 = 0.5;
/// A device that could look ahead waits for a step's picks only if this share of its sequences are promising.
const PROMISING_SHARE: f32 = 0.1;

/// A draft model is asked at one position in this many whatever it is expected to gain, or it could never recover.
const TRIAL_PERIOD: usize = 16;

/// One pass of a draft model, which gives a pick for each sequence.
pub type Propose<'a> = &'a mut dyn FnMut(Batch, Vec<SampleSpec<'_>>) -> Result<Vec<Option<u32>>>;

/// A sequence's next guess.
#[derive(Clone, Copy)]
struct Next {
    index: usize,
    /// That all of its draft is right, and that the guess then is.
    so_far: f32,
    own: f32,
}

impl Next {
    fn chance(&self) -> f32 {
        self.so_far * self.own
    }
}

impl Scheduler {
    /// For the planned step. Only a sequence whose last token is known can have a draft.
    pub fn add_drafts(&mut self, budget: StepBudget, mut propose: Option<Propose<'_>>) -> Result<()> {
        let price = self.drafter.pace.price(budget.free_rows);
        let mut rows: usize = self.running.iter().map(|running| running.planned.tokens).sum();
        let sampled = self.running.iter().filter(|running| running.is_to_sample()).count();
        let (most_rows, mut tokens) = (self.step_tokens.min(rows + self.max_batch - sampled), rows as f32);
        // Where chunks are bounded, short steps matter more.
        let has_prompt = self.running.iter().any(|running| running.planned.tokens > 1);
        let is_bounded = self.planned().any(|sequence| sequence.max_prefill_chunk.is_some());
        let enough = if has_prompt && !is_bounded { ENOUGH_BESIDE_PROMPT } else { 1.0 };
        let least_chance = |rows, tokens| price.least_chance(rows, tokens).min(enough);
        if least_chance(rows, tokens) > SUREST {
            return Ok(());
        }
        let is_ready = |index: &usize| self.running[*index].launched.tokens == 0 && self.running[*index].is_to_sample();
        let mut unguessed: Vec<(usize, f32)> =
            (0..self.running.len()).filter(is_ready).map(|index| (index, 1.0)).collect();
        // Those for which a draft model should know better wait, so that one of its passes serves them all.
        let (mut open, mut asking) = (Vec::<Next>::new(), Vec::new());
        while rows < most_rows {
            for (index, so_far) in unguessed.drain(..) {
                let running = &mut self.running[index];
                let next = Next { index, so_far, own: running.sequence.guess(&self.drafter).unwrap_or_default() };
                let may_ask = propose.is_some() && running.planned.tokens == 1 && running.sequence.can_guess();
                if may_ask && (self.is_trial(&next) || self.model_chance(&next) > next.own) {
                    &mut asking
                } else {
                    &mut open
                }
                .push(next);
            }
            let least = least_chance(rows, tokens);
            let best = (0..open.len()).max_by(|one, other| open[*one].chance().total_cmp(&open[*other].chance()));
            if let Some(best) = best.filter(|best| open[*best].chance() > least.max(0.0)) {
                let next = open.swap_remove(best);
                let running = &mut self.running[next.index];
                let length = running.length() + running.sequence.draft.len() + 1;
                if self.kv.grow(&mut running.lease, length) && running.sequence.extend_draft() {
                    (rows, tokens) = (rows + 1, tokens + next.chance());
                    unguessed.push((next.index, next.chance()));
                }
            } else if let Some(propose) = propose.as_mut().filter(|_| !asking.is_empty()) {
                let gain = |next: &Next| (next.so_far * self.model_chance(next) - next.chance().max(least)).max(0.0);
                let is_worth = asking.iter().map(gain).sum::<f32>() > tokens * self.drafter.pace.proposal_share();
                if is_worth || asking.iter().any(|next| self.is_trial(next)) {
                    self.consult(&mut asking, propose)?;
                }
                open.append(&mut asking);
            } else {
                break;
            }
        }
        Ok(())
    }

    fn model_chance(&self, next: &Next) -> f32 {
        self.drafter.model_chance(&self.running[next.index].sequence.tenant)
    }

    fn is_trial(&self, next: &Next) -> bool {
        let sequence = &self.running[next.index].sequence;
        sequence.draft.is_empty() && sequence.tokens.len().is_multiple_of(TRIAL_PERIOD)
    }

    fn consult(&mut self, asking: &mut [Next], propose: Propose<'_>) -> Result<()> {
        let (started, mut batch, mut specs) = (Instant::now(), Batch::default(), Vec::new());
        for running in asking.iter().map(|next| &self.running[next.index]) {
            let (sequence, shown) = (&running.sequence, running.planned.shown);
            let tokens = sequence.tokens.last().into_iter().chain(&sequence.draft).skip(shown);
            batch.push(tokens.map(|token| Token::Known(*token)), running.position() + shown, running.lease.blocks(), 1);
            specs.push(sequence.sample_spec(sequence.draft.len()));
        }
        for (next, pick) in asking.iter_mut().zip(propose(batch, specs)?) {
            let running = &mut self.running[next.index];
            running.planned.shown = 1 + running.sequence.draft.len();
            next.own = running.sequence.guess_anew(&self.drafter, pick).unwrap_or_default();
        }
        self.drafter.pace.proposal(started.elapsed());
        Ok(())
    }

    /// Whether the launched step must be completed before the next is planned, since it has drafts or the next should.
    pub fn needs_picks(&mut self, budget: StepBudget) -> bool {
        if self.running.iter().any(|running| !running.sequence.draft.is_empty()) {
            return true;
        }
        let (rows, price) = (self.running.len(), self.drafter.pace.price(budget.free_rows));
        let least = price.least_chance(rows, rows as f32).max(PROMISING);
        let launched = self.running.iter_mut().filter(|running| running.launched.pick.is_some());
        let chances = launched.filter_map(|running| running.sequence.guess(&self.drafter));
        rows < self.max_batch
            && least < SUREST
            && chances.filter(|chance| *chance > least).count() as f32 > PROMISING_SHARE * rows as f32
    }
}
