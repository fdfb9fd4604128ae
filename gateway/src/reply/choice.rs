//! One choice of a reply: what has gathered of it since it was last written.

use serde_json::{Value, json};

use super::{Form, logprobs};
use crate::agent::Stem;
use crate::dialect::Piece;
use crate::output::{Delta, End, Logprobs};

/// A call, or the part of it that has not been written yet.
struct Call {
    index: usize,
    /// The id and name, unless an earlier chunk had them.
    start: Option<(String, String)>,
    arguments: String,
}

#[derive(Default)]
pub struct Choice {
    pub end: Option<End>,
    calls_begun: usize,
    has_sent_role: bool,
    /// Characters of all scored tokens so far.
    text_offset: usize,
    reasoning: String,
    text: String,
    calls: Vec<Call>,
    logprobs: Vec<Logprobs>,
}

impl Choice {
    pub fn add(&mut self, delta: Delta, stem: Stem) {
        for piece in delta.pieces {
            match (piece, self.calls.last_mut()) {
                (Piece::Reasoning(text), _) => self.reasoning += &text,
                (Piece::Text(text), _) => self.text += &text,
                (Piece::CallStart { name }, _) => {
                    let start = Some((stem.new_call_id(), name));
                    self.calls.push(Call { index: self.calls_begun, start, arguments: String::new() });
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

    pub fn has_news(&self) -> bool {
        let is_empty =
            self.reasoning.is_empty() && self.text.is_empty() && self.calls.is_empty() && self.logprobs.is_empty();
        !is_empty || self.end.is_some() || !self.has_sent_role
    }

    pub fn write(&mut self, index: usize, form: Form, streamed: bool) -> Value {
        let (text, scored) = (std::mem::take(&mut self.text), std::mem::take(&mut self.logprobs));
        let (key, value, logprobs) = match form {
            Form::Completion => ("text", text.into(), logprobs::completion(&scored, &mut self.text_offset)),
            _ => (
                if streamed { "delta" } else { "message" },
                self.message(text, form, streamed),
                logprobs::chat(&scored),
            ),
        };
        self.has_sent_role = true;
        let finish_reason = self.end.map(|end| match (end.finish_reason, form) {
            ("tool_calls", Form::Functions) => "function_call",
            (reason, _) => reason,
        });
        json!({"index": index, key: value, "logprobs": (!scored.is_empty()).then_some(logprobs), "finish_reason": finish_reason})
    }

    fn message(&mut self, text: String, form: Form, streamed: bool) -> Value {
        let mut message = if self.has_sent_role { json!({}) } else { json!({"role": "assistant", "content": null}) };
        if !text.is_empty() || (self.end.is_some() && self.calls_begun == 0 && !self.has_sent_role) {
            message["content"] = text.into();
        }
        // Servers have had both names, and clients read one or the other.
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
            message["reasoning"] = std::mem::take(&mut self.reasoning).into();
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
        match self.calls.drain(..).map(write).collect::<Vec<_>>().as_mut_slice() {
            [] => {}
            [call, ..] if form == Form::Functions => message["function_call"] = call["function"].take(),
            calls => message["tool_calls"] = calls.iter_mut().map(Value::take).collect(),
        }
        message
    }
}
