//! A request to OpenAI's `/v1/responses`.

use serde_json::{Value, json};

use super::{Body, History, MAX_MESSAGES, MAX_TOOLS, Part, text, wrapped};
use crate::error::ApiError;

const NOTHING_IS_STORED: &str = "nothing is stored here, so send the whole conversation in `input`";

fn add(history: &mut History, mut item: Part) -> Result<(), ApiError> {
    match item.kind().unwrap_or("message") {
        "message" => match (item.take("role").as_str(), item.text("content")?) {
            (Some("assistant"), text) => history.append("content", text),
            (Some(role @ ("user" | "system" | "developer")), text) => _ = history.push(role, text),
            _ => {
                return Err(ApiError::invalid(
                    &item.at("role"),
                    r#"must be "user", "assistant", "system" or "developer""#,
                ));
            }
        },
        "reasoning" => history.append("reasoning_content", item.text("content")?),
        "function_call" => history.call(item.string("call_id")?, item.string("name")?, item.take("arguments")),
        "function_call_output" => _ = history.result(item.string("call_id")?, item.text("output")?),
        "item_reference" => return Err(ApiError::unsupported(&item.param, NOTHING_IS_STORED)),
        _ => return Err(item.unknown(r#""message", "function_call", "function_call_output" or "reasoning""#)),
    }
    Ok(())
}

fn tool(tool: Part) -> Result<Value, ApiError> {
    match tool.kind() {
        Some("function") => tool.into_tool("parameters"),
        _ => Err(tool.unknown(r#""function", since the server has no tools of its own"#)),
    }
}

fn tool_choice(choice: Value) -> Result<Value, ApiError> {
    let named = |mut tool: Part| Ok(wrapped(json!({"name": tool.string("name")?})));
    let mut choice = match choice {
        Value::Null => return Ok(choice),
        Value::String(ref mode) if ["auto", "none", "required"].contains(&mode.as_str()) => return Ok(choice),
        Value::Object(_) => Part::new(choice, "tool_choice".into())?,
        _ => return Err(ApiError::invalid("tool_choice", r#"must be "auto", "none", "required" or an object"#)),
    };
    match choice.kind() {
        Some("function") => named(choice),
        Some("allowed_tools") => {
            let tools = Part::list(choice.take("tools"), choice.at("tools"), MAX_TOOLS)?.map(|tool| named(tool?));
            let allowed = json!({"mode": choice.take("mode"), "tools": tools.collect::<Result<Value, _>>()?});
            Ok(json!({"type": "allowed_tools", "allowed_tools": allowed}))
        }
        _ => Err(choice.unknown(r#""function" or "allowed_tools""#)),
    }
}

impl Body {
    /// The request's settings, which a response repeats.
    fn echoed(&self, tools: &Value) -> String {
        let settings = [
            ("instructions", "null"),
            ("max_output_tokens", "null"),
            ("metadata", "{}"),
            ("parallel_tool_calls", "true"),
            ("reasoning", "null"),
            ("temperature", "null"),
            ("text", r#"{"format":{"type":"text"}}"#),
            ("tool_choice", r#""auto""#),
            ("top_p", "null"),
        ];
        let field = |(name, usual): (&str, &str)| match self.peek(name) {
            Value::Null => format!(r#""{name}":{usual},"#),
            value => format!(r#""{name}":{value},"#),
        };
        settings.map(field).concat() + &format!(r#""tools":{tools}"#)
    }

    pub(super) fn translate_responses(&mut self) -> Result<(), ApiError> {
        self.refuse([
            ("previous_response_id", Value::Null, NOTHING_IS_STORED),
            ("conversation", Value::Null, NOTHING_IS_STORED),
            ("prompt", Value::Null, NOTHING_IS_STORED),
            ("background", json!(false), "use `stream`"),
        ])?;
        let tools = self.parsed_tools()?;
        self.echo = self.echoed(&tools);
        self.set_tools(tools, tool)?;

        let (mut history, instructions) =
            (History::default(), text(self.remove("instructions"), "instructions".into())?);
        if !instructions.is_empty() {
            history.push("system", instructions);
        }
        match self.remove("input") {
            Value::String(text) => _ = history.push("user", text),
            items @ Value::Array(_) => {
                Part::list(items, "input".into(), MAX_MESSAGES)?.try_for_each(|item| add(&mut history, item?))?;
            }
            _ => return Err(ApiError::invalid("input", "must be a string or a list of items")),
        }
        self.set("messages", history.0);

        let (choice, max_tokens) = (tool_choice(self.remove("tool_choice"))?, self.remove("max_output_tokens"));
        let effort = self.part("reasoning")?.map(|mut reasoning| reasoning.take("effort"));
        self.set("tool_choice", choice);
        self.set("max_tokens", max_tokens);
        self.set("reasoning_effort", effort);
        self.part("text")?.map_or(Ok(()), |text| self.set_format(text))
    }
}
