//! One request inside the engine: its tokens so far, how the next is picked, and where it goes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rouse_api::rpc::{Alternative, Finish, GenerateRequest, GeneratedToken, Sampling};
use rouse_backend::{Adjustment, Sample, SampleSpec};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tonic::Status;

use crate::guide::Guide;
use crate::meter::Meter;

pub type Reply = Result<GeneratedToken, Status>;

pub struct Sequence {
    pub tenant: String,
    /// The prompt, then the output.
    pub tokens: Vec<u32>,
    /// Prompt tokens that the prefix cache held when the request was first admitted.
    pub cached_tokens: Option<usize>,
    prompt_length: usize,
    max_length: usize,
    sampling: Sampling,
    logprobs: Option<usize>,
    ignore_eos: bool,
    guide: Option<Guide>,
    max_wait: Option<Duration>,
    waited: Duration,
    stalled_since: Option<Instant>,
    replies: mpsc::Sender<Reply>,
    _admission: OwnedSemaphorePermit,
}

impl Sequence {
    pub fn new(
        request: GenerateRequest,
        max_context: usize,
        guide: Option<Guide>,
        admission: OwnedSemaphorePermit,
    ) -> (Self, mpsc::Receiver<Reply>) {
        let prompt_length = request.prompt.len();
        let max_length = max_context.min(prompt_length + request.max_tokens as usize);
        // Room for every token and an error, so the engine never waits for a slow client. The
        // channel allocates only what it holds.
        let (replies, receiver) = mpsc::channel(max_length - prompt_length + 1);
        let sequence = Self {
            tenant: request.tenant,
            tokens: [request.prompt, request.generated].concat(),
            cached_tokens: None,
            prompt_length,
            max_length,
            sampling: request.sampling.unwrap_or_else(Sampling::neutral),
            logprobs: request.logprobs.map(|count| count as usize),
            ignore_eos: request.ignore_eos,
            guide,
            max_wait: (request.max_wait_ms > 0).then(|| Duration::from_millis(request.max_wait_ms)),
            waited: Duration::from_millis(request.waited_ms),
            stalled_since: None,
            replies,
            _admission: admission,
        };
        (sequence, receiver)
    }

    /// Whether the next token will end it, whatever that is.
    pub fn is_before_last(&self) -> bool {
        self.tokens.len() + 1 >= self.max_length
    }

    /// Whether it has been given up, or its grammar has failed it.
    pub fn has_ended(&mut self) -> bool {
        let refreshed = self.guide.as_mut().map_or(Ok(()), Guide::refresh);
        refreshed.map_err(|status| self.fail(status)).is_err() || self.replies.is_closed()
    }

    /// Whether another pass over its last token would be in vain, for want of a mask.
    pub fn awaits_guide(&self) -> bool {
        self.guide.as_ref().is_some_and(Guide::is_late)
    }

    /// Returns whether the next token can be picked now.
    pub fn prepare_pick(&mut self) -> bool {
        self.guide.as_mut().is_none_or(|guide| guide.prepare(&self.tokens[self.prompt_length..]))
    }

    /// Ends a waiting request that has been given up, or has been stalled for longer than it may be.
    pub fn keeps_waiting(&mut self, is_stalled: bool, is_draining: bool, now: Instant) -> bool {
        self.stalled_since = is_stalled.then(|| self.stalled_since.unwrap_or(now));
        let status = match self.stalled_since {
            Some(_) if is_draining => Status::unavailable("the model is leaving this worker"),
            Some(since) if self.max_wait.is_some_and(|limit| now - since + self.waited >= limit) => {
                Status::deadline_exceeded(format!(
                    "has no room for the KV of {} tokens beside its neighbours",
                    self.tokens.len()
                ))
            }
            _ => return !self.has_ended(),
        };
        self.fail(status);
        false
    }

    pub fn fail(&self, status: Status) {
        self.replies.try_send(Err(status)).ok();
    }

    /// How to pick the next token, once that has been prepared.
    pub fn sample_spec(&self) -> SampleSpec<'_> {
        SampleSpec {
            adjustments: self.adjustments(),
            mask: self.guide.as_ref().map(|guide| guide.mask().expect("the pick has been prepared")),
            temperature: self.sampling.temperature,
            min_p: self.sampling.min_p,
            top_k: self.sampling.top_k as usize,
            top_p: self.sampling.top_p,
            draw: draw(self.sampling.seed, self.tokens.len()),
            logprobs: self.logprobs,
        }
    }

    /// Repetition counts the prompt too; presence and frequency count only the output.
    fn adjustments(&self) -> Vec<Adjustment> {
        let Sampling { presence_penalty, frequency_penalty, repetition_penalty, .. } = self.sampling;
        let neutral = |token: u32| Adjustment { token, penalty: 1.0, bias: 0.0 };
        let mut all = BTreeMap::new();
        if presence_penalty != 0.0 || frequency_penalty != 0.0 {
            for &token in &self.tokens[self.prompt_length..] {
                all.entry(token).or_insert(Adjustment { bias: -presence_penalty, ..neutral(token) }).bias -=
                    frequency_penalty;
            }
        }
        if repetition_penalty != 1.0 {
            for &token in &self.tokens {
                all.entry(token).or_insert(neutral(token)).penalty = repetition_penalty;
            }
        }
        for (&token, bias) in &self.sampling.logit_bias {
            all.entry(token).or_insert(neutral(token)).bias += bias;
        }
        all.into_values().collect()
    }

    /// Takes the next token and sends it on. Returns whether the sequence goes on.
    pub fn advance(&mut self, sample: Option<Sample>, end_tokens: &[u32], meter: &mut Meter) -> bool {
        let reply = self.accept(sample, end_tokens);
        let goes_on = reply.as_ref().is_ok_and(|reply| reply.finish() == Finish::None);
        if !goes_on {
            let computed = self.prompt_length.saturating_sub(self.cached_tokens.unwrap_or_default());
            meter.request(computed, self.tokens.len() - self.prompt_length);
        }
        self.replies.try_send(reply).is_ok() && goes_on
    }

    fn accept(&mut self, sample: Option<Sample>, end_tokens: &[u32]) -> Reply {
        let Sample { token, logprobs } = sample.ok_or_else(|| match self.guide {
            Some(_) => {
                Status::invalid_argument("no token can continue the output within its schema; loosen the schema")
            }
            None => Status::internal("the model's logits are not numbers; check that its weights are intact"),
        })?;
        self.tokens.push(token);
        self.waited = Duration::ZERO;
        let grammar_cost = self.guide.as_mut().and_then(Guide::take_cost);
        // A grammar allows an end token only at its end, and nothing can follow that.
        let finish = if end_tokens.contains(&token) && (!self.ignore_eos || self.guide.is_some()) {
            Finish::Stop
        } else if self.tokens.len() >= self.max_length {
            Finish::Length
        } else {
            self.guide.iter_mut().for_each(|guide| guide.look_ahead(&self.tokens[self.prompt_length..]));
            Finish::None
        };
        let (logprob, top) = logprobs.map(|logprobs| (logprobs.chosen, logprobs.top)).unwrap_or_default();
        Ok(GeneratedToken {
            token,
            finish: finish.into(),
            cached_tokens: self.cached_tokens.unwrap_or_default().min(self.prompt_length) as u32,
            logprob,
            grammar_cost,
            alternatives: top.into_iter().map(|(token, logprob)| Alternative { token, logprob }).collect(),
        })
    }
}

/// A uniform number in `[0, 1)` that depends on nothing but its arguments, so a stream can go on
/// from any position on any worker.
fn draw(seed: u64, position: usize) -> f64 {
    let hash = blake3::hash([seed, position as u64].map(u64::to_le_bytes).as_flattened());
    let bits = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
    (bits >> 11) as f64 / (1u64 << 53) as f64
}
