//! vLLM's HTTP API, on a Unix socket: tokens in and tokens out.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rouse_api::error_chain;
use rouse_api::rpc::{Alternative, GenerateRequest, GeneratedToken};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(30);
/// Sleeping and waking copy all the weights.
const COPY_TIMEOUT: Duration = Duration::from_secs(600);
/// The first event repeats the prompt.
const MAX_EVENT_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Client(reqwest::Client);

pub enum Fault {
    /// It has found something wrong with the request.
    Refused(String),
    /// Its own words are left out of this, since they may quote the request.
    Broken(String),
}

/// What holds the tokens of one call.
pub enum Constraint {
    None,
    Grammar(String),
    /// These two are for one token.
    OneOf(Vec<u32>),
    NoneOf(Vec<u32>),
}

pub enum Event {
    Token(GeneratedToken),
    /// It comes last.
    CachedTokens(u32),
}

pub type Events = BoxStream<'static, Result<Event, Fault>>;

#[derive(Deserialize)]
struct Chunk {
    #[serde(default)]
    choices: Vec<Choice>,
    #[serde(default)]
    usage: Value,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    token_ids: Vec<u32>,
    logprobs: Option<Logprobs>,
}

#[derive(Deserialize)]
struct Logprobs {
    token_logprobs: Vec<f32>,
    /// By names such as `token_id:7`.
    top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
}

impl Constraint {
    fn tokens(&self) -> Option<&[u32]> {
        match self {
            Self::OneOf(tokens) | Self::NoneOf(tokens) => Some(tokens),
            Self::None | Self::Grammar(_) => None,
        }
    }
}

impl Fault {
    fn of(status: u64, error: &Value) -> Self {
        match (status, error["message"].as_str()) {
            (400 | 422, Some(message)) => Self::Refused(message.to_owned()),
            _ => Self::Broken(format!("it has answered with the status {status}")),
        }
    }

    fn broken(error: impl std::error::Error) -> Self {
        Self::Broken(error_chain(&error))
    }
}

impl Choice {
    fn token(&self, index: usize, alternatives: usize) -> GeneratedToken {
        let top = self.logprobs.iter().filter_map(|it| it.top_logprobs.get(index)?.as_ref()).flatten();
        let alternative = |(name, logprob): (&String, &f32)| {
            Some(Alternative { token: name.strip_prefix("token_id:")?.parse().ok()?, logprob: *logprob })
        };
        let mut top: Vec<Alternative> = top.filter_map(alternative).collect();
        top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        // The token that was drawn is among them, however unlikely.
        top.truncate(alternatives);
        let logprob = self.logprobs.as_ref().and_then(|it| it.token_logprobs.get(index).copied()).unwrap_or_default();
        GeneratedToken { token: self.token_ids[index], logprob, alternatives: top, ..GeneratedToken::default() }
    }
}

/// It goes on after the request's `generated`, and ends only at one of the `end_tokens` or after `max_tokens`.
fn body(request: &GenerateRequest, max_tokens: usize, end_tokens: &[u32], constraint: Constraint) -> Value {
    let mut sampling = request.sampling.clone().unwrap_or_default();
    if let Constraint::NoneOf(tokens) = &constraint {
        sampling.logit_bias.extend(tokens.iter().map(|token| (*token, -100.0)));
    }
    // Calls with one seed would all begin with the same draw.
    let call = (request.generated.len(), constraint.tokens().map(<[u32]>::len));
    let seed =
        u64::from_le_bytes(blake3::hash(format!("{} {call:?}", sampling.seed).as_bytes()).as_bytes().as_chunks().0[0]);
    let mut body = json!({
        "prompt": request.prompt.iter().chain(&request.generated).collect::<Vec<_>>(),
        "max_tokens": constraint.tokens().map_or(max_tokens, |_| 1),
        "ignore_eos": true,
        "stop_token_ids": end_tokens,
        "cache_salt": blake3::hash(request.tenant.as_bytes()).to_string(),
        "seed": seed >> 1,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        // It takes no 0, which leaves the likeliest token alone.
        "top_p": sampling.top_p.max(f32::EPSILON),
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": Some(sampling.logit_bias).filter(|it| !it.is_empty()),
        "logprobs": request.logprobs,
        "return_token_ids": true,
        "return_tokens_as_token_ids": true,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    match constraint {
        Constraint::None | Constraint::NoneOf(_) => {}
        Constraint::Grammar(grammar) => body["structured_outputs"] = json!({"structural_tag": grammar}),
        Constraint::OneOf(tokens) => body["allowed_token_ids"] = tokens.into(),
    }
    body
}

impl Client {
    pub fn new(socket: &Path) -> io::Result<Self> {
        // A connection that is kept could be closed at the other end just as it is used again.
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0);
        builder.unix_socket(socket).build().map(Self).map_err(io::Error::other)
    }

    pub async fn is_healthy(&self) -> bool {
        let response = self.0.get("http://vllm/health").timeout(HEALTH_TIMEOUT).send().await;
        response.is_ok_and(|it| it.status().is_success())
    }

    /// At level 1 it keeps its weights in host memory, and drops its KV.
    pub async fn sleep(&self) -> reqwest::Result<()> {
        self.command("sleep?level=1").await
    }

    pub async fn wake(&self) -> reqwest::Result<()> {
        self.command("wake_up").await
    }

    async fn command(&self, path: &str) -> reqwest::Result<()> {
        self.0.post(format!("http://vllm/{path}")).timeout(COPY_TIMEOUT).send().await?.error_for_status().map(drop)
    }

    /// Dropping the events ends the call.
    pub fn complete(
        &self,
        request: &GenerateRequest,
        max_tokens: usize,
        end_tokens: &[u32],
        constraint: Constraint,
    ) -> Events {
        let call = self.0.post("http://vllm/v1/completions").json(&body(request, max_tokens, end_tokens, constraint));
        let alternatives = request.logprobs.unwrap_or_default() as usize;
        let events = async_stream::try_stream! {
            let response = call.send().await.map_err(Fault::broken)?;
            let status = response.status();
            let response = match status.is_success() {
                true => Ok(response),
                false => Err(Fault::of(status.as_u16().into(), &response.json::<Value>().await.unwrap_or_default()["error"])),
            }?;
            let bytes = StreamReader::new(response.bytes_stream().map_err(io::Error::other));
            let mut lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(MAX_EVENT_BYTES));
            loop {
                let line = lines.try_next().await.map_err(Fault::broken)?;
                let line = line.ok_or_else(|| Fault::Broken("its reply has broken off".into()))?;
                let chunk: Chunk = match line.strip_prefix("data:").map(str::trim) {
                    None => continue,
                    Some("[DONE]") => break,
                    Some(data) => serde_json::from_str(data)
                        .map_err(|_| Fault::Broken("its reply is no completion with token ids".into()))?,
                };
                chunk.error.map_or(Ok(()), |error| Err(Fault::of(error["code"].as_u64().unwrap_or(500), &error)))?;
                for choice in chunk.choices {
                    for index in 0..choice.token_ids.len() {
                        yield Event::Token(choice.token(index, alternatives));
                    }
                }
                if let Some(count) = chunk.usage["prompt_tokens_details"]["cached_tokens"].as_u64() {
                    yield Event::CachedTokens(count as u32);
                }
            }
        };
        events.boxed()
    }
}
