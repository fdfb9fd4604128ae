//! A request to Anthropic's `/v1/messages`.

use serde_json::{Map, Value, json};

use super::{Body, History, MAX_MESSAGES, Part, text, wrapped};
use crate::error::ApiError;

fn blocks(message: &mut Part) -> Result<impl Iterator<Item = Result<Part, ApiError>> + use<>, ApiError> {
    let blocks = match message.take("content") {
        text @ Value::String(_) => vec![Value::from_iter([("type", "text".into()), ("text", text)])].into(),
        blocks => blocks,
    };
    Part::list(blocks, message.at("content"), MAX_MESSAGES)
}

/// Results come first, since they must follow their calls.
fn add_user(history: &mut History, mut message: Part) -> Result<(), ApiError> {
    let (mut texts, before) = (Vec::new(), history.0.len());
    for block in blocks(&mut message)? {
        let mut block = block?;
        match block.kind() {
            Some("text") => texts.push(block.string("text")?),
            Some("tool_result") => {
                let (id, content) = (block.string("tool_use_id")?, block.text("content")?);
                if block.take("is_error") == true {
                    // No template has a place for it.
                    history.result(id, format!("Error: {content}"))["is_error"] = true.into();
                } else {
                    history.result(id, content);
                }
            }
            _ => return Err(block.unknown(r#""text" or "tool_result", since images and documents are not supported"#)),
        }
    }
    if !texts.is_empty() || history.0.len() == before {
        history.push("user", texts.join("\n"));
    }
    Ok(())
}

fn add_assistant(history: &mut History, mut message: Part) -> Result<(), ApiError> {
    history.assistant();
    for block in blocks(&mut message)? {
        let mut block = block?;
        match block.kind() {
            Some("text") => history.append("content", block.string("text")?),
            Some("thinking") => history.append("reasoning_content", block.string("thinking")?),
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                history.call(block.string("id")?, block.string("name")?, block.take("input").to_string().into());
            }
            _ => return Err(block.unknown(r#""text", "thinking" or "tool_use""#)),
        }
    }
    Ok(())
}

fn tool(tool: Part) -> Result<Value, ApiError> {
    match tool.kind() {
        None | Some("custom") => tool.into_tool("input_schema"),
        _ => Err(tool.unknown(r#""custom" and an `input_schema`, since the server has no tools of its own"#)),
    }
}

impl Body {
    fn set_history(&mut self) -> Result<(), ApiError> {
        let (mut history, mut system) = (History::default(), self.remove("system"));
        // Claude Code begins with a block that differs in each request, so no two prompts would share a prefix.
        let is_header = |it: &Value| it["text"].as_str().is_some_and(|it| it.starts_with("x-anthropic-billing-header"));
        system.as_array_mut().into_iter().for_each(|blocks| blocks.retain(|it| !is_header(it)));
        let system = text(system, "system".into())?;
        if !system.is_empty() {
            history.push("system", system);
        }
        for message in Part::list(self.remove("messages"), "messages".into(), MAX_MESSAGES)? {
            let mut message = message?;
            match message.take("role").as_str() {
                Some("user") => add_user(&mut history, message)?,
                Some("assistant") => add_assistant(&mut history, message)?,
                Some("system") => _ = history.push("system", message.text("content")?),
                _ => return Err(ApiError::invalid(&message.at("role"), r#"must be "user", "assistant" or "system""#)),
            }
        }
        self.continues_reply = history.0.last().is_some_and(|last| last["role"] == "assistant");
        self.set("messages", history.0);
        Ok(())
    }

    fn set_tool_choice(&mut self) -> Result<(), ApiError> {
        let Some(mut choice) = self.part("tool_choice")? else { return Ok(()) };
        let inner = match choice.kind() {
            Some(same @ ("auto" | "none")) => same.into(),
            Some("any") => "required".into(),
            Some("tool") => wrapped(json!({"name": choice.string("name")?})),
            _ => return Err(choice.unknown(r#""auto", "any", "tool" or "none""#)),
        };
        self.set("tool_choice", inner);
        self.set("parallel_tool_calls", choice.take("disable_parallel_tool_use") != true);
        Ok(())
    }

    fn set_thinking(&mut self) -> Result<(), ApiError> {
        let thinks = match self.part("thinking")? {
            None if self.has("reasoning_effort") => return Ok(()),
            // This API's clients take the first block for the answer.
            None => false,
            Some(thinking) => match thinking.kind() {
                Some("enabled" | "adaptive") => true,
                Some("disabled") => false,
                _ => return Err(thinking.unknown(r#""enabled", "adaptive" or "disabled""#)),
            },
        };
        let mut variables: Map<String, Value> = self.take("chat_template_kwargs")?.unwrap_or_default();
        variables.entry("enable_thinking").or_insert(thinks.into());
        self.set("chat_template_kwargs", variables);
        Ok(())
    }

    pub(super) fn translate_anthropic(&mut self) -> Result<(), ApiError> {
        self.refuse([
            ("mcp_servers", json!([]), "run the tools in the client"),
            ("container", Value::Null, "run the tools in the client"),
            ("output_format", Value::Null, "use `output_config.format`"),
        ])?;
        let tools = self.parsed_tools()?;
        self.set_tools(tools, tool)?;
        self.set_history()?;
        self.set_tool_choice()?;
        let (stop, user) = (self.remove("stop_sequences"), self.part("metadata")?.map(|mut it| it.take("user_id")));
        self.set("stop", stop);
        self.set("user", user);
        if let Some(mut output) = self.part("output_config")? {
            self.set("reasoning_effort", output.take("effort"));
            self.set_format(output)?;
        }
        self.set_thinking()
    }
}
