//! Which guesses get a row in a step: the likeliest of all sequences first, for as long as a row gains more than it costs.

use rouse_backend::StepBudget;

use super::Scheduler;

/// No guess is surer than this, so a step whose rows cost more is not worth guessing for.
const SUREST: f32 = 0.95;
/// A guess that is this likely is taken as a sign that the next will be too.
const PROMISING: f32 = 0.5;
/// A device that could look ahead waits for a step's picks only if this share of its sequences are promising.
const PROMISING_SHARE: f32 = 0.1;

impl Scheduler {
    /// For the planned step. Only a sequence whose last token is known can have a draft.
    pub(super) fn add_drafts(&mut self, budget: StepBudget) {
        let price = self.drafter.pace.price(budget.free_rows);
        let mut rows: usize = self.running.iter().map(|running| running.planned.tokens).sum();
        let sampled = self.running.iter().filter(|running| running.is_to_sample()).count();
        let (most_rows, mut tokens) = (self.step_tokens.min(rows + self.max_batch - sampled), rows as f32);
        if rows >= most_rows || price.least_chance(rows, tokens) > SUREST {
            return;
        }
        // Each with the chance that all of its draft and its next guess are right.
        let mut open: Vec<(f32, usize)> = Vec::new();
        for (index, running) in self.running.iter_mut().enumerate() {
            if running.launched.tokens == 0 && running.is_to_sample() {
                open.extend(running.sequence.guess(&self.drafter).map(|chance| (chance, index)));
            }
        }
        while rows < most_rows
            && let Some(best) = (0..open.len()).max_by(|one, other| open[*one].0.total_cmp(&open[*other].0))
            && open[best].0 > price.least_chance(rows, tokens)
        {
            let (chance, index) = open.swap_remove(best);
            let running = &mut self.running[index];
            let length = running.length() + running.sequence.draft.len() + 1;
            if self.kv.grow(&mut running.lease, length) && running.sequence.extend_draft() {
                (rows, tokens) = (rows + 1, tokens + chance);
                open.extend(running.sequence.guess(&self.drafter).map(|next| (chance * next, index)));
            }
        }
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
