//! A request's prompt: its messages through the model's template, or a completion's own text.

use serde_json::{Map, Value};

use super::{Body, messages};
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::prompt::Conversation;

impl Body {
    /// A completion's prompt: a text, token ids, or a list of just one of those.
    pub(super) fn raw_prompt(&mut self, frontend: &Frontend, context: usize) -> Result<Vec<u32>, ApiError> {
        let prompt = match self.take::<Value>("prompt")?.unwrap_or_default() {
            Value::Array(mut list) if list.len() == 1 && !list[0].is_number() => list.remove(0),
            prompt => prompt,
        };
        let adds_start = self.take("add_special_tokens")?.unwrap_or(true);
        match prompt {
            Value::String(text) => {
                frontend.tokenizer.encode_raw(&text, adds_start, context).map_err(ApiError::internal)
            }
            ids => serde_json::from_value(ids).map_err(|_| {
                ApiError::invalid("prompt", "must be one text or one list of token ids; send a request for each prompt")
            }),
        }
    }

    /// What a chat's template is to show.
    pub fn marked(&mut self, frontend: &Frontend) -> Result<Conversation, ApiError> {
        let mut extra: Map<String, Value> = self.take("chat_template_kwargs")?.unwrap_or_default();
        if let Some(effort) = self.take::<Value>("reasoning_effort")? {
            // Most templates know no efforts, only whether to think at all.
            let (name, value) =
                if effort == "none" { ("enable_thinking", false.into()) } else { ("reasoning_effort", effort) };
            extra.entry(name).or_insert(value);
        }
        let mut messages =
            messages::normalise(self.take("messages")?.unwrap_or_default(), frontend.template.reasoning)?;
        messages.iter_mut().chain(extra.values_mut()).for_each(|it| frontend.tokenizer.mark_all(it));
        Ok(Conversation::new(&messages, &extra))
    }
}
