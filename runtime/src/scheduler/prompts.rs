//! Which prompts get the rows that decoding leaves: those of the tenant that has had fewest of late, in order of arrival.

use std::collections::HashMap;

use rouse_backend::StepBudget;

use super::{Part, Running, Scheduler};
use crate::sequence::Sequence;

/// What is left of a tenant's recent rows after each step.
const DECAY: f32 = 0.95;
/// A prompt gets at least this many rows for each stream of another tenant, so that no flood of them slows it much.
const ROWS_PER_RIVAL: usize = 6;

impl Scheduler {
    pub(super) fn plan_prompts(&mut self, budget: StepBudget, may_admit: bool) {
        self.recent_rows.retain(|_, rows| {
            *rows *= DECAY;
            *rows >= 1.0
        });
        let Some(first) = self.next_prompt(may_admit) else { return };
        let (mut left, mut next) = (self.rows_for(&self.running[first].sequence.tenant, budget), Some(first));
        while let Some(running) = next.map(|index| &mut self.running[index]) {
            running.planned.tokens = running.pending().min(left);
            left -= running.planned.tokens;
            *self.recent_rows.entry(running.sequence.tenant.clone()).or_default() += running.planned.tokens as f32;
            next = if left > 0 { self.next_prompt(may_admit) } else { None };
        }
    }

    /// For all prompts of a step in which this tenant's come first.
    fn rows_for(&self, tenant: &str, budget: StepBudget) -> usize {
        let decoding = || self.planned();
        let (decodes, chunk) = (decoding().count(), decoding().filter_map(|it| it.max_prefill_chunk).min());
        let mut rivals = HashMap::<&str, usize>::new();
        decoding().filter(|it| it.tenant != tenant).for_each(|it| *rivals.entry(&it.tenant).or_default() += 1);
        let fair = (ROWS_PER_RIVAL * rivals.into_values().max().unwrap_or_default()).min(budget.prefill);
        // Prompts keep a share of the step however many streams there are.
        let usual =
            if decodes == 0 { budget.prefill } else { budget.mixed.saturating_sub(decodes).max(budget.mixed / 2) };
        chunk.unwrap_or(usual.max(fair)).min(self.step_tokens - decodes)
    }

    /// The lowest goes first.
    fn rank(&self, sequence: &Sequence) -> (bool, u32) {
        (!sequence.is_on_trial(), self.recent_rows.get(&sequence.tenant).map_or(0, |rows| *rows as u32))
    }

    /// Its place among those that run.
    fn next_prompt(&mut self, may_admit: bool) -> Option<usize> {
        let unplanned = self.running.iter().enumerate().filter(|(_, it)| it.planned.tokens == 0 && it.pending() > 0);
        let begun = unplanned.map(|(index, it)| (self.rank(&it.sequence), index)).min();
        let is_admitted = may_admit && self.admit(begun.map(|(rank, _)| rank));
        if is_admitted { Some(self.running.len() - 1) } else { begun.map(|(_, index)| index) }
    }

    /// Starts the first of those that wait, if it ranks before `bar`.
    fn admit(&mut self, bar: Option<(bool, u32)>) -> bool {
        // One that waits a step finds the prefix cached which it would otherwise compute a second time.
        let may_start = |sequence: &Sequence| {
            !sequence.awaits_adapter
                && self.kv.blocks_for(sequence.tokens.len()) <= self.longest
                && !self.running.iter().any(|it| it.is_computing_start_of(sequence))
        };
        let waiting = self.waiting.iter().enumerate().filter(|_| self.running.len() < self.max_batch);
        let first = waiting.filter(|(_, it)| may_start(it)).map(|(index, it)| (self.rank(it), index)).min();
        let Some((_, index)) = first.filter(|(rank, _)| bar.is_none_or(|bar| *rank < bar)) else { return false };
        let next = &self.waiting[index];
        let Some((lease, computed)) = self.kv.acquire(&next.scope, &next.tokens) else { return false };
        let mut sequence = self.waiting.remove(index).expect("it was just looked at");
        sequence.cached_tokens.get_or_insert(computed);
        self.running.push(Running { sequence, lease, computed, launched: Part::default(), planned: Part::default() });
        true
    }
}
