//! A reply of OpenAI's `/v1/responses`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Reply;
use super::blocks::{Block, Blocks, Change, Kind, Progress};
use crate::agent::Turn;
use crate::error::ApiError;
use crate::output::{Delta, End};
use crate::protocol::Protocol;

pub struct Response {
    blocks: Blocks,
    model: String,
    /// The request's settings, as the fields of a JSON object.
    echo: String,
    created: i64,
    events_sent: u64,
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}", block.id)
}

/// A call has none.
fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Kind::Call { .. } => None,
    }
}

/// As it began, or as it is now.
fn item(block: &Block, is_new: bool) -> Value {
    let status = match block.progress {
        _ if is_new => "in_progress",
        Progress::Whole => "completed",
        Progress::Open | Progress::Cut => "incomplete",
    };
    let (id, text) = (item_id(block), if is_new { "" } else { &block.text });
    let content = Vec::from_iter(part(&block.kind, text).filter(|_| !is_new));
    match &block.kind {
        Kind::Reasoning => json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content}),
        Kind::Text => json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content}),
        Kind::Call { id: call_id, name } => {
            json!({"type": "function_call", "id": id, "status": status, "call_id": call_id, "name": name, "arguments": text})
        }
    }
}

/// The events of a change, each by its type after `response.`.
fn told(block: &Block, index: usize, change: Change) -> Vec<(String, Value)> {
    let whole = |kind: &str, is_new| {
        (format!("output_item.{kind}"), json!({"output_index": index, "item": item(block, is_new)}))
    };
    let within = |kind: String, name: &str, value: Value| {
        let mut fields = json!({"item_id": item_id(block), "output_index": index});
        fields[name] = value;
        if !matches!(block.kind, Kind::Call { .. }) {
            fields["content_index"] = 0.into();
        }
        if kind.starts_with("output_text") {
            fields["logprobs"] = json!([]);
        }
        (kind, fields)
    };
    let of_part = |kind: &str, text| Some(within(format!("content_part.{kind}"), "part", part(&block.kind, text)?));
    let (subject, field) = match block.kind {
        Kind::Reasoning => ("reasoning_text", "text"),
        Kind::Text => ("output_text", "text"),
        Kind::Call { .. } => ("function_call_arguments", "arguments"),
    };
    match change {
        Change::Begun => [whole("added", true)].into_iter().chain(of_part("added", "")).collect(),
        Change::Grown(text) => vec![within(format!("{subject}.delta"), "delta", text.into())],
        // Clients run a call once its arguments are done.
        Change::Ended if block.progress == Progress::Cut && field == "arguments" => vec![whole("done", false)],
        Change::Ended => {
            let done = within(format!("{subject}.done"), field, block.text.as_str().into());
            [done].into_iter().chain(of_part("done", &block.text)).chain([whole("done", false)]).collect()
        }
    }
}

impl Response {
    pub fn new(turn: Arc<Turn>, model: String, echo: String) -> Self {
        Self { blocks: Blocks::new(turn), model, echo, created: jiff::Timestamp::now().as_second(), events_sent: 0 }
    }

    fn status(&self) -> &'static str {
        if self.blocks.is_cut() { "incomplete" } else { "completed" }
    }

    fn write(&self, status: &str, error: Option<Value>) -> String {
        let End { prompt_tokens, cached_tokens, completion_tokens, finish_reason, .. } = self.blocks.totals;
        let usage = json!({
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.blocks.reasoning_tokens},
            "total_tokens": prompt_tokens + completion_tokens,
        });
        let own = json!({
            "id": format!("resp_{}", self.blocks.turn.id),
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": error,
            "incomplete_details": self.blocks.is_cut().then(|| json!({"reason": "max_output_tokens"})),
            "output": self.blocks.all.iter().map(|block| item(block, false)).collect::<Value>(),
            "usage": (!finish_reason.is_empty()).then_some(usage),
            "store": false,
        });
        format!("{{{},{}", self.echo, &self.blocks.with_applied(own).to_string()[1..])
    }

    /// `fields` is a JSON object that has some.
    fn event(&mut self, kind: &str, fields: &str) -> String {
        self.events_sent += 1;
        let (number, rest) = (self.events_sent - 1, &fields[1..]);
        format!("event: {kind}\ndata: {{\"type\":\"{kind}\",\"sequence_number\":{number},{rest}\n\n")
    }

    fn milestone(&mut self, kind: &str, status: &str, error: Option<Value>) -> String {
        let fields = format!(r#"{{"response":{}}}"#, self.write(status, error));
        self.event(&format!("response.{kind}"), &fields)
    }

    /// The first events, unless they have been sent.
    fn open(&mut self) -> String {
        let kinds = if self.events_sent == 0 { &["created", "in_progress"][..] } else { &[] };
        kinds.iter().map(|kind| self.milestone(kind, "in_progress", None)).collect()
    }
}

impl Reply for Response {
    fn add(&mut self, _: usize, delta: Delta) {
        self.blocks.add(delta);
    }

    fn whole(&mut self) -> String {
        self.write(self.status(), None)
    }

    fn stream(&mut self, _: usize, delta: Delta) -> String {
        let mut events = self.open();
        for (index, change) in self.blocks.add(delta) {
            for (kind, fields) in told(&self.blocks.all[index], index, change) {
                events += &self.event(&format!("response.{kind}"), &fields.to_string());
            }
        }
        events
    }

    fn close(&mut self, error: Option<&ApiError>) -> String {
        let Some(error) = error else { return self.milestone(self.status(), self.status(), None) };
        // The event's documented fields are flat, and OpenAI's clients raise an error only for a nested one.
        let mut fields = Protocol::Responses.error(error);
        for name in ["code", "message", "param"] {
            fields[name] = fields["error"][name].clone();
        }
        let code = if error.status.as_u16() == 429 { "rate_limit_exceeded" } else { "server_error" };
        let failure = json!({"code": code, "message": fields["message"]});
        [self.open(), self.event("error", &fields.to_string()), self.milestone("failed", "failed", Some(failure))]
            .concat()
    }
}
