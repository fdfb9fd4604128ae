//! A reply of OpenAI's `/v1/chat/completions` or `/v1/completions`. Deltas gather in its choices, which are written out
//! after each one for a stream, or once at the end.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Reply;
use super::choice::Choice;
use crate::agent::Turn;
use crate::error::ApiError;
use crate::output::{Delta, End};
use crate::protocol::Protocol;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Chat,
    /// Chat, with its one call in `function_call`.
    Functions,
    Completion,
}

pub struct Chat {
    form: Form,
    turn: Arc<Turn>,
    id: String,
    model: String,
    created: i64,
    choices: Vec<Choice>,
    streams_usage: bool,
}

fn event(value: &Value) -> String {
    format!("data: {value}\n\n")
}

impl Chat {
    pub fn new(form: Form, turn: Arc<Turn>, model: String, choices: usize, streams_usage: bool) -> Self {
        Self {
            form,
            id: format!("{}-{}", if form == Form::Completion { "cmpl" } else { "chatcmpl" }, turn.id),
            turn,
            model,
            created: jiff::Timestamp::now().as_second(),
            choices: std::iter::repeat_with(Choice::default).take(choices).collect(),
            streams_usage,
        }
    }

    fn envelope(&self, streamed: bool, choices: Value) -> Value {
        let object = match (self.form, streamed) {
            (Form::Completion, _) => "text_completion",
            (_, true) => "chat.completion.chunk",
            (_, false) => "chat.completion",
        };
        let has_ended = !choices[0]["finish_reason"].is_null();
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices;
        if let Some(applied) = has_ended.then(|| self.turn.applied().to_json()).flatten() {
            envelope["applied"] = applied;
        }
        envelope
    }

    /// The prompt counts once, however many choices there are.
    fn with_usage(&self, mut envelope: Value) -> Value {
        let sum = |count: fn(End) -> usize| self.choices.iter().filter_map(|it| it.end.map(count)).sum::<usize>();
        let completion_tokens = sum(|end| end.completion_tokens);
        let usage = self.choices[0].end.map(|end| {
            json!({
                "prompt_tokens": end.prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": end.prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": end.cached_tokens},
            })
        });
        envelope["usage"] = usage.into();
        envelope["speculation"] =
            json!({"drafted_tokens": sum(|end| end.drafted_tokens), "accepted_tokens": sum(|end| end.accepted_tokens)});
        envelope
    }
}

impl Reply for Chat {
    fn add(&mut self, choice: usize, delta: Delta) {
        self.choices[choice].add(delta, self.turn.stem(choice));
    }

    fn whole(&mut self) -> String {
        let choices =
            self.choices.iter_mut().enumerate().map(|(index, it)| it.write(index, self.form, false)).collect();
        self.with_usage(self.envelope(false, choices)).to_string()
    }

    fn stream(&mut self, choice: usize, delta: Delta) -> String {
        self.add(choice, delta);
        let news =
            Some(&mut self.choices[choice]).filter(|it| it.has_news()).map(|it| it.write(choice, self.form, true));
        news.map(|news| event(&self.envelope(true, vec![news].into()))).unwrap_or_default()
    }

    fn close(&mut self, error: Option<&ApiError>) -> String {
        let usage = || self.streams_usage.then(|| self.with_usage(self.envelope(true, json!([]))));
        let last = error.map(|error| Protocol::OpenAi.error(error)).or_else(usage);
        last.as_ref().map(event).unwrap_or_default() + "data: [DONE]\n\n"
    }
}
