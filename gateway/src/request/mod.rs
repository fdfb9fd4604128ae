//! From a request's body to a [`Job`]. Unknown fields are ignored and null is absent, as clients
//! expect; a known field that would change the answer and is not supported is refused by name.

mod messages;
mod sampling;
mod tools;

use std::borrow::Cow;
use std::sync::Arc;

use rouse_api::rpc::{Description, GenerateRequest};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::dialect::{Dialect, Rules};
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::schema::{self, Schemas};

const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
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
}

/// A JSON object, whose fields are taken out one by one.
pub struct Body(Map<String, Value>);

/// A request that is ready for a worker, and what is needed to read its output.
pub struct Job {
    pub request: GenerateRequest,
    pub frontend: Arc<Frontend>,
    /// Set if the request has tools.
    pub dialect: Option<&'static dyn Dialect>,
    pub rules: Rules,
    pub stop: Vec<String>,
    pub drops_first_space: bool,
    pub names_tokens_by_id: bool,
}

impl Body {
    pub fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)).map(Self).map_err(|error| {
            ApiError::bad_request(
                "invalid_json",
                format!("the body is not a JSON object: {:.200}; send one, in UTF-8", error.to_string()),
            )
        })
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        serde_path_to_error::deserialize(self.0.swap_remove(name).unwrap_or_default()).map_err(|error| {
            let param = match error.path().to_string().as_str() {
                "." => name.to_owned(),
                path if path.starts_with('[') => format!("{name}{path}"),
                path => format!("{name}.{path}"),
            };
            ApiError::invalid(&param, format!("is not as OpenAI's API has it: {:.200}", error.inner().to_string()))
        })
    }

    /// The same for every turn of one conversation: a hash of who asks, and of how it began.
    pub fn conversation(&self, tenant: &str) -> blake3::Hash {
        let first =
            self.0.get("messages").and_then(Value::as_array).and_then(|all| all.iter().find(|it| it["role"] == "user"));
        let opening = first.map(|message| &message["content"]).or(self.0.get("prompt")).unwrap_or(&Value::Null);
        // Whether a text is written plainly or in parts may change from turn to turn.
        let start = || opening.as_array().map(|parts| json!(parts[..parts.len().min(OPENING_TOKENS)]).to_string());
        let text = opening.as_str().or_else(|| opening[0]["text"].as_str()).map(Cow::from);
        let text = text.or_else(|| start().map(Cow::from)).unwrap_or_default();
        let user = self.0.get("user").and_then(Value::as_str).unwrap_or_default();
        let mut hasher = blake3::Hasher::new();
        for part in [tenant, user, &text] {
            hasher.update(&part.as_bytes()[..part.len().min(OPENING_BYTES)]).update(&[0]);
        }
        hasher.finalize()
    }

    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        const FORMAT: &str = "use `response_format` with a JSON Schema";
        const LEAVE_OUT: &str = "leave it out";
        // Each with the value that changes nothing.
        for (name, harmless, remedy) in [
            ("n", json!(1), "send one request for each choice"),
            ("best_of", json!(1), LEAVE_OUT),
            ("echo", json!(false), LEAVE_OUT),
            ("suffix", json!(""), LEAVE_OUT),
            ("functions", json!([]), "use `tools`"),
            ("function_call", json!("none"), "use `tool_choice`"),
            ("audio", Value::Null, LEAVE_OUT),
            ("guided_json", Value::Null, FORMAT),
            ("guided_regex", Value::Null, FORMAT),
            ("guided_choice", Value::Null, FORMAT),
            ("guided_grammar", Value::Null, FORMAT),
            ("structured_outputs", Value::Null, FORMAT),
            ("min_tokens", json!(0), LEAVE_OUT),
            ("stop_token_ids", json!([]), "use `stop`"),
            ("prompt_logprobs", Value::Null, LEAVE_OUT),
            ("use_beam_search", json!(false), LEAVE_OUT),
            ("continue_final_message", json!(false), "use /v1/completions"),
            ("add_generation_prompt", json!(true), "use /v1/completions"),
        ] {
            if self.0.get(name).is_some_and(|value| !value.is_null() && *value != harmless) {
                return Err(ApiError::unsupported(name, remedy));
            }
        }
        Ok(())
    }

    fn stop_strings(&mut self) -> Result<Vec<String>, ApiError> {
        let mut stop = match self.0.get("stop") {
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
            Api::Completion => Ok(count),
            Api::Chat if self.take("logprobs")? == Some(true) => Ok(count.or(Some(0))),
            Api::Chat if count > Some(0) => Err(ApiError::invalid(name, "needs `logprobs` to be true")),
            Api::Chat => Ok(None),
        }
    }

    /// A completion's prompt: a text, token ids, or a list of just one of those.
    fn raw_prompt(&mut self, frontend: &Frontend, context: usize) -> Result<Vec<u32>, ApiError> {
        let prompt = match self.take::<Value>("prompt")?.unwrap_or_default() {
            Value::Array(mut list) if list.len() == 1 && !list[0].is_number() => list.remove(0),
            prompt => prompt,
        };
        match prompt {
            Value::String(text) => frontend.tokenizer.encode_raw(&text, context).map_err(ApiError::internal),
            ids => serde_json::from_value(ids).map_err(|_| {
                ApiError::invalid("prompt", "must be one text or one list of token ids; send a request for each prompt")
            }),
        }
    }

    fn chat_prompt(&mut self, frontend: &Frontend, tools: Vec<Value>, context: usize) -> Result<Vec<u32>, ApiError> {
        let mut variables: Map<String, Value> = self.take("chat_template_kwargs")?.unwrap_or_default();
        variables.insert(
            "messages".to_owned(),
            messages::normalise(self.take("messages")?.unwrap_or_default(), frontend.template.knows_reasoning)?.into(),
        );
        variables.insert("tools".to_owned(), if tools.is_empty() { Value::Null } else { tools.into() });
        variables.values_mut().for_each(|value| frontend.tokenizer.mark_all(value));
        frontend.tokenizer.encode_rendered(&frontend.template.render(variables)?, context).map_err(ApiError::internal)
    }

    pub fn prepare(
        mut self,
        api: Api,
        model: &Description,
        frontend: Arc<Frontend>,
        schemas: &Schemas,
    ) -> Result<Job, ApiError> {
        self.refuse_unsupported()?;
        let (offered, rules) = self.rules(api, schemas)?;
        let dialect = match frontend.dialect {
            None if !offered.is_empty() => {
                let remedy = "this model's chat template does not write Hermes tool calls; leave them out, or use a model such as Granite 4 or Qwen3";
                return Err(ApiError::unsupported("tools", remedy));
            }
            dialect => dialect.filter(|_| !offered.is_empty()),
        };
        let format = dialect
            .map(|dialect| dialect.format(&rules))
            .or_else(|| rules.answer.as_ref().map(|answer| answer.format.clone()));
        let context = model.max_context as usize;
        let (param, prompt, default_tokens) = match api {
            Api::Chat => ("messages", self.chat_prompt(&frontend, offered, context)?, u32::MAX),
            Api::Completion => ("prompt", self.raw_prompt(&frontend, context)?, COMPLETION_TOKENS),
        };
        check_prompt(param, &prompt, model)?;
        let max_tokens =
            self.number("max_completion_tokens", 1..=u32::MAX)?.or(self.number("max_tokens", 1..=u32::MAX)?);
        let request = GenerateRequest {
            prompt,
            max_tokens: max_tokens.unwrap_or(default_tokens),
            sampling: Some(self.sampling(model)?),
            grammar: format.as_ref().map(schema::grammar),
            logprobs: self.logprobs(api)?,
            ignore_eos: self.take("ignore_eos")?.unwrap_or_default(),
            ..GenerateRequest::default()
        };
        // Like a call, an answer with a schema is never cut by a stop string.
        let stop = Some(self.stop_strings()?).filter(|_| rules.answer.is_none()).unwrap_or_default();
        Ok(Job {
            request,
            dialect,
            rules,
            stop,
            drops_first_space: api == Api::Chat && frontend.vocabulary.pads_first_word(),
            names_tokens_by_id: self.take("return_tokens_as_token_ids")?.unwrap_or_default(),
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
    match prompt.iter().max() {
        None => Err(ApiError::invalid(param, "must not be empty")),
        Some(token) if *token >= vocab_size => {
            Err(ApiError::invalid(param, format!("holds the token {token}; use ids below {vocab_size}")))
        }
        Some(_) => Ok(()),
    }
}
