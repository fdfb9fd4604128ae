//! From a worker's tokens to the parts of a reply. Whatever is delivered as finished has been
//! validated against its schema.

mod text;

use std::sync::Arc;

use hyper::StatusCode;
use rouse_api::rpc::{Finish, GeneratedToken};

use crate::dialect::{Parser, Piece, Rules};
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::request::Job;
use text::{StopStrings, Utf8};

/// What one token adds to the reply.
pub struct Delta {
    pub pieces: Vec<Piece>,
    pub logprobs: Option<Logprobs>,
    pub end: Option<End>,
}

pub struct Logprobs {
    pub chosen: ScoredToken,
    pub alternatives: Vec<ScoredToken>,
}

pub struct ScoredToken {
    pub name: String,
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Clone, Copy)]
pub struct End {
    pub finish_reason: &'static str,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

pub struct Output {
    frontend: Arc<Frontend>,
    rules: Rules,
    parser: Option<Box<dyn Parser>>,
    utf8: Utf8,
    stops: StopStrings,
    drops_first_space: bool,
    has_logprobs: bool,
    names_tokens_by_id: bool,
    /// The latest call's tool.
    tool: Option<String>,
    /// The latest call's arguments, or the answer if it has a schema.
    json: String,
    totals: End,
}

fn invalid_output(what: &str, cause: &str) -> ApiError {
    let message = format!(
        "the model wrote {what} that does not fit its schema: {cause}; try again with another seed or temperature, or simplify the schema"
    );
    ApiError::new(StatusCode::BAD_GATEWAY, "invalid_model_output", message)
}

impl Output {
    pub fn new(job: &Job) -> Self {
        Self {
            frontend: job.frontend.clone(),
            rules: job.rules.clone(),
            parser: job.dialect.map(|dialect| dialect.parser(&job.rules)),
            utf8: Utf8::default(),
            stops: StopStrings::new(job.stop.clone()),
            drops_first_space: job.drops_first_space,
            has_logprobs: job.request.logprobs.is_some(),
            names_tokens_by_id: job.names_tokens_by_id,
            tool: None,
            json: String::new(),
            totals: End {
                finish_reason: "",
                prompt_tokens: job.request.prompt.len(),
                cached_tokens: 0,
                completion_tokens: 0,
            },
        }
    }

    pub fn push(&mut self, token: &GeneratedToken) -> Result<Delta, ApiError> {
        let finish = token.finish();
        if self.totals.completion_tokens == 0 {
            self.totals.cached_tokens = token.cached_tokens as usize;
        }
        self.totals.completion_tokens += 1;

        let parsed = self.parse(token);
        let mut pieces = self.check(parsed)?;
        let finish_reason = match finish {
            Finish::None if !self.stops.stopped => None,
            Finish::Length if !self.stops.stopped => Some("length"),
            _ if self.tool.is_some() => Some("tool_calls"),
            _ => Some("stop"),
        };
        if finish_reason.is_some() {
            pieces.push(Piece::Text(self.stops.flush()));
        }
        if let (Some(answer), Finish::Stop, None) = (&self.rules.answer, finish, &self.tool) {
            answer.validate(&self.json).map_err(|cause| invalid_output("an answer", &cause))?;
        }
        pieces.retain(|piece| !matches!(piece, Piece::Text(text) if text.is_empty()));
        let logprobs = self.has_logprobs.then(|| Logprobs {
            chosen: self.score(token.token, token.logprob),
            alternatives: token.alternatives.iter().map(|other| self.score(other.token, other.logprob)).collect(),
        });
        Ok(Delta { pieces, logprobs, end: finish_reason.map(|finish_reason| End { finish_reason, ..self.totals }) })
    }

    fn parse(&mut self, token: &GeneratedToken) -> Vec<Piece> {
        let mut bytes = &self.frontend.vocabulary.tokens()[token.token as usize][..];
        if token.finish() == Finish::Stop {
            bytes = &[];
        } else if !bytes.is_empty() && std::mem::take(&mut self.drops_first_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let text = self.utf8.push(bytes);
        let Some(parser) = &mut self.parser else { return vec![Piece::Text(text)] };
        let mut pieces = Vec::new();
        parser.push(&text, &mut pieces);
        if token.finish() != Finish::None {
            parser.finish(&mut pieces);
        }
        pieces
    }

    /// Stop strings apply to text alone: inside a call they would leave it broken.
    fn check(&mut self, parsed: Vec<Piece>) -> Result<Vec<Piece>, ApiError> {
        let mut pieces = Vec::new();
        for piece in parsed {
            match &piece {
                _ if self.stops.stopped => break,
                Piece::Text(text) => {
                    self.json.extend(self.rules.answer.as_ref().map(|_| text.as_str()));
                    pieces.push(Piece::Text(self.stops.push(text)));
                    continue;
                }
                Piece::CallStart { name } => {
                    (self.tool, self.json) = (Some(name.clone()), String::new());
                    pieces.push(Piece::Text(self.stops.flush()));
                }
                Piece::Arguments(text) => self.json += text,
                Piece::CallEnd => {
                    let tool = self.rules.tools.iter().find(|tool| Some(&tool.name) == self.tool.as_ref());
                    let tool = tool.expect("a parser begins calls only to the tools of its rules");
                    tool.parameters
                        .validate(&self.json)
                        .map_err(|cause| invalid_output(&format!("a call to `{}`", tool.name), &cause))?;
                }
            }
            pieces.push(piece);
        }
        Ok(pieces)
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
