//! One request inside the engine: its tokens so far, how the next is picked, and where it goes.

use std::time::{Duration, Instant};

use rouse_api::TRIAL_TOKENS;
use rouse_api::rpc::{Alternative, Finish, GenerateRequest, GeneratedToken, Pooling, Sampling};
use rouse_backend::{Sample, SampleSpec};
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, mpsc};
use tonic::Status;

use crate::adapters::Adapter;
use crate::draft::{Drafter, Guess, MAX_DRAFT, Text};
use crate::guide::Guide;
use crate::meter::Meter;
use crate::sampling;
use crate::sequel::Sequel;

pub type Reply = Result<GeneratedToken, Status>;

pub struct Sequence {
    pub tenant: String,
    /// Those of the same scope share their prefixes: it stands for a tenant and an adapter.
    pub scope: String,
    pub adapter: Option<Adapter>,
    /// Whether it may not start, for want of room for that.
    pub awaits_adapter: bool,
    /// The prompt, then the output.
    pub tokens: Vec<u32>,
    /// Prompt tokens that the prefix cache held when the request was first admitted.
    pub cached_tokens: Option<usize>,
    /// Tokens that the next step takes after the last, in case they are picked.
    pub draft: Vec<u32>,
    /// Those of the draft, and perhaps one more, which was not worth a row.
    guesses: Vec<Guess>,
    speculates: bool,
    pub max_prefill_chunk: Option<usize>,
    pub pooling: Pooling,
    prompt_length: usize,
    max_length: usize,
    sampling: Sampling,
    logprobs: Option<usize>,
    ignore_eos: bool,
    guide: Option<Guide>,
    sequel: Option<Sequel>,
    max_wait: Option<Duration>,
    waited: Duration,
    stalled_since: Option<Instant>,
    /// Up to that length it runs alone.
    trial: Option<(usize, OwnedMutexGuard<()>)>,
    replies: mpsc::Sender<Reply>,
    _admission: OwnedSemaphorePermit,
}

impl Sequence {
    pub fn new(
        request: GenerateRequest,
        adapter: Option<Adapter>,
        max_context: usize,
        guide: Option<Guide>,
        sequel: Option<Sequel>,
        admission: OwnedSemaphorePermit,
    ) -> (Self, mpsc::Receiver<Reply>) {
        let prompt_length = request.prompt.len();
        let max_length = max_context.min(prompt_length + request.max_tokens as usize);
        // Room for every token and an error, so the engine never waits for a slow client. The
        // channel allocates only what it holds.
        let (replies, receiver) = mpsc::channel(max_length - prompt_length + 1);
        let sequence = Self {
            pooling: request.pooling(),
            scope: format!("{} {}", request.adapter, request.tenant),
            tenant: request.tenant,
            awaits_adapter: adapter.is_some(),
            adapter,
            tokens: [request.prompt, request.generated].concat(),
            cached_tokens: None,
            draft: Vec::new(),
            guesses: Vec::new(),
            speculates: request.speculates,
            max_prefill_chunk: request.max_prefill_chunk.map(|tokens| tokens.max(1) as usize),
            prompt_length,
            max_length,
            sampling: request.sampling.unwrap_or_else(Sampling::neutral),
            logprobs: request.logprobs.map(|count| count as usize),
            ignore_eos: request.ignore_eos,
            guide,
            sequel,
            max_wait: (request.max_wait_ms > 0).then(|| Duration::from_millis(request.max_wait_ms)),
            waited: Duration::from_millis(request.waited_ms),
            stalled_since: None,
            trial: None,
            replies,
            _admission: admission,
        };
        (sequence, receiver)
    }

    pub fn begin_trial(&mut self, turn: OwnedMutexGuard<()>) {
        self.trial = Some((self.tokens.len() + TRIAL_TOKENS, turn));
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// How soon another is expected to go on from it, now that it has ended.
    pub fn sequel_within(&self) -> Option<Duration> {
        self.sequel.as_ref()?.within(&self.tokens[self.prompt_length..])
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
        let is_stalled = is_stalled || self.awaits_adapter;
        self.stalled_since = is_stalled.then(|| self.stalled_since.unwrap_or(now));
        let status = match self.stalled_since {
            Some(_) if is_draining => Status::unavailable("the model is leaving this worker"),
            Some(since) if self.max_wait.is_some_and(|limit| now - since + self.waited >= limit) => {
                let kv = format!("the KV of {} tokens", self.tokens.len());
                let lacking = if self.awaits_adapter { "its adapter" } else { &kv };
                Status::deadline_exceeded(format!("has no room for {lacking} beside its neighbours"))
            }
            _ => return !self.has_ended(),
        };
        self.fail(status);
        false
    }

    pub fn fail(&self, status: Status) {
        self.replies.try_send(Err(status)).ok();
    }

    pub fn end_with(self, embedding: Result<Vec<f32>, Status>) {
        let reply = |embedding| GeneratedToken { embedding, finish: Finish::Stop.into(), ..GeneratedToken::default() };
        self.replies.try_send(embedding.map(reply)).ok();
    }

    /// Whether its draft may grow. The mask for that is then ready.
    pub fn can_guess(&mut self) -> bool {
        let drafted = self.draft.len();
        self.speculates
            && drafted < MAX_DRAFT
            && self.tokens.len() + drafted + 1 < self.max_length
            && self.prepare_pick()
    }

    /// Guesses at the token after the draft, and returns its chance.
    pub fn guess(&mut self, drafter: &Drafter) -> Option<f32> {
        self.guesses.get(self.draft.len()).map(|guess| guess.chance).or_else(|| self.guess_anew(drafter, None))
    }

    /// The same, knowing what a draft model has `proposed`.
    pub fn guess_anew(&mut self, drafter: &Drafter, proposed: Option<u32>) -> Option<f32> {
        let drafted = self.draft.len();
        self.guesses.truncate(drafted);
        if self.can_guess() {
            let mask = self.guide.as_ref().map(|guide| guide.mask(drafted));
            let text = Text {
                tenant: &self.tenant,
                tokens: &self.tokens,
                prompt_length: self.prompt_length,
                draft: &self.draft,
            };
            self.guesses.extend(drafter.guess(&text, mask, proposed));
        }
        self.guesses.get(drafted).map(|guess| guess.chance)
    }

    /// Adds the last guess to the draft, if the grammar lets it.
    pub fn extend_draft(&mut self) -> bool {
        let token = self.guesses[self.draft.len()].token;
        let is_taken = self.guide.as_mut().is_none_or(|guide| guide.extend(token));
        self.draft.extend(is_taken.then_some(token));
        is_taken
    }

    /// How to pick the token after this many of the draft's, once that has been prepared.
    pub fn sample_spec(&self, drafted: usize) -> SampleSpec<'_> {
        let (prompt, output) = self.tokens.split_at(self.prompt_length);
        SampleSpec {
            mask: self.guide.as_ref().map(|guide| guide.mask(drafted)),
            logprobs: self.logprobs,
            ..sampling::spec(&self.sampling, prompt, [output, &self.draft[..drafted]])
        }
    }

    /// Takes a step's picks for as long as the draft has foreseen them, and sends them on. Returns how many it took, and
    /// whether the sequence goes on.
    pub fn advance(
        &mut self,
        picks: &mut [Option<Sample>],
        end_tokens: &[u32],
        meter: &mut Meter,
        drafter: &mut Drafter,
    ) -> (usize, bool) {
        let (draft, guesses) = (std::mem::take(&mut self.draft), std::mem::take(&mut self.guesses));
        for (row, pick) in picks.iter_mut().enumerate() {
            let drafted_tokens = if row == 0 { draft.len() as u32 } else { 0 };
            let reply = self.accept(pick.take(), end_tokens);
            let reply = reply.map(|reply| GeneratedToken { drafted_tokens, follows_draft: row > 0, ..reply });
            let (picked, goes_on) =
                reply.as_ref().map_or((None, false), |it| (Some(it.token), it.finish() == Finish::None));
            guesses
                .get(row)
                .zip(picked)
                .into_iter()
                .for_each(|(guess, picked)| drafter.learn(&self.tenant, guess, picked));
            if !goes_on {
                let computed = self.prompt_length.saturating_sub(self.cached_tokens.unwrap_or_default());
                meter.request(computed, self.tokens.len() - self.prompt_length);
                if self.speculates {
                    drafter.remember(&self.tenant, &self.tokens, self.prompt_length);
                }
            }
            if self.replies.try_send(reply).is_err() || !goes_on {
                return (row + 1, false);
            }
            if draft.get(row).copied() != picked {
                self.guide.iter_mut().for_each(|guide| guide.look_ahead(&self.tokens[self.prompt_length..]));
                return (row + 1, true);
            }
        }
        unreachable!("there is a pick after the draft's last token")
    }

    fn accept(&mut self, sample: Option<Sample>, end_tokens: &[u32]) -> Reply {
        let Sample { token, logprobs } = sample.ok_or_else(|| match self.guide {
            Some(_) => {
                Status::invalid_argument("no token can continue the output within its schema; loosen the schema")
            }
            None => Status::internal("the model's logits are not numbers; check that its weights are intact"),
        })?;
        self.tokens.push(token);
        self.trial.take_if(|(end, _)| self.tokens.len() >= *end);
        self.waited = Duration::ZERO;
        let grammar_cost = self.guide.as_mut().and_then(Guide::take_cost);
        // A grammar allows an end token only at its end, and nothing can follow that.
        let finish = if end_tokens.contains(&token) && (!self.ignore_eos || self.guide.is_some()) {
            Finish::Stop
        } else if self.tokens.len() >= self.max_length {
            Finish::Length
        } else {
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
            ..GeneratedToken::default()
        })
    }
}
