//! From a worker's tokens to the parts of a reply. Whatever is delivered as finished has been
//! validated against its schema.
//!
//! A call or answer that the masks cannot keep valid is held back until it has been validated. So if it is not, the
//! output can go back to where it began, and the client sees nothing of it.

mod text;

use std::sync::Arc;

use hyper::StatusCode;
use rouse_api::rpc::{Finish, GeneratedToken};

use crate::dialect::{Parser, Piece, Syntax};
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::request::Job;
use crate::schema::Schema;
use text::{StopStrings, Utf8};

/// A call or answer is sampled this often in all, before the request fails.
const MAX_ATTEMPTS: u32 = 3;

/// What one token adds to the reply.
#[derive(Clone, Default)]
pub struct Delta {
    pub pieces: Vec<Piece>,
    pub logprobs: Vec<Logprobs>,
    /// For each call or answer that has been found valid, whether that was at its first attempt.
    pub validated: Vec<bool>,
    /// The totals with this token, without a reason.
    pub so_far: End,
    pub end: Option<End>,
    /// The one that is the reason for `end`.
    pub stop_string: Option<String>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every step is the large one")]
pub enum Step {
    Delta(Delta),
    /// Only this many tokens stand, and the rest is to be sampled anew.
    Again {
        kept: usize,
        attempt: u32,
    },
}

#[derive(Clone)]
pub struct Logprobs {
    pub chosen: ScoredToken,
    pub alternatives: Vec<ScoredToken>,
}

#[derive(Clone)]
pub struct ScoredToken {
    pub name: String,
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Clone, Copy, Default)]
pub struct End {
    pub finish_reason: &'static str,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub drafted_tokens: usize,
    /// Each has saved a step.
    pub accepted_tokens: usize,
    /// Of its least likely token, if the worker was asked.
    pub least_logprob: f32,
    /// The replica that has its KV.
    pub placement: u64,
}

impl End {
    pub fn has_calls(&self) -> bool {
        self.finish_reason == "tool_calls"
    }

    /// With the tokens of what came before it in the same reply.
    pub fn after(self, earlier: Self) -> Self {
        Self {
            prompt_tokens: self.prompt_tokens + earlier.prompt_tokens,
            cached_tokens: self.cached_tokens + earlier.cached_tokens,
            completion_tokens: self.completion_tokens + earlier.completion_tokens,
            drafted_tokens: self.drafted_tokens + earlier.drafted_tokens,
            accepted_tokens: self.accepted_tokens + earlier.accepted_tokens,
            ..self
        }
    }
}

/// The call or answer that is being written.
#[derive(Clone)]
struct Open {
    /// As an error calls it.
    what: String,
    schema: Arc<Schema>,
    is_held: bool,
    json: String,
}

#[derive(Clone)]
pub struct Output {
    frontend: Arc<Frontend>,
    syntax: Arc<Syntax>,
    parser: Parser,
    utf8: Utf8,
    stops: StopStrings,
    drops_first_space: bool,
    has_logprobs: bool,
    names_tokens_by_id: bool,
    has_called: bool,
    open: Option<Open>,
    held: Delta,
    /// As it was just after what is held back began.
    restart: Option<Arc<Output>>,
    attempt: u32,
    totals: End,
}

impl Output {
    pub fn new(job: &Job) -> Self {
        Self {
            frontend: job.frontend.clone(),
            syntax: job.syntax.clone(),
            parser: Parser::new(job.syntax.clone()),
            utf8: Utf8::default(),
            stops: StopStrings::new(job.stop.clone()),
            drops_first_space: job.drops_first_space,
            has_logprobs: job.request.logprobs.is_some(),
            names_tokens_by_id: job.names_tokens_by_id,
            has_called: false,
            open: None,
            held: Delta::default(),
            restart: None,
            attempt: 1,
            totals: End { prompt_tokens: job.request.prompt.len(), ..End::default() },
        }
    }

    pub fn totals(&self) -> End {
        self.totals
    }

    /// As [`Self::push`], but off the threads that do I/O if the token could end in a slow validation.
    pub async fn advance(
        mut self: Box<Self>,
        token: GeneratedToken,
        placement: u64,
    ) -> Result<(Result<Step, ApiError>, Box<Self>), ApiError> {
        let may_be_slow = self.open.as_ref().is_some_and(|open| open.schema.may_be_slow);
        let push = move || Ok((self.push(&token, placement), self));
        if may_be_slow { Box::pin(crate::blocking(push)).await } else { push() }
    }

    pub fn push(&mut self, token: &GeneratedToken, placement: u64) -> Result<Step, ApiError> {
        let finish = token.finish();
        (self.totals.least_logprob, self.totals.placement) = (self.totals.least_logprob.min(token.logprob), placement);
        if self.totals.completion_tokens == 0 {
            self.totals.cached_tokens = token.cached_tokens as usize;
        }
        self.totals.cached_tokens = token.late_cached_tokens.map_or(self.totals.cached_tokens, |count| count as usize);
        self.totals.completion_tokens += 1;
        self.totals.drafted_tokens += token.drafted_tokens as usize;
        self.totals.accepted_tokens += usize::from(token.follows_draft);
        if self.has_logprobs {
            let alternatives = token.alternatives.iter().map(|other| self.score(other.token, other.logprob)).collect();
            self.held.logprobs.push(Logprobs { chosen: self.score(token.token, token.logprob), alternatives });
        }
        let taken = self.parse(token).into_iter().try_for_each(|piece| self.take(piece));
        if let Err(complaint) = taken.and_then(|()| if finish == Finish::Stop { self.close() } else { Ok(()) }) {
            return self.go_back(&complaint);
        }

        let finish_reason = match finish {
            Finish::None if self.stops.met.is_none() => None,
            Finish::Length if self.stops.met.is_none() => Some("length"),
            _ if self.has_called => Some("tool_calls"),
            _ => Some("stop"),
        };
        if let Some(finish_reason) = finish_reason {
            self.held.pieces.push(Piece::Text(self.stops.flush()));
            self.held.end = Some(End { finish_reason, ..self.totals });
            self.held.stop_string = self.stops.met.clone();
        } else if self.open.as_ref().is_some_and(|open| open.is_held) {
            self.restart = self.restart.take().or_else(|| Some(Arc::new(self.clone())));
            return Ok(Step::Delta(Delta { so_far: self.totals, ..Delta::default() }));
        }
        self.held.pieces.retain(|piece| !matches!(piece, Piece::Text(text) if text.is_empty()));
        Ok(Step::Delta(Delta { so_far: self.totals, ..std::mem::take(&mut self.held) }))
    }

    fn go_back(&mut self, complaint: &str) -> Result<Step, ApiError> {
        let attempt = self.attempt + 1;
        let Some(restart) = self.restart.take().filter(|_| attempt <= MAX_ATTEMPTS) else {
            let tries = if self.attempt > 1 { format!(", {} times", self.attempt) } else { String::new() };
            let message = format!(
                "the model wrote {complaint}{tries}; try again with another seed or temperature, or simplify the schema"
            );
            return Err(ApiError::new(StatusCode::BAD_GATEWAY, "invalid_model_output", message));
        };
        *self = Self { attempt, restart: Some(restart.clone()), ..Self::clone(&restart) };
        Ok(Step::Again { kept: self.totals.completion_tokens, attempt })
    }

    fn parse(&mut self, token: &GeneratedToken) -> Vec<Piece> {
        let vocabulary = &self.frontend.vocabulary;
        let mut bytes = &vocabulary.tokens()[token.token as usize][..];
        let is_mute = vocabulary.is_special_marker(token.token)
            && self.open.is_none()
            && !self.syntax.reads(&String::from_utf8_lossy(bytes));
        if token.finish() == Finish::Stop || is_mute {
            bytes = &[];
        } else if !bytes.is_empty() && std::mem::take(&mut self.drops_first_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let mut pieces = Vec::new();
        self.parser.push(&self.utf8.push(bytes), &mut pieces);
        if token.finish() != Finish::None {
            self.parser.finish(&mut pieces);
        }
        pieces
    }

    /// Stop strings apply to text alone: inside a call they would leave it broken.
    fn take(&mut self, mut piece: Piece) -> Result<(), String> {
        let rules = &self.syntax.rules;
        match &mut piece {
            _ if self.stops.met.is_some() => return Ok(()),
            Piece::Reasoning(_) => {}
            Piece::Text(text) => {
                if let Some(schema) = rules.answer.as_ref().and_then(|answer| answer.schema.as_ref()) {
                    let begin = || Open {
                        what: "an answer".into(),
                        schema: schema.clone(),
                        is_held: schema.has_gaps,
                        json: String::new(),
                    };
                    self.open.get_or_insert_with(begin).json += text;
                }
                *text = self.stops.push(text);
            }
            Piece::CallStart { name } => {
                let tool =
                    rules.tools.iter().find(|tool| tool.name == *name).expect("a parser knows only the rules' tools");
                let (what, schema) = (format!("a call to `{name}`"), tool.parameters.clone());
                self.open = Some(Open { what, schema, is_held: self.syntax.has_gaps(tool), json: String::new() });
                self.has_called = true;
                self.held.pieces.push(Piece::Text(self.stops.flush()));
            }
            Piece::Arguments(text) => self.open.iter_mut().for_each(|open| open.json += text),
            Piece::CallEnd => self.close()?,
        }
        self.held.pieces.push(piece);
        Ok(())
    }

    fn close(&mut self) -> Result<(), String> {
        let Some(Open { what, schema, json, .. }) = self.open.take() else { return Ok(()) };
        schema.validate(&json).map_err(|cause| format!("{what} that does not fit its schema: {cause}"))?;
        self.held.validated.push(self.attempt == 1);
        (self.restart, self.attempt) = (None, 1);
        Ok(())
    }

    fn score(&self, token: u32, logprob: f32) -> ScoredToken {
        let bytes = self.frontend.vocabulary.tokens()[token as usize].clone();
        let name = match &bytes[..] {
            _ if self.names_tokens_by_id => format!("token_id:{token}"),
            [] => self.frontend.tokenizer.spelling(token),
            bytes => String::from_utf8_lossy(bytes).into_owned(),
        };
        // JSON has no infinity, and this is OpenAI's stand-in for it.
        ScoredToken { name, bytes, logprob: logprob.max(-9999.0) }
    }
}
