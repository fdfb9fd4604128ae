//! Replies in OpenAI's shapes. Deltas gather in a [`Reply`], which is written out after each one for
//! a stream, or once at the end for a plain reply. So the two cannot differ.

mod logprobs;

use serde_json::{Value, json};

use crate::dialect::Piece;
use crate::new_id;
use crate::output::{Delta, End, Logprobs};
use crate::request::Api;

/// A call, or the part of it that has not been written yet.
struct Call {
    index: usize,
    /// The id and name, unless an earlier chunk had them.
    start: Option<(String, String)>,
    arguments: String,
}

pub struct Reply {
    api: Api,
    id: String,
    model: String,
    created: i64,
    calls_begun: usize,
    has_sent_role: bool,
    end: Option<End>,
    /// Characters of all scored tokens so far.
    text_offset: usize,
    text: String,
    calls: Vec<Call>,
    logprobs: Vec<Logprobs>,
}

impl Reply {
    pub fn new(api: Api, request_id: &str, model: String) -> Self {
        Self {
            api,
            id: format!("{}-{request_id}", if api == Api::Chat { "chatcmpl" } else { "cmpl" }),
            model,
            created: jiff::Timestamp::now().as_second(),
            calls_begun: 0,
            has_sent_role: false,
            end: None,
            text_offset: 0,
            text: String::new(),
            calls: Vec::new(),
            logprobs: Vec::new(),
        }
    }

    pub fn add(&mut self, delta: Delta) {
        for piece in delta.pieces {
            match (piece, self.calls.last_mut()) {
                (Piece::Text(text), _) => self.text += &text,
                (Piece::CallStart { name }, _) => {
                    self.calls.push(Call {
                        index: self.calls_begun,
                        start: Some((new_id("call_"), name)),
                        arguments: String::new(),
                    });
                    self.calls_begun += 1;
                }
                (Piece::Arguments(text), Some(call)) => call.arguments += &text,
                (Piece::Arguments(arguments), None) => {
                    self.calls.push(Call { index: self.calls_begun - 1, start: None, arguments })
                }
                (Piece::CallEnd, _) => {}
            }
        }
        self.logprobs.extend(delta.logprobs);
        self.end = delta.end;
    }

    /// What has gathered since the last chunk, if anything has.
    pub fn chunk(&mut self) -> Option<Value> {
        let is_empty = self.text.is_empty() && self.calls.is_empty() && self.logprobs.is_empty() && self.end.is_none();
        (!is_empty || !self.has_sent_role).then(|| {
            let choice = self.choice(true);
            self.envelope(true, json!([choice]))
        })
    }

    pub fn usage_chunk(&self) -> Value {
        self.with_usage(self.envelope(true, json!([])))
    }

    pub fn whole(mut self) -> Value {
        let choice = self.choice(false);
        self.with_usage(self.envelope(false, json!([choice])))
    }

    fn envelope(&self, streamed: bool, choices: Value) -> Value {
        let object = match (self.api, streamed) {
            (Api::Chat, true) => "chat.completion.chunk",
            (Api::Chat, false) => "chat.completion",
            (Api::Completion, _) => "text_completion",
        };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn with_usage(&self, mut envelope: Value) -> Value {
        let usage = self.end.map(|end| {
            json!({
                "prompt_tokens": end.prompt_tokens,
                "completion_tokens": end.completion_tokens,
                "total_tokens": end.prompt_tokens + end.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": end.cached_tokens},
            })
        });
        envelope["usage"] = usage.into();
        envelope
    }

    fn choice(&mut self, streamed: bool) -> Value {
        let (text, scored) = (std::mem::take(&mut self.text), std::mem::take(&mut self.logprobs));
        let (key, value, logprobs) = match self.api {
            Api::Chat => {
                (if streamed { "delta" } else { "message" }, self.message(text, streamed), logprobs::chat(&scored))
            }
            Api::Completion => ("text", text.into(), logprobs::completion(&scored, &mut self.text_offset)),
        };
        self.has_sent_role = true;
        let (logprobs, finish_reason) =
            ((!scored.is_empty()).then_some(logprobs), self.end.map(|end| end.finish_reason));
        json!({"index": 0, key: value, "logprobs": logprobs, "finish_reason": finish_reason})
    }

    fn message(&mut self, text: String, streamed: bool) -> Value {
        let mut message = if self.has_sent_role { json!({}) } else { json!({"role": "assistant", "content": null}) };
        if !text.is_empty() || (self.end.is_some() && self.calls_begun == 0 && !self.has_sent_role) {
            message["content"] = text.into();
        }
        let write = |Call { index, start, arguments }| {
            let mut call = match start {
                Some((id, name)) => {
                    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
                }
                None => json!({"function": {"arguments": arguments}}),
            };
            if streamed {
                call["index"] = index.into();
            }
            call
        };
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.drain(..).map(write).collect();
        }
        message
    }
}
