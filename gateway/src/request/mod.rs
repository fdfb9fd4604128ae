//! From a request's body to a [`Job`]. Unknown fields are ignored and null is absent, as clients
//! expect; a known field that would change the answer and is not supported is refused by name.

mod answer;
mod catalogue;
mod fields;
mod inputs;
mod messages;
mod order;
mod prompt;
mod results;
mod routine;
mod sampling;
mod tools;
mod toolset;
mod translate;

use std::borrow::Cow;
use std::sync::Arc;

use rouse_api::rpc::{Description, GenerateRequest, Pooling};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::dialect::{Dialect, Rules, Syntax};
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::protocol::Protocol;
pub use catalogue::{Catalogue, Tool};
pub use inputs::{Inputs, MAX_INPUT_BYTES, Text};
pub use order::Order;
pub use results::ToolResult;
use toolset::Toolset;
pub use toolset::Toolsets;

/// A body up to this size is read in less time than it takes to hand it to another thread and back.
pub const SHORT_BODY_BYTES: usize = 16 << 10;
/// Parsed, each takes about 100 bytes. A prompt of a million token ids fits.
const MAX_VALUES: usize = 1_100_000;
const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
/// Each takes a place in the queue and in a batch.
const MAX_CHOICES: usize = 16;
const MAX_ALTERNATIVES: u32 = 20;
/// A completion's prompt grows with each turn, so only this much of it tells conversations apart.
const OPENING_BYTES: usize = 4096;
const OPENING_TOKENS: usize = 512;
/// OpenAI's default for completions. A chat reply may fill the context.
const COMPLETION_TOKENS: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completion,
    Embedding,
}

/// A JSON object, whose fields are taken out one by one.
#[derive(Default)]
pub struct Body {
    fields: Map<String, Value>,
    /// As text.
    tools: Option<Vec<u8>>,
    /// What has been made of that text before, if it has been looked up.
    known_tools: Option<Arc<Toolset>>,
    slims_schemas: bool,
    /// That in which it was sent.
    pub protocol: Protocol,
    /// What its reply is to repeat of it, as the fields of a JSON object.
    pub echo: String,
    /// Whether it asks the model to go on from the end of the last message.
    continues_reply: bool,
}

/// A request's prompt, the form of the reply to it, and its tools.
type Reading = (Vec<u32>, Syntax, Arc<Toolset>);

/// A request that is ready for a worker, and what is needed to read its output.
pub struct Job {
    pub request: Arc<GenerateRequest>,
    pub frontend: Arc<Frontend>,
    pub syntax: Arc<Syntax>,
    pub stop: Vec<String>,
    pub drops_first_space: bool,
    pub names_tokens_by_id: bool,
    pub has_slimmed_schemas: bool,
}

impl Job {
    /// One choice's request, without the tenant, the prompt and the grammar. Seeds count up, so that the choices differ.
    pub fn choice(&self, index: usize) -> GenerateRequest {
        let GenerateRequest { max_tokens, logprobs, ignore_eos, .. } = *self.request;
        let mut sampling = self.request.sampling.clone();
        sampling.iter_mut().for_each(|sampling| sampling.seed = sampling.seed.wrapping_add(index as u64));
        GenerateRequest { max_tokens, logprobs, ignore_eos, sampling, ..GenerateRequest::default() }
    }
}

fn invalid_json(error: serde_json::Error) -> ApiError {
    let message = format!("the body is not a JSON object: {:.200}; send one, in UTF-8", error.to_string());
    ApiError::bad_request("invalid_json", message)
}

/// The field of this name.
fn typed<T: DeserializeOwned>(name: &str, value: Value) -> Result<Option<T>, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let param = match error.path().to_string().as_str() {
            "." => name.to_owned(),
            path if path.starts_with('[') => format!("{name}{path}"),
            path => format!("{name}.{path}"),
        };
        ApiError::invalid(&param, format!("is not as the API has it: {:.200}", error.inner().to_string()))
    })
}

impl Body {
    pub fn parse(bytes: &[u8], protocol: Protocol) -> Result<Self, ApiError> {
        if bytes.len() > MAX_VALUES && fields::count_values(bytes) > MAX_VALUES {
            return Err(ApiError::too_large(format_args!("more than {MAX_VALUES} JSON values")));
        }
        let split = fields::split(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes));
        let mut body = Self { protocol, ..split.map_err(invalid_json)? };
        body.translate().map(|()| body)
    }

    pub fn has(&self, name: &str) -> bool {
        !self.peek(name).is_null()
    }

    pub fn peek(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    fn remove(&mut self, name: &str) -> Value {
        self.fields.swap_remove(name).unwrap_or_default()
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        typed(name, self.remove(name))
    }

    /// The same for every turn of one conversation: a hash of who asks, and of how it began.
    pub fn conversation(&self, tenant: &str) -> blake3::Hash {
        let first = self
            .fields
            .get("messages")
            .and_then(Value::as_array)
            .and_then(|all| all.iter().find(|it| it["role"] == "user"));
        let opening = first.map(|message| &message["content"]).or(self.fields.get("prompt")).unwrap_or(&Value::Null);
        // Whether a text is written plainly or in parts may change from turn to turn.
        let start = || opening.as_array().map(|parts| json!(parts[..parts.len().min(OPENING_TOKENS)]).to_string());
        let text = opening.as_str().or_else(|| opening[0]["text"].as_str()).map(Cow::from);
        let text = text.or_else(|| start().map(Cow::from)).unwrap_or_default();
        let user = self.fields.get("user").and_then(Value::as_str).unwrap_or_default();
        let mut hasher = blake3::Hasher::new();
        for part in [tenant, user, &text] {
            hasher.update(&part.as_bytes()[..part.len().min(OPENING_BYTES)]).update(&[0]);
        }
        hasher.finalize()
    }

    /// Each field comes with the value that changes nothing, and a remedy.
    fn refuse<const N: usize>(&self, fields: [(&str, Value, &str); N]) -> Result<(), ApiError> {
        let given = fields.iter().find(|(name, harmless, _)| self.has(name) && self.peek(name) != harmless);
        given.map_or(Ok(()), |(name, _, remedy)| Err(ApiError::unsupported(name, remedy)))
    }

    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        const LEAVE_OUT: &str = "leave it out";
        self.refuse([
            ("best_of", json!(1), LEAVE_OUT),
            ("echo", json!(false), LEAVE_OUT),
            ("suffix", json!(""), LEAVE_OUT),
            ("audio", Value::Null, LEAVE_OUT),
            ("guided_whitespace_pattern", Value::Null, LEAVE_OUT),
            ("structural_tag", Value::Null, "use `tools`"),
            ("chat_template", Value::Null, "give the Model a `chatTemplate`"),
            ("documents", json!([]), "pass them in `chat_template_kwargs`"),
            ("bad_words", json!([]), "use `logit_bias`"),
            ("allowed_token_ids", Value::Null, "use `guided_choice`"),
            ("truncate_prompt_tokens", Value::Null, "shorten the prompt"),
            ("include_stop_str_in_output", json!(false), LEAVE_OUT),
            ("skip_special_tokens", json!(true), "use `logprobs` to see every token"),
            ("min_tokens", json!(0), LEAVE_OUT),
            ("stop_token_ids", json!([]), "use `stop`"),
            ("prompt_logprobs", Value::Null, LEAVE_OUT),
            ("use_beam_search", json!(false), LEAVE_OUT),
            ("continue_final_message", json!(false), "use /v1/completions"),
            ("add_generation_prompt", json!(true), "use /v1/completions"),
        ])
    }

    fn stop_strings(&mut self) -> Result<Vec<String>, ApiError> {
        let mut stop = match self.fields.get("stop") {
            Some(Value::String(text)) => vec![text.clone()],
            _ => self.take::<Vec<String>>("stop")?.unwrap_or_default(),
        };
        stop.retain(|text| !text.is_empty());
        if stop.len() > MAX_STOP_STRINGS || stop.iter().any(|text| text.len() > MAX_STOP_BYTES) {
            return Err(ApiError::invalid(
                "stop",
                format!("may hold at most {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes"),
            ));
        }
        Ok(stop)
    }

    fn logprobs(&mut self, api: Api) -> Result<Option<u32>, ApiError> {
        let name = if api == Api::Chat { "top_logprobs" } else { "logprobs" };
        let count = self.number(name, 0..=MAX_ALTERNATIVES)?;
        match api {
            Api::Completion | Api::Embedding => Ok(count),
            Api::Chat if self.take("logprobs")? == Some(true) => Ok(count.or(Some(0))),
            Api::Chat if count > Some(0) => Err(ApiError::invalid(name, "needs `logprobs` to be true")),
            Api::Chat => Ok(None),
        }
    }

    fn checked_rules(
        &mut self,
        api: Api,
        frontend: &Frontend,
        known: &Toolsets,
        tenant: &str,
    ) -> Result<(Arc<Toolset>, Rules), ApiError> {
        self.choices().and(self.modernise())?;
        self.refuse_unsupported()?;
        self.rules(api, frontend, known, tenant)
    }

    /// A prompt that is far too long for `context` is cut short.
    pub fn read(
        &mut self,
        api: Api,
        frontend: &Frontend,
        known: &Toolsets,
        context: usize,
        tenant: &str,
    ) -> Result<Reading, ApiError> {
        let (offered, rules) = self.checked_rules(api, frontend, known, tenant)?;
        if api == Api::Completion {
            let syntax = Syntax { dialect: Dialect::NONE, thinking: None, rules };
            return Ok((self.raw_prompt(frontend, context)?, syntax, offered));
        }
        let text = frontend.template.prompt(&self.marked(frontend)?, &offered.shown, None)?;
        let thinking = frontend.thinking_after(&text);
        let prompt = frontend.tokenizer.encode_rendered(&text, context, tenant).map_err(ApiError::internal)?;
        Ok((prompt, Syntax { dialect: frontend.template.dialect(), thinking, rules }, offered))
    }

    /// How many choices it asks for.
    pub fn choices(&mut self) -> Result<usize, ApiError> {
        let count = self.number("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        if self.fields.get("best_of").is_some_and(|best_of| *best_of == count) {
            self.fields.swap_remove("best_of");
        }
        Ok(count)
    }

    pub fn prepare(
        mut self,
        api: Api,
        model: &Description,
        frontend: Arc<Frontend>,
        known: &Toolsets,
        tenant: String,
    ) -> Result<Job, ApiError> {
        self.check_kind(model)?;
        let reading = self.read(api, &frontend, known, model.max_context as usize, &tenant)?;
        self.job(api, model, frontend, tenant, reading)
    }

    fn check_kind(&self, model: &Description) -> Result<(), ApiError> {
        if model.pooling() != Pooling::None {
            let message = "this model makes embeddings, and no text; use /v1/embeddings, or another model";
            return Err(ApiError::bad_request("wrong_kind_of_model", message).at("model"));
        }
        if self.continues_reply {
            let complaint = "ends with the assistant's, and a reply cannot be continued; end it with the user's";
            return Err(ApiError::invalid("messages", complaint));
        }
        Ok(())
    }

    fn job(
        mut self,
        api: Api,
        model: &Description,
        frontend: Arc<Frontend>,
        tenant: String,
        (prompt, syntax, offered): Reading,
    ) -> Result<Job, ApiError> {
        let (param, default_tokens) =
            if api == Api::Chat { ("messages", u32::MAX) } else { ("prompt", COMPLETION_TOKENS) };
        check_prompt(param, &prompt, model)?;
        let max_tokens =
            self.number("max_completion_tokens", 1..=u32::MAX)?.or(self.number("max_tokens", 1..=u32::MAX)?);
        let request = GenerateRequest {
            tenant,
            prompt,
            max_tokens: max_tokens.unwrap_or(default_tokens),
            sampling: Some(self.sampling(model)?),
            grammar: offered.grammar(&syntax),
            logprobs: self.logprobs(api)?,
            ignore_eos: self.take("ignore_eos")?.unwrap_or_default(),
            ..GenerateRequest::default()
        };
        // Like a call, an answer with a schema is never cut by a stop string.
        let stop = Some(self.stop_strings()?).filter(|_| syntax.rules.answer.is_none()).unwrap_or_default();
        // A pattern or a choice may itself begin with a space.
        let is_exact = syntax.rules.answer.as_ref().is_some_and(|answer| answer.schema.is_none());
        Ok(Job {
            request: request.into(),
            syntax: Arc::new(syntax),
            stop,
            drops_first_space: api == Api::Chat && !is_exact && frontend.vocabulary.pads_first_word(),
            names_tokens_by_id: self.take("return_tokens_as_token_ids")?.unwrap_or_default(),
            has_slimmed_schemas: offered.is_slimmed,
            frontend,
        })
    }
}

fn check_prompt(param: &str, prompt: &[u32], model: &Description) -> Result<(), ApiError> {
    let Description { max_context, vocab_size, .. } = *model;
    if prompt.len() >= max_context as usize {
        let message = format!(
            "the prompt has at least {} tokens, but this model's maximum context length is {max_context} tokens, the reply included; shorten the prompt",
            prompt.len()
        );
        return Err(ApiError::bad_request("context_length_exceeded", message).at(param));
    }
    check_tokens(param, prompt, vocab_size)
}

fn check_tokens(param: &str, tokens: &[u32], vocab_size: u32) -> Result<(), ApiError> {
    match tokens.iter().max() {
        None => Err(ApiError::invalid(param, "must not be empty")),
        Some(token) if *token >= vocab_size => {
            Err(ApiError::invalid(param, format!("holds the token {token}; use ids below {vocab_size}")))
        }
        Some(_) => Ok(()),
    }
}
