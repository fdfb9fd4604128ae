//! Rewrites a request of another [`Protocol`] as the chat that means the same, so that both give one prompt. Fields that
//! a translation does not know stay, and mean what they do in a chat.

mod anthropic;
mod responses;

use serde_json::{Map, Value, json};

use super::messages::MAX_MESSAGES;
use super::tools::wrapped;
use super::toolset::MAX_TOOLS;
use super::{Body, invalid_json};
use crate::error::ApiError;
use crate::protocol::Protocol;

/// An object in a request, whose fields are taken out one by one.
struct Part {
    fields: Map<String, Value>,
    /// Where it lies.
    param: String,
}

impl Part {
    fn new(value: Value, param: String) -> Result<Self, ApiError> {
        match value {
            Value::Object(fields) => Ok(Self { fields, param }),
            _ => Err(ApiError::invalid(&param, "must be an object")),
        }
    }

    fn list(
        value: Value,
        param: String,
        most: usize,
    ) -> Result<impl Iterator<Item = Result<Self, ApiError>>, ApiError> {
        match value {
            Value::Array(items) if items.len() <= most => {
                Ok(items.into_iter().enumerate().map(move |(index, item)| Self::new(item, format!("{param}[{index}]"))))
            }
            Value::Array(_) => Err(ApiError::invalid(&param, format!("may hold at most {most} items"))),
            _ => Err(ApiError::invalid(&param, "must be a list")),
        }
    }

    fn at(&self, name: &str) -> String {
        format!("{}.{name}", self.param)
    }

    fn kind(&self) -> Option<&str> {
        self.fields.get("type")?.as_str()
    }

    fn take(&mut self, name: &str) -> Value {
        self.fields.swap_remove(name).unwrap_or_default()
    }

    fn string(&mut self, name: &str) -> Result<String, ApiError> {
        match self.take(name) {
            Value::String(text) => Ok(text),
            _ => Err(ApiError::invalid(&self.at(name), "must be a string")),
        }
    }

    fn text(&mut self, name: &str) -> Result<String, ApiError> {
        text(self.take(name), self.at(name))
    }

    /// The error for a `type` that is none of those `known`.
    fn unknown(&self, known: &str) -> ApiError {
        let (param, kind) = (self.at("type"), self.kind().unwrap_or_default());
        ApiError::bad_request("unsupported_parameter", format!("`{param}` is \"{kind:.100}\"; use {known}")).at(param)
    }

    /// As a chat's tool.
    fn into_tool(mut self, schema: &str) -> Result<Value, ApiError> {
        let mut function = json!({"name": self.string("name")?});
        for (own, inner) in [("description", "description"), (schema, "parameters")] {
            if let Some(value) = self.fields.swap_remove(own).filter(|value| !value.is_null()) {
                function[inner] = value;
            }
        }
        Ok(wrapped(function))
    }
}

/// Of a string, or of a list of text parts.
fn text(content: Value, param: String) -> Result<String, ApiError> {
    let of_part = |part: Result<Part, ApiError>| match part? {
        mut part if part.kind() == Some("refusal") => part.string("refusal"),
        mut part if part.fields.contains_key("text") => part.string("text"),
        part => Err(part.unknown("text, since images, audio and files are not supported")),
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(_) => {
            Ok(Part::list(content, param, MAX_MESSAGES)?.map(of_part).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        _ => Err(ApiError::invalid(&param, "must be a string or a list of text parts")),
    }
}

/// A chat's messages. What the assistant has thought, said and called in a row is one of them.
#[derive(Default)]
struct History(Vec<Value>);

impl History {
    fn push(&mut self, role: &str, content: String) -> &mut Value {
        self.0.push_mut(Value::from_iter([("role", role.to_owned()), ("content", content)]))
    }

    fn assistant(&mut self) -> &mut Value {
        match self.0.len().checked_sub(1).filter(|last| self.0[*last]["role"] == "assistant") {
            Some(last) => &mut self.0[last],
            None => self.push("assistant", String::new()),
        }
    }

    /// To the assistant's `content` or `reasoning_content`.
    fn append(&mut self, field: &str, more: String) {
        match &mut self.assistant()[field] {
            _ if more.is_empty() => {}
            Value::String(text) if !text.is_empty() => text.extend(["\n", &more]),
            empty => *empty = more.into(),
        }
    }

    fn call(&mut self, id: String, name: String, arguments: Value) {
        let mut call = wrapped(Value::from_iter([("name", name.into()), ("arguments", arguments)]));
        call["id"] = id.into();
        match &mut self.assistant()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = vec![call].into(),
        }
    }

    fn result(&mut self, id: String, content: String) -> &mut Value {
        let message = self.push("tool", content);
        message["tool_call_id"] = id.into();
        message
    }
}

impl Body {
    pub(super) fn translate(&mut self) -> Result<(), ApiError> {
        match self.protocol {
            Protocol::OpenAi => return Ok(()),
            Protocol::Responses => self.translate_responses()?,
            Protocol::Anthropic => self.translate_anthropic()?,
        }
        const USE_CHAT: &str = "use /v1/chat/completions";
        self.refuse([
            ("n", json!(1), USE_CHAT),
            ("logprobs", json!(false), USE_CHAT),
            ("top_logprobs", json!(0), USE_CHAT),
            ("functions", json!([]), "use `tools`"),
        ])
    }

    fn part(&mut self, name: &str) -> Result<Option<Part>, ApiError> {
        Some(self.remove(name)).filter(|it| !it.is_null()).map(|it| Part::new(it, name.into())).transpose()
    }

    fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.extend(Some((name.to_owned(), value.into())).filter(|(_, value)| !value.is_null()));
    }

    fn parsed_tools(&mut self) -> Result<Value, ApiError> {
        self.tools.take().map_or(Ok(json!([])), |text| serde_json::from_slice(&text).map_err(invalid_json))
    }

    fn set_tools(&mut self, own: Value, translate: fn(Part) -> Result<Value, ApiError>) -> Result<(), ApiError> {
        let tools = Part::list(own, "tools".into(), MAX_TOOLS)?.map(|tool| translate(tool?));
        self.tools = Some(tools.collect::<Result<Value, _>>()?.to_string().into());
        Ok(())
    }

    /// Both APIs have the schema one level higher than a chat.
    fn set_format(&mut self, mut holder: Part) -> Result<(), ApiError> {
        let format = holder.take("format");
        if !format.is_null() {
            let mut format = Part::new(format, holder.at("format"))?;
            let schema = Value::from_iter([("schema", format.take("schema"))]);
            self.set("response_format", Value::from_iter([("type", format.take("type")), ("json_schema", schema)]));
        }
        Ok(())
    }
}
