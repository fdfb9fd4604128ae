//! `tools` and `tool_choice`, and the older `functions`: which calls a reply may hold.

use std::sync::Arc;

use rouse_grammar::Refusal;
use serde_json::Value;

use super::toolset::{Toolset, Toolsets};
use super::{Api, Body};
use crate::dialect::Rules;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::schema::{Schema, Schemas};

/// Runs the checks of all that `param` holds. `culprit` says what was being compiled when a limit was reached.
pub(super) fn within_limits<T: Send + 'static>(
    param: &str,
    culprit: impl FnOnce() -> String,
    checks: impl Fn() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    rouse_grammar::limited(checks).map_err(|refusal| match refusal {
        Refusal::Busy => ApiError::schemas_busy(format!("{refusal}; try again")),
        _ => {
            let message = format!("`{param}` cannot be compiled: {refusal}; simplify {}", culprit());
            ApiError::bad_request("invalid_schema", message).at(param)
        }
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

/// `json!` would copy `function`.
pub fn wrapped(function: Value) -> Value {
    Value::from_iter([("type", "function".into()), ("function", function)])
}

impl Body {
    /// Rewrites `functions` and `function_call` as tools. Returns whether the reply is to have the older form too.
    pub fn modernise(&mut self) -> Result<bool, ApiError> {
        let (functions, choice) = (self.take::<Vec<Value>>("functions")?, self.take::<Value>("function_call")?);
        let Some(functions) = functions.filter(|functions| !functions.is_empty()) else { return Ok(false) };
        if self.tools.is_some() {
            return Err(ApiError::invalid("functions", "cannot be used together with `tools`; move them there"));
        }
        let choice = choice.map(|choice| if choice.is_object() { wrapped(choice) } else { choice });
        self.tools = Some(functions.into_iter().map(wrapped).collect::<Value>().to_string().into());
        let fields = [("tool_choice", choice.into()), ("parallel_tool_calls", false.into())];
        self.fields.extend(fields.map(|(name, value)| (name.to_owned(), value)));
        Ok(true)
    }

    /// The tools, and the rules that follow.
    pub fn rules(
        &mut self,
        api: Api,
        frontend: &Frontend,
        known: &Toolsets,
        tenant: &str,
    ) -> Result<(Arc<Toolset>, Rules), ApiError> {
        let read = |text: Vec<u8>| {
            self.known_tools.take().map_or_else(|| known.get(&text, frontend, tenant, self.slims_schemas), Ok)
        };
        let offered = self.tools.take().map(read).transpose()?.unwrap_or_default();
        if api == Api::Completion && !offered.tools.is_empty() {
            return Err(ApiError::unsupported("tools", "use /v1/chat/completions"));
        }
        let mut rules = Rules {
            has_seen_tools: !offered.tools.is_empty(),
            tools: offered.tools.clone(),
            must_call: false,
            parallel: self.take("parallel_tool_calls")?.unwrap_or(true),
            answer: self.answer(&known.schemas)?,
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
