//! Brings messages, as clients send them, into the one form that chat templates handle. Templates
//! fail silently as often as loudly: they drop unknown roles, and print lists and nulls.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::dialect::Reasoning;
use crate::error::ApiError;

pub(super) const MAX_MESSAGES: usize = 16_384;

#[derive(Deserialize)]
pub struct Message {
    role: Role,
    #[serde(default)]
    content: Value,
    name: Option<String>,
    reasoning_content: Option<String>,
    /// Clients that send a reply back whole send both names.
    #[serde(default)]
    reasoning: Value,
    tool_calls: Option<Vec<Call>>,
    function_call: Option<Function>,
    tool_call_id: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

#[derive(Deserialize)]
struct Call {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Value,
}

pub fn normalise(messages: Vec<Message>, reasoning: Option<&Reasoning>) -> Result<Vec<Value>, ApiError> {
    if !(1..=MAX_MESSAGES).contains(&messages.len()) {
        return Err(ApiError::invalid(
            "messages",
            format!("must hold at least one message, and at most {MAX_MESSAGES}"),
        ));
    }
    let mut messages: Vec<(usize, Message)> = messages.into_iter().enumerate().collect();
    // Most templates show no ids, so a model matches results to calls by their order alone.
    for turn in messages.chunk_by_mut(|_, (_, next)| next.role == Role::Tool) {
        if let [(_, Message { tool_calls: Some(calls), .. }), results @ ..] = turn {
            let places: HashMap<_, _> = calls.iter().enumerate().rev().map(|(place, call)| (&call.id, place)).collect();
            results.sort_by_cached_key(|(_, result)| places.get(&result.tool_call_id).copied().unwrap_or(usize::MAX));
        }
    }
    messages.into_iter().map(|(index, message)| message.into_value(index, reasoning)).collect()
}

impl Message {
    fn into_value(mut self, index: usize, markers: Option<&Reasoning>) -> Result<Value, ApiError> {
        let mut content = text_of(self.content).ok_or_else(|| {
            ApiError::invalid(
                &format!("messages[{index}].content"),
                "must be a string or a list of text parts; images, audio and files are not supported",
            )
        })?;
        self.reasoning_content = self.reasoning_content.or(self.reasoning.as_str().map(str::to_owned));
        // The template would split it off itself, but cannot see a marker that has been made plain text.
        if let Some(markers) = markers
            && self.role == Role::Assistant
            && self.reasoning_content.is_none()
            && let Some((reasoning, answer)) = content.split_once(markers.close)
        {
            let reasoning = reasoning.trim_start().trim_start_matches(markers.opens[0]).trim_matches('\n');
            self.reasoning_content = Some(reasoning.to_owned());
            content = answer.trim_start_matches('\n').to_owned();
        }
        let mut message = json!({"role": self.role, "content": content});
        for (key, text) in
            [("name", self.name), ("reasoning_content", self.reasoning_content), ("tool_call_id", self.tool_call_id)]
        {
            if let Some(text) = text {
                message[key] = text.into();
            }
        }
        let older = self.function_call.map(|function| vec![Call { id: None, function }]);
        if let Some(calls) = self.tool_calls.filter(|calls| !calls.is_empty()).or(older) {
            let call = |Call { id, function }| json!({"id": id, "type": "function", "function": {"name": function.name, "arguments": arguments_of(function.arguments)}});
            message["tool_calls"] = calls.into_iter().map(call).collect();
        }
        Ok(message)
    }
}

fn text_of(content: Value) -> Option<String> {
    match content {
        Value::Null => Some(String::new()),
        Value::String(text) => Some(text),
        Value::Array(parts) => {
            let texts = parts.iter().map(|part| part["text"].as_str().or(part["refusal"].as_str()).or(part.as_str()));
            Some(texts.collect::<Option<Vec<_>>>()?.join("\n"))
        }
        _ => None,
    }
}

/// Arguments that do not parse stay as they are: one cut-off call must not end a conversation for good.
fn arguments_of(arguments: Value) -> Value {
    match &arguments {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => serde_json::from_str(text).ok().filter(Value::is_object).unwrap_or(arguments),
        _ => arguments,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_as_clients_send_them_come_out_in_one_form() {
        let call = |id: &str, arguments: Value| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
        let sent = json!([
            {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
            {"role": "assistant", "content": "<think>\nr\n</think>\n\nc", "tool_calls": [], "refusal": null, "annotations": []},
            {"role": "assistant", "content": null, "tool_calls": [call("1", json!("{\"k\": 1}")), call("2", json!("")), call("3", json!("{\"k"))]},
            {"role": "tool", "tool_call_id": "2", "content": "second"},
            {"role": "tool", "tool_call_id": "1", "content": "first"},
            {"role": "assistant", "content": "a </think> b", "reasoning": "r"},
        ]);
        let want = json!([
            {"role": "system", "content": "a\nb"},
            {"role": "assistant", "content": "c", "reasoning_content": "r"},
            {"role": "assistant", "content": "", "tool_calls": [call("1", json!({"k": 1})), call("2", json!({})), call("3", json!("{\"k"))]},
            {"role": "tool", "tool_call_id": "1", "content": "first"},
            {"role": "tool", "tool_call_id": "2", "content": "second"},
            {"role": "assistant", "content": "a </think> b", "reasoning_content": "r"},
        ]);
        assert_eq!(
            Value::from(normalise(serde_json::from_value(sent).unwrap(), Reasoning::taught_by("</think>")).unwrap()),
            want
        );
    }
}
