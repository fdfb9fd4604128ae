//! A reply of Anthropic's `/v1/messages`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Reply;
use super::blocks::{Block, Blocks, Change, Kind};
use crate::agent::Turn;
use crate::error::ApiError;
use crate::output::{Delta, End};
use crate::protocol::Protocol;

pub struct Message {
    blocks: Blocks,
    model: String,
    has_started: bool,
}

fn event(kind: &str, fields: Value) -> String {
    let mut data = json!({"type": kind});
    for (name, value) in fields.as_object().into_iter().flatten() {
        data[name] = value.clone();
    }
    format!("event: {kind}\ndata: {data}\n\n")
}

/// `text` is all or none of the block's. Arguments that were cut off are no object, and are left out.
fn content(block: &Block, text: &str) -> Value {
    match &block.kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { id, name } => {
            let input = serde_json::from_str::<Value>(text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

impl Message {
    pub fn new(turn: Arc<Turn>, model: String) -> Self {
        Self { blocks: Blocks::new(turn), model, has_started: false }
    }

    /// Unlike OpenAI's, its count of the input leaves out what was cached.
    fn usage(&self) -> Value {
        let End { prompt_tokens, cached_tokens, completion_tokens, .. } = self.blocks.totals;
        json!({
            "input_tokens": prompt_tokens.saturating_sub(cached_tokens),
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": completion_tokens,
        })
    }

    fn stop(&self) -> (&'static str, Option<&str>) {
        match (self.blocks.totals.finish_reason, self.blocks.stop_string.as_deref()) {
            ("length", _) => ("max_tokens", None),
            ("tool_calls", _) => ("tool_use", None),
            (_, Some(text)) => ("stop_sequence", Some(text)),
            (_, None) => ("end_turn", None),
        }
    }

    fn without_content(&self) -> Value {
        json!({
            "id": format!("msg_{}", self.blocks.turn.id),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": self.usage(),
        })
    }

    fn tell(&self, index: usize, change: Change) -> String {
        let block = &self.blocks.all[index];
        match change {
            Change::Begun => event("content_block_start", json!({"index": index, "content_block": content(block, "")})),
            Change::Grown(text) => {
                let delta = match block.kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                event("content_block_delta", json!({"index": index, "delta": delta}))
            }
            Change::Ended => event("content_block_stop", json!({"index": index})),
        }
    }
}

impl Reply for Message {
    fn add(&mut self, _: usize, delta: Delta) {
        self.blocks.add(delta);
    }

    fn whole(&mut self) -> String {
        let (mut message, (reason, text)) = (self.without_content(), self.stop());
        message["content"] = self.blocks.all.iter().map(|block| content(block, &block.text)).collect();
        (message["stop_reason"], message["stop_sequence"]) = (reason.into(), text.into());
        self.blocks.with_applied(message).to_string()
    }

    fn stream(&mut self, _: usize, delta: Delta) -> String {
        let (changes, mut events) = (self.blocks.add(delta), String::new());
        if !std::mem::replace(&mut self.has_started, true) {
            events = event("message_start", json!({"message": self.without_content()}));
        }
        events.extend(changes.into_iter().map(|(index, change)| self.tell(index, change)));
        events
    }

    fn close(&mut self, error: Option<&ApiError>) -> String {
        if let Some(error) = error {
            return event("error", Protocol::Anthropic.error(error));
        }
        let (reason, text) = self.stop();
        let end = json!({"delta": {"stop_reason": reason, "stop_sequence": text}, "usage": self.usage()});
        event("message_delta", self.blocks.with_applied(end)) + &event("message_stop", json!({}))
    }
}
