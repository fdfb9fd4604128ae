//! Trials of picking a token. Each draw lies well inside one token's share, so that rounding cannot move it.

use rand::Rng;
use rand::rngs::StdRng;
use rouse_backend::Precision::Full;
use rouse_backend::{Adjustment, Backend, Result, Sample, SampleSpec, StepLimits};

use crate::rig::{Rig, SMALLEST};
use crate::{Case, Operation, Trial};

/// Small enough to tell the largest token id from the next.
const TOLERANCE: f32 = 2e-5;
const SCALE: f32 = 0.5;
/// A token with less of the probability than this is not aimed at.
const LEAST_SHARE: f64 = 2e-3;

#[derive(Clone, Copy)]
enum Mask {
    None,
    Sparse,
    Empty,
}

#[derive(Clone)]
struct Row {
    logits: Vec<f32>,
    mask: Option<Vec<u32>>,
    /// Without its mask.
    spec: SampleSpec<'static>,
}

pub struct Sampling(Vec<Row>);

pub fn trials(rng: &mut StdRng) -> Vec<Trial> {
    let greedy = SampleSpec::GREEDY;
    let warm = SampleSpec { temperature: 0.8, ..SampleSpec::GREEDY };
    let adjustments = |tokens: u32| {
        let one = |token: u32| Adjustment { token, penalty: 1.0 + (token % 2) as f32, bias: (token % 5) as f32 - 2.0 };
        (0..tokens).step_by(3).map(one).collect()
    };
    let picks = [
        (greedy.clone(), Mask::None),
        (SampleSpec { top_k: 7, top_p: 0.83, ..warm.clone() }, Mask::Sparse),
        (SampleSpec { top_p: 0.61, ..warm.clone() }, Mask::None),
        (warm.clone(), Mask::None),
        (SampleSpec { adjustments: adjustments(341), ..greedy.clone() }, Mask::Sparse),
        (SampleSpec { adjustments: adjustments(341), min_p: 0.3, ..warm.clone() }, Mask::None),
        (SampleSpec { top_k: 130, temperature: 9.0, ..warm.clone() }, Mask::None),
        (SampleSpec { top_k: 1000, min_p: 0.01, top_p: 0.93, ..warm.clone() }, Mask::Sparse),
        (SampleSpec { top_p: 0.0, ..warm.clone() }, Mask::None),
        (warm.clone(), Mask::Empty),
    ];
    let logprobs =
        [Some(20), None, Some(0), Some(3)].map(|logprobs| (SampleSpec { logprobs, ..greedy.clone() }, Mask::Sparse));
    let mut trial = |operation, vocabulary: usize, specs: &[(SampleSpec<'static>, Mask)], aims: usize| {
        let rows = specs.iter().flat_map(|(spec, mask)| Row::new(rng, vocabulary, spec.clone(), *mask).aimed(aims));
        let case = Case::Sampling(Sampling(rows.collect()));
        Trial { operation, name: format!("{vocabulary} tokens"), tolerance: TOLERANCE, case }
    };
    // The larger vocabulary takes the largest block.
    vec![
        trial(Operation::Pick, 341, &picks, 8),
        trial(Operation::Pick, 33_001, &picks[..4], 2),
        trial(Operation::Logprobs, 341, &logprobs, 1),
        trial(Operation::Logprobs, 33_001, &logprobs[1..], 1),
    ]
}

fn likeliest_first(tokens: &mut [(usize, f64)]) {
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
}

fn mass(tokens: &[(usize, f64)]) -> f64 {
    tokens.iter().map(|(_, weight)| weight).sum()
}

/// The first token at which the weights add up to more than `share` of their sum.
fn reach(tokens: &[(usize, f64)], share: f64) -> Option<usize> {
    let mut left = share * mass(tokens);
    tokens.iter().position(|(_, weight)| {
        left -= weight;
        left < 0.0
    })
}

impl Row {
    /// A few logits stand out, and many are equal.
    fn new(rng: &mut StdRng, vocabulary: usize, spec: SampleSpec<'static>, mask: Mask) -> Self {
        let mut logit = |token: usize| {
            let stands_out = token == vocabulary - 1 || rng.random_range(0..vocabulary) < 60;
            (if stands_out { rng.random_range(56..64) } else { rng.random_range(-40..0) }) as f32 / 2.0
        };
        let (logits, words) = ((0..vocabulary).map(&mut logit).collect(), vocabulary.div_ceil(32));
        let mask = match mask {
            Mask::None => None,
            Mask::Sparse => Some((0..words).map(|_| rng.random()).collect()),
            Mask::Empty => Some(vec![0; words]),
        };
        Self { logits, mask, spec }
    }

    /// Copies whose draws lie near the ends of some tokens' shares, the first and the last among them.
    fn aimed(self, aims: usize) -> Vec<Self> {
        let (kept, mut start, mut draws) = (self.kept(), 0.0, Vec::new());
        let total = mass(&kept);
        for share in kept.iter().map(|(_, weight)| weight / total) {
            draws.extend([0.1, 0.9].map(|part| start + part * share).into_iter().filter(|_| share > LEAST_SHARE));
            start += share;
        }
        if kept.len() < 2 || draws.is_empty() {
            return vec![self];
        }
        let draw = |aim: usize| draws[aim * (draws.len() - 1) / (aims - 1).max(1)];
        (0..aims)
            .map(|aim| Self { spec: SampleSpec { draw: draw(aim), ..self.spec.clone() }, ..self.clone() })
            .collect()
    }

    fn scaled(&self) -> Vec<(usize, f64)> {
        self.logits.iter().map(|logit| f64::from(SCALE * logit)).enumerate().collect()
    }

    /// The tokens that may be drawn, in order of id, with their weights.
    fn kept(&self) -> Vec<(usize, f64)> {
        let (spec, mut tokens) = (&self.spec, self.scaled());
        for Adjustment { token, penalty, bias } in &spec.adjustments {
            let (score, penalty) = (&mut tokens[*token as usize].1, f64::from(*penalty));
            *score = if *score > 0.0 { *score / penalty } else { *score * penalty } + f64::from(*bias);
        }
        tokens.retain(|(token, _)| self.mask.as_ref().is_none_or(|mask| mask[token / 32] >> (token % 32) & 1 == 1));
        likeliest_first(&mut tokens);
        let Some(&(best, top)) = tokens.first() else { return tokens };
        if spec.temperature == 0.0 {
            return vec![(best, 1.0)];
        }
        tokens.iter_mut().for_each(|(_, score)| *score = ((*score - top) / f64::from(spec.temperature)).exp());
        tokens.retain(|(_, weight)| *weight >= f64::from(spec.min_p));
        tokens.truncate(if spec.top_k > 0 { spec.top_k } else { usize::MAX });
        tokens.truncate(reach(&tokens, spec.top_p.into()).map_or(usize::MAX, |last| last + 1));
        tokens.sort_by_key(|(token, _)| *token);
        tokens
    }

    fn expected(&self) -> Vec<f64> {
        let kept = self.kept();
        let Some(token) = reach(&kept, self.spec.draw).map(|index| kept[index].0) else { return vec![-1.0] };
        let Some(count) = self.spec.logprobs else { return vec![token as f64] };
        let mut all = self.scaled();
        let log_total = all.iter().map(|(_, logit)| logit.exp()).sum::<f64>().ln();
        let own = [token as f64, all[token].1 - log_total];
        likeliest_first(&mut all);
        own.into_iter()
            .chain(all[..count].iter().flat_map(|(token, logit)| [*token as f64, logit - log_total]))
            .collect()
    }
}

impl Sampling {
    /// For each row its token, and then its log probabilities, each alternative's after its id.
    pub fn run<B: Backend>(&self, rig: &Rig<'_, B>) -> Result<Vec<f32>> {
        let (rows, vocabulary) = (self.0.len(), self.0[0].logits.len());
        let mut step = rig.step(StepLimits { rows, sequences: rows, vocabulary, ..SMALLEST })?;
        let logits: Vec<f32> = self.0.iter().flat_map(|row| &row.logits).copied().collect();
        let specs: Vec<_> =
            self.0.iter().map(|row| SampleSpec { mask: row.mask.as_deref(), ..row.spec.clone() }).collect();
        let mut logits = rig.filled(&logits, vocabulary, Full)?;
        rig.backend.sample(&mut step, &mut logits, SCALE, &specs)?;
        let numbers = |Sample { token, logprobs }: Sample| {
            let (chosen, top) = logprobs.map(|it| (it.chosen, it.top)).unzip();
            let top = top.into_iter().flatten().flat_map(|(token, logprob)| [token as f32, logprob]);
            [token as f32].into_iter().chain(chosen).chain(top).collect()
        };
        Ok(rig.backend.picks(&mut step)?.into_iter().flat_map(|pick| pick.map_or(vec![-1.0], numbers)).collect())
    }

    pub fn expected(&self) -> Vec<f64> {
        self.0.iter().flat_map(Row::expected).collect()
    }
}
