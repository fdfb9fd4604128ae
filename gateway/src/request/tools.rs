//! `tools` and `tool_choice`, and the older `functions`: which calls a reply may hold.

use std::sync::Arc;

use rouse_grammar::Refusal;
use serde_json::{Value, json};

use super::{Api, Body};
use crate::dialect::{Rules, Tool};
use crate::error::ApiError;
use crate::schema::{Schema, Schemas};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 256;

/// Runs the checks of all that `param` holds.
pub(super) fn within_limits<T: Send>(
    param: &str,
    checks: impl Fn() -> Result<T, ApiError> + Sync,
) -> Result<T, ApiError> {
    rouse_grammar::limited(checks).map_err(|refusal| match refusal {
        Refusal::Busy => ApiError::schemas_busy(format!("{refusal}; try again")),
        _ => ApiError::bad_request("invalid_schema", format!("`{param}` cannot be compiled: {refusal}; simplify it"))
            .at(param),
    })?
}

pub(super) fn check_schema(
    schemas: &Schemas,
    schema: &Value,
    param: &str,
    owner: &str,
) -> Result<Arc<Schema>, ApiError> {
    schemas.check(schema).map_err(|cause| {
        ApiError::bad_request(
            "invalid_schema",
            format!("the schema of {owner} cannot be used: {cause}; correct or simplify it"),
        )
        .at(param)
    })
}

fn check_tool(index: usize, offered: &Value, schemas: &Schemas) -> Result<Tool, ApiError> {
    let param = format!("tools[{index}]");
    if !offered["type"].is_null() && offered["type"] != "function" {
        return Err(ApiError::invalid(&format!("{param}.type"), "must be \"function\""));
    }
    let is_usable = |name: &&str| {
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(|c: char| c.is_control() || "\"\\".contains(c))
    };
    let name = offered["function"]["name"].as_str().filter(is_usable).ok_or_else(|| {
        ApiError::invalid(
            &format!("{param}.function.name"),
            format!("must be a name of 1 to {MAX_NAME_BYTES} bytes, without quotes, backslashes or control characters"),
        )
    })?;
    let param = format!("{param}.function.parameters");
    let schema = match &offered["function"]["parameters"] {
        Value::Object(schema) if !schema.is_empty() && schema.get("type").is_none_or(|kind| kind == "object") => {
            let mut schema = schema.clone();
            schema.entry("type").or_insert("object".into());
            schema.into()
        }
        none if none.is_null() || *none == json!({}) => {
            json!({"type": "object", "properties": {}, "additionalProperties": false})
        }
        _ => {
            let message =
                format!("the schema of the tool `{name}` must describe an object; give it \"type\": \"object\"");
            return Err(ApiError::bad_request("invalid_schema", message).at(param));
        }
    };
    Ok(Tool {
        name: name.to_owned(),
        parameters: check_schema(schemas, &schema, &param, &format!("the tool `{name}`"))?,
    })
}

fn check_tools(offered: &[Value], schemas: &Schemas) -> Result<Vec<Tool>, ApiError> {
    let mut tools: Vec<Tool> = Vec::new();
    for (index, offered) in offered.iter().enumerate() {
        let tool = check_tool(index, offered, schemas)?;
        if tools.iter().any(|earlier| earlier.name == tool.name) {
            return Err(ApiError::invalid("tools", format!("has two tools named `{}`; rename one", tool.name)));
        }
        tools.push(tool);
    }
    Ok(tools)
}

impl Body {
    /// Rewrites `functions` and `function_call` as tools. Returns whether the reply is to have the older form too.
    pub fn modernise(&mut self) -> Result<bool, ApiError> {
        let (functions, choice) = (self.take::<Vec<Value>>("functions")?, self.take::<Value>("function_call")?);
        let Some(functions) = functions.filter(|functions| !functions.is_empty()) else { return Ok(false) };
        if self.has("tools") {
            return Err(ApiError::invalid("functions", "cannot be used together with `tools`; move them there"));
        }
        let wrap = |function: Value| json!({"type": "function", "function": function});
        let choice = choice.map(|choice| if choice.is_object() { wrap(choice) } else { choice });
        let fields = [
            ("tools", functions.into_iter().map(wrap).collect()),
            ("tool_choice", choice.into()),
            ("parallel_tool_calls", false.into()),
        ];
        self.0.extend(fields.map(|(name, value)| (name.to_owned(), value)));
        Ok(true)
    }

    /// The tools as the client wrote them, for the template, and the rules that follow.
    pub fn rules(&mut self, api: Api, schemas: &Schemas) -> Result<(Vec<Value>, Rules), ApiError> {
        let mut offered: Vec<Value> = self.take("tools")?.unwrap_or_default();
        if api == Api::Completion && !offered.is_empty() {
            return Err(ApiError::unsupported("tools", "use /v1/chat/completions"));
        }
        if offered.len() > MAX_TOOLS {
            return Err(ApiError::invalid("tools", format!("may hold at most {MAX_TOOLS} tools")));
        }
        let tools = within_limits("tools", || check_tools(&offered, schemas))?;
        for tool in &mut offered {
            tool["type"] = "function".into();
        }

        let mut rules = Rules {
            has_seen_tools: !offered.is_empty(),
            tools,
            must_call: false,
            parallel: self.take("parallel_tool_calls")?.unwrap_or(true),
            answer: self.answer(schemas)?,
        };
        let choice = self.take::<Value>("tool_choice")?.unwrap_or("auto".into());
        match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some("auto"), _) => {}
            (Some("none"), _) => rules.tools.clear(),
            (Some("required"), _) => rules.must_call = true,
            _ if choice["type"] == "allowed_tools" => {
                let allowed = choice["allowed_tools"]["tools"].as_array().map_or(&[][..], Vec::as_slice);
                rules.tools.retain(|tool| allowed.iter().any(|it| it["function"]["name"] == tool.name));
                rules.must_call = choice["allowed_tools"]["mode"] == "required";
            }
            (_, Some(name)) => {
                rules.tools.retain(|tool| tool.name == name);
                (rules.must_call, rules.parallel) = (true, false);
            }
            _ => {
                return Err(ApiError::invalid(
                    "tool_choice",
                    r#"must be "auto", "none", "required" or {"type": "function", "function": {"name": …}}"#,
                ));
            }
        }
        if rules.must_call && rules.tools.is_empty() {
            return Err(ApiError::invalid(
                "tool_choice",
                format!("is {:.300}, but `tools` offers no such tool; add it there", choice.to_string()),
            ));
        }
        Ok((offered, rules))
    }
}
