//! Masks and picks on the device. The rules go up, and only the picks come back.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rouse_backend::{Adjustment, Logprobs, MAX_ALTERNATIVES, Precision, Result, Sample, SampleSpec};
use rouse_conformance::Operation;

use crate::Cuda;
use crate::buffer::{Buffer, VECTOR};
use crate::driver::{Address, Addresses, Context, Mailbox, Region};
use crate::kernels::{MAX_THREADS, WARP, launch, spread};
use crate::step::Lists;

/// More than these in one step go up in several turns, each of which waits for the device.
const ADJUSTMENTS_AT_ONCE: usize = 1 << 17;
const TOKENS_PER_THREAD: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Spec {
    inverse_temperature: f32,
    min_p: f32,
    top_p: f32,
    draw: f32,
    top_k: i32,
    mask: i32,
    alternatives: i32,
    first_alternative: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Pick {
    token: i32,
    logprob: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Change {
    index: u32,
    penalty: f32,
    bias: f32,
}

pub struct Sampler {
    /// The specs, and then the masks.
    rules: Mailbox,
    changes: Mailbox,
    /// A pick for each row, and then the rows' alternatives.
    picks: Mailbox,
    /// The logits as they are masked and weighed. Log probabilities need the originals.
    scores: Region,
    /// Of the last sampling.
    specs: Vec<Spec>,
}

impl Sampler {
    pub fn new(context: &Arc<Context>, addresses: &Addresses, rows: usize, vocabulary: usize) -> Result<Self> {
        let mailbox = |bytes| Mailbox::new(context, addresses, bytes);
        Ok(Self {
            rules: mailbox(Lists::room(&[rows * size_of::<Spec>(), rows * vocabulary.div_ceil(32) * 4]))?,
            changes: mailbox(ADJUSTMENTS_AT_ONCE.min(rows * vocabulary) * size_of::<Change>())?,
            picks: mailbox(rows * (1 + MAX_ALTERNATIVES) * size_of::<Pick>())?,
            scores: addresses.take_whole(context, rows * vocabulary.next_multiple_of(VECTOR) * 4)?,
            specs: Vec::new(),
        })
    }

    pub fn mapped_bytes(&self) -> usize {
        [self.rules.region(), self.changes.region(), self.picks.region(), &self.scores]
            .map(Region::mapped_bytes)
            .iter()
            .sum()
    }

    /// The next step may take its tokens from here.
    pub fn picks_address(&self) -> Address {
        self.picks.region().start()
    }

    /// Returns how many alternatives they ask for in all.
    fn note(&mut self, specs: &[SampleSpec<'_>], vocabulary: usize) -> usize {
        let (mut masks, mut all_alternatives) = (0.., 0);
        self.specs.clear();
        for spec in specs {
            let alternatives = spec.logprobs.map(|count| count.min(vocabulary).min(MAX_ALTERNATIVES));
            self.specs.push(Spec {
                inverse_temperature: spec.inverse_temperature().map_or(0.0, |factor| factor.max(f32::MIN_POSITIVE)),
                min_p: spec.min_p,
                top_p: spec.top_p,
                draw: spec.draw as f32,
                top_k: spec.top_k.min(vocabulary) as i32,
                mask: spec.mask.and_then(|_| masks.next()).unwrap_or(-1),
                alternatives: alternatives.map_or(-1, |count| count as i32),
                first_alternative: all_alternatives as i32,
            });
            all_alternatives += alternatives.unwrap_or_default();
        }
        all_alternatives
    }

    fn adjust(&mut self, cuda: &Cuda, specs: &[SampleSpec<'_>], stride: usize) -> Result<()> {
        let mut all = Vec::new();
        for (spec, first) in specs.iter().zip((0..).step_by(stride)) {
            let change =
                |&Adjustment { token, penalty, bias }: &Adjustment| Change { index: first + token, penalty, bias };
            all.extend(spec.adjustments.iter().map(change));
        }
        for changes in all.chunks(ADJUSTMENTS_AT_ONCE) {
            let (list, (blocks, threads)) = (Lists::open(&mut self.changes)?.add(changes), spread(changes.len()));
            self.changes.send(&cuda.kernels.receive, size_of_val(changes))?;
            launch!(cuda.kernels.adjust_scores, [blocks, 1], threads; list.address, list.length, self.scores.start())?;
        }
        Ok(())
    }

    pub fn sample(&mut self, cuda: &Cuda, logits: &Buffer, scale: f32, specs: &[SampleSpec<'_>]) -> Result<()> {
        let (rows, vocabulary, stride, kernels) = (specs.len(), logits.width, logits.stride(), &cuda.kernels);
        let alternatives = self.note(specs, vocabulary);
        let mut lists = Lists::open(&mut self.rules)?;
        let (rules, masks) = (lists.add(&self.specs).address, lists.add::<u32>(&[]).address);
        specs.iter().filter_map(|spec| spec.mask).for_each(|mask| lists.extend(&mask[..vocabulary.div_ceil(32)]));
        let used = lists.used;
        self.rules.send(&kernels.receive, used)?;

        let (logits, scores, picks) = (logits.address(Precision::Full), self.scores.start(), self.picks_address());
        let (blocks, threads) = spread(stride);
        launch!(kernels.mask_logits, [blocks, rows], threads; logits, stride, vocabulary, scale, rules, masks, scores)?;
        self.adjust(cuda, specs, stride)?;

        let threads = stride.div_ceil(TOKENS_PER_THREAD).next_multiple_of(WARP).min(MAX_THREADS);
        let choose =
            |operation, fast, plain| if cuda.plain.contains(&operation) { (plain, 1) } else { (fast, threads) };
        let (kernel, threads) = choose(Operation::Pick, &kernels.pick, &kernels.plain_pick);
        launch!(kernel, [rows, 1], threads; scores, stride, rules, picks)?;
        if specs.iter().any(|spec| spec.logprobs.is_some()) {
            let (kernel, threads) = choose(Operation::Logprobs, &kernels.logprobs, &kernels.plain_logprobs);
            let after_picks = picks + (rows * size_of::<Pick>()) as u64;
            launch!(kernel, [rows, 1], threads; logits, stride, vocabulary, scale, rules, picks, after_picks)?;
        }
        self.picks.fetch((rows + alternatives) * size_of::<Pick>())
    }

    pub fn picks(&mut self) -> Result<Vec<Option<Sample>>> {
        let (picks, alternatives) = bytemuck::cast_slice::<_, Pick>(self.picks.open()?).split_at(self.specs.len());
        let sample = |(pick, spec): (&Pick, &Spec)| {
            let logprobs = usize::try_from(spec.alternatives).ok().map(|count| {
                let top = alternatives[spec.first_alternative as usize..][..count].iter();
                Logprobs { chosen: pick.logprob, top: top.map(|it| (it.token as u32, it.logprob)).collect() }
            });
            Some(Sample { token: pick.token.try_into().ok()?, logprobs })
        };
        Ok(picks.iter().zip(&self.specs).map(sample).collect())
    }
}
