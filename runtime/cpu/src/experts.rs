//! Which experts each token meets, and where its rows lie once they are grouped.

use rouse_backend::{Allocation, ExpertInput, Mixture};

use crate::Cpu;
use crate::buffer::Buffer;

#[derive(Clone, Copy, Default)]
pub struct Choice {
    expert: usize,
    pub weight: f32,
    /// Among the grouped rows.
    pub place: usize,
}

pub struct Routes {
    mixture: Mixture,
    /// Each token's, best first. They are summed in this order, which does not depend on the batch.
    choices: Vec<Choice>,
    /// For each expert, its rows.
    counts: Vec<usize>,
    /// For each grouped row, its token.
    tokens: Vec<usize>,
}

impl Allocation for Routes {
    fn measured_bytes(&self) -> u64 {
        (size_of_val(&self.choices[..]) + size_of_val(&self.tokens[..])) as u64
    }
}

/// Scores that are no numbers still choose different experts, and spoil only their own token.
fn choose(scores: &[f32], normalises: bool, choices: &mut [Choice]) {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    let best_first = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
    order.select_nth_unstable_by(choices.len() - 1, best_first);
    let chosen = &mut order[..choices.len()];
    chosen.sort_unstable_by(best_first);
    let share = |score: &f32| (score - scores[chosen[0]]).exp();
    let total: f32 = match normalises {
        true => chosen.iter().map(|expert| share(&scores[*expert])).sum(),
        false => scores.iter().map(share).sum(),
    };
    for (choice, &expert) in choices.iter_mut().zip(&*chosen) {
        *choice = Choice { expert, weight: share(&scores[expert]) / total, place: 0 };
    }
}

impl Routes {
    pub(crate) fn new(mixture: Mixture) -> Self {
        Self { mixture, choices: Vec::new(), counts: vec![0; mixture.experts], tokens: Vec::new() }
    }

    pub(crate) fn route(&mut self, scores: &Buffer) {
        let Self { mixture: Mixture { active, normalises, .. }, choices, counts, tokens } = self;
        choices.resize(scores.rows() * *active, Choice::default());
        tokens.resize(choices.len(), 0);
        choices.chunks_mut(*active).enumerate().for_each(|(row, own)| choose(scores.row(row), *normalises, own));
        counts.fill(0);
        choices.iter().for_each(|choice| counts[choice.expert] += 1);
        let mut next: Vec<usize> =
            counts.iter().scan(0, |end, rows| Some(std::mem::replace(end, *end + rows))).collect();
        for (index, choice) in choices.iter_mut().enumerate() {
            choice.place = next[choice.expert];
            next[choice.expert] += 1;
            tokens[choice.place] = index / *active;
        }
    }

    pub(crate) fn counts(&self) -> &[usize] {
        &self.counts
    }

    pub(crate) fn of_tokens(&self) -> impl ExactSizeIterator<Item = &[Choice]> {
        self.choices.chunks(self.mixture.active)
    }

    pub(crate) fn grouped<'a>(&self, input: ExpertInput<'a, Cpu>) -> Vec<&'a [f32]> {
        match input {
            ExpertInput::Tokens(buffer) => self.tokens.iter().map(|token| buffer.row(*token)).collect(),
            ExpertInput::Grouped(buffer) => (0..self.tokens.len()).map(|row| buffer.row(row)).collect(),
        }
    }
}
