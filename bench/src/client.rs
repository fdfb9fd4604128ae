//! Sends one request and times its stream.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};

use crate::Error;

/// A server that is silent for this long has failed the request. It allows for a slow wake.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Client {
    http: reqwest::Client,
    root: String,
    api_key: Option<String>,
    model: String,
    max_tokens: u32,
}

#[derive(Default)]
pub struct Outcome {
    /// When each chunk with output arrived, since the request was sent.
    pub arrivals: Vec<Duration>,
    pub end_to_end: Duration,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub finish_reason: String,
    /// Finished calls that name no offered tool, or do not fit its schema.
    pub invalid_calls: usize,
    /// Name and arguments, by index.
    pub calls: BTreeMap<u64, (String, String)>,
    pub text: String,
}

fn root_cause(error: reqwest::Error) -> String {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

impl Client {
    pub async fn new(
        url: &str,
        api_key: Option<String>,
        model: Option<String>,
        max_tokens: u32,
    ) -> Result<Self, Error> {
        let root = format!("{}/v1", url.trim_end_matches('/').trim_end_matches("/v1"));
        // A connection each, so that no request fails on one that its server has just closed.
        let http = reqwest::Client::builder().read_timeout(SILENCE_TIMEOUT).pool_max_idle_per_host(0).build()?;
        let mut client = Self { http, root, api_key, model: String::new(), max_tokens };
        client.model = match model {
            Some(model) => model,
            None => client.first_model().await.map_err(|cause| Error::NoModel { url: client.root.clone(), cause })?,
        };
        Ok(client)
    }

    async fn first_model(&self) -> Result<String, String> {
        let list: Value =
            self.call(self.http.get(format!("{}/models", self.root))).await?.json().await.map_err(root_cause)?;
        list["data"][0]["id"].as_str().map(str::to_owned).ok_or_else(|| "the list is empty".to_owned())
    }

    async fn call(&self, mut request: RequestBuilder) -> Result<Response, String> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        let response = request.send().await.map_err(root_cause)?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(format!("{status}: {:.400}", response.text().await.unwrap_or_default())),
        }
    }

    pub async fn send(&self, path: &str, mut body: Value) -> Result<Outcome, String> {
        body["model"] = self.model.as_str().into();
        body["max_tokens"] = self.max_tokens.into();
        body["temperature"] = 0.into();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});

        let sent = Instant::now();
        let mut response = self.call(self.http.post(format!("{}/{path}", self.root)).json(&body)).await?;
        let (mut outcome, mut unread) = (Outcome::default(), Vec::new());
        while let Some(bytes) = response.chunk().await.map_err(root_cause)? {
            unread.extend_from_slice(&bytes);
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                if let Some(data) = unread[..end].strip_prefix(b"data:").filter(|data| data.trim_ascii() != b"[DONE]") {
                    let chunk =
                        serde_json::from_slice(data).map_err(|error| format!("a chunk is not JSON: {error}"))?;
                    outcome.read(&chunk, sent.elapsed())?;
                }
                unread.drain(..=end);
            }
        }
        outcome.end_to_end = sent.elapsed();
        if outcome.finish_reason.is_empty() {
            return Err("the stream ended without a finish_reason".to_owned());
        }
        outcome.check_calls(&body["tools"]);
        Ok(outcome)
    }
}

impl Outcome {
    fn read(&mut self, chunk: &Value, now: Duration) -> Result<(), String> {
        if !chunk["error"].is_null() {
            return Err(format!("{:.400}", chunk["error"].to_string()));
        }
        if let usage @ Value::Object(_) = &chunk["usage"] {
            let count = |value: &Value| value.as_u64().unwrap_or_default();
            (self.prompt_tokens, self.output_tokens) =
                (count(&usage["prompt_tokens"]), count(&usage["completion_tokens"]));
            self.cached_tokens = count(&usage["prompt_tokens_details"]["cached_tokens"]);
            [self.drafted_tokens, self.accepted_tokens] =
                ["drafted_tokens", "accepted_tokens"].map(|name| count(&chunk["speculation"][name]));
        }
        let (choice, text) = (&chunk["choices"][0], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        let (delta, calls) =
            (&choice["delta"], choice["delta"]["tool_calls"].as_array().map_or(&[][..], Vec::as_slice));
        for call in calls {
            let (name, arguments) = self.calls.entry(call["index"].as_u64().unwrap_or_default()).or_default();
            *name += &text(&call["function"]["name"]);
            *arguments += &text(&call["function"]["arguments"]);
        }
        self.text += &text(&delta["content"]);
        self.finish_reason += &text(&choice["finish_reason"]);
        let has_text = [&choice["text"], &delta["content"], &delta["reasoning_content"]]
            .into_iter()
            .any(|value| !text(value).is_empty());
        // A reply whose tokens have no text still has a first token.
        if has_text || !calls.is_empty() || (self.arrivals.is_empty() && !self.finish_reason.is_empty()) {
            self.arrivals.push(now);
        }
        Ok(())
    }

    /// Names and arguments.
    pub fn calls(&self) -> impl Iterator<Item = (&str, &str)> {
        self.calls.values().map(|(name, arguments)| (name.as_str(), arguments.as_str()))
    }

    pub fn ended_in_calls(&self) -> bool {
        !self.calls.is_empty() && self.finish_reason != "length"
    }

    fn check_calls(&mut self, tools: &Value) {
        let fits = |(name, arguments): &(String, String)| {
            let function =
                tools.as_array()?.iter().map(|tool| &tool["function"]).find(|function| function["name"] == *name)?;
            let validator = jsonschema::options().should_validate_formats(false).build(&function["parameters"]).ok()?;
            Some(validator.is_valid(&serde_json::from_str(arguments).ok()?))
        };
        if self.ended_in_calls() {
            self.invalid_calls = self.calls.values().filter(|call| fits(call) != Some(true)).count();
        }
    }
}
