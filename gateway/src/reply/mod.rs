//! Replies in OpenAI's shapes. Deltas gather in a [`Reply`], which is written out after each one for
//! a stream, or once at the end for a plain reply. So the two cannot differ.

mod choice;
mod logprobs;

use std::sync::Arc;

use serde_json::{Value, json};

use crate::agent::Turn;
use crate::output::{Delta, End};
use choice::Choice;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Chat,
    /// Chat, with its one call in `function_call`.
    Functions,
    Completion,
}

pub struct Reply {
    form: Form,
    turn: Arc<Turn>,
    id: String,
    model: String,
    created: i64,
    choices: Vec<Choice>,
}

impl Reply {
    pub fn new(form: Form, turn: Arc<Turn>, model: String, choices: usize) -> Self {
        Self {
            form,
            id: format!("{}-{}", if form == Form::Completion { "cmpl" } else { "chatcmpl" }, turn.id),
            turn,
            model,
            created: jiff::Timestamp::now().as_second(),
            choices: std::iter::repeat_with(Choice::default).take(choices).collect(),
        }
    }

    pub fn add(&mut self, index: usize, delta: Delta) {
        self.choices[index].add(delta, self.turn.stem(index));
    }

    /// What has gathered of a choice since its last chunk, if anything has.
    pub fn chunk(&mut self, index: usize) -> Option<Value> {
        let choice = Some(&mut self.choices[index]).filter(|choice| choice.has_news())?.write(index, self.form, true);
        Some(self.envelope(true, json!([choice])))
    }

    pub fn usage_chunk(&self) -> Value {
        self.with_usage(self.envelope(true, json!([])))
    }

    pub fn whole(mut self) -> Value {
        let choices =
            self.choices.iter_mut().enumerate().map(|(index, it)| it.write(index, self.form, false)).collect();
        self.with_usage(self.envelope(false, choices))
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
