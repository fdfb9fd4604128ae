//! A model's own chat template, in the Jinja environment that `transformers` gives it.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use minijinja::{Environment, Error, ErrorKind};
use rouse_api::ToolFormat;
use serde_json::{Map, Value};

use super::adapt::{Adapter, simplify};
use super::habits::Habits;
use super::python_json::tojson;
use super::python_text;
use super::shown::Shown;
use crate::dialect::{Dialect, Reasoning};
use crate::error::ApiError;

/// Ends a template that loops without end. Real ones use some hundreds of instructions a message.
const MAX_INSTRUCTIONS: u64 = 20_000_000;
const CHAT: &str = "chat";
const TOOL: &str = "tool";

pub struct Template {
    jinja: Environment<'static>,
    has_tool_template: bool,
    special_tokens: BTreeMap<String, String>,
    format: ToolFormat,
    /// Without tools, and with them.
    habits: [OnceLock<Habits>; 2],
    pub reasoning: Option<&'static Reasoning>,
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn from_json(text: &str) -> Result<minijinja::Value, Error> {
    let value: Value =
        serde_json::from_str(text).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(minijinja::Value::from_serialize(value))
}

/// `transformers` has a tag that marks the assistant's text for training, and changes nothing in it.
fn without_generation_tags(source: &str) -> String {
    let plain = |rest: &str| match rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => rest.replacen("generation", "if true", 1),
        Some("endgeneration") => rest.replacen("endgeneration", "endif", 1),
        _ => rest.to_owned(),
    };
    source.split("{%").map(plain).collect::<Vec<_>>().join("{%")
}

impl Template {
    /// Templates are compiled on first use, so a missing or broken one leaves completions working.
    pub fn new(
        chat: Option<String>,
        tool: Option<String>,
        special_tokens: BTreeMap<String, String>,
        format: ToolFormat,
    ) -> Self {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_fuel(Some(MAX_INSTRUCTIONS));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // In Jinja2, none is not iterable.
        jinja.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_filter("tojson", tojson);
        jinja.add_filter("from_json", from_json);
        jinja.add_filter("string", python_text::string);
        jinja.add_filter("trim", python_text::trim);
        jinja.set_formatter(|out, _, value| Ok(out.write_str(&python_text::string(value))?));
        jinja.add_function("strftime_now", strftime_now);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        let (has_tool_template, reasoning) =
            (tool.is_some(), chat.iter().chain(&tool).find_map(|it| Reasoning::taught_by(it)));
        jinja.set_loader(move |name| {
            Ok(if name == TOOL { &tool } else { &chat }.as_deref().map(without_generation_tags))
        });
        Self { jinja, has_tool_template, special_tokens, format, habits: Default::default(), reasoning }
    }

    pub fn dialect(&self) -> &'static Dialect {
        Dialect::of(self.format)
    }

    /// The prompt, and all that the template was given for it. `extra` is what the client passes to the template.
    pub fn prompt(
        &self,
        messages: Vec<Value>,
        tools: &Shown,
        extra: Map<String, Value>,
    ) -> Result<(String, minijinja::Value), ApiError> {
        let (dialect, has_tools) = (self.dialect(), !tools.marked.is_empty());
        let is_own_way = self.format != ToolFormat::Generic;
        let name = if self.has_tool_template && has_tools && is_own_way { TOOL } else { CHAT };
        let habits = self.habits[usize::from(has_tools)].get_or_init(|| {
            let render = |messages, tools| self.render(name, &self.variables(messages, tools, Map::new())).ok();
            Habits::of(render, has_tools, is_own_way.then(|| *dialect.triggers.first().unwrap_or(&dialect.headers[0])))
        });
        let adapter = Adapter { habits, dialect };
        let adapted_tools = || adapter.tools(tools.marked.clone());
        let mut json = self.variables(adapter.messages(messages, &tools.marked).into(), Value::Null, extra);
        let shown = tools.variable(adapted_tools);
        let convert = |(name, value): (&String, &Value)| {
            (name.clone(), if name == "tools" { shown.clone() } else { minijinja::Value::from_serialize(value) })
        };
        let attempt = |variables| self.render(name, &variables).map(|prompt| (prompt, variables));
        attempt(json.iter().map(convert).collect::<minijinja::Value>()).or_else(|refusal| {
            json["tools"] = adapted_tools();
            simplify(&mut json);
            attempt(minijinja::Value::from_serialize(&json)).map_err(|_| refusal)
        })
    }

    fn variables(&self, messages: Value, tools: Value, extra: Map<String, Value>) -> Map<String, Value> {
        let tokens = self.special_tokens.iter().map(|(name, spelling)| (name.clone(), spelling.as_str().into()));
        let own = [("messages", messages), ("tools", tools), ("add_generation_prompt", true.into())];
        tokens.chain(extra).chain(own.map(|(name, value)| (name.to_owned(), value))).collect()
    }

    fn render(&self, name: &str, variables: &impl serde::Serialize) -> Result<String, ApiError> {
        let template = self.jinja.get_template(name).map_err(|error| {
            let cause = match error.kind() {
                ErrorKind::TemplateNotFound => "the model has no chat template".to_owned(),
                _ => format!("the model's chat template cannot be read ({error})"),
            };
            ApiError::bad_request(
                "no_chat_template",
                format!("{cause}; use /v1/completions, or give its Model a `chatTemplate`"),
            )
        })?;
        template.render(variables).map_err(|error| {
            let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
            ApiError::invalid(
                "messages",
                format!("were refused by the model's chat template: {cause}; change them to suit it"),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_sees_what_it_would_in_python() {
        let source = "{% if tools is iterable %}tools{% endif %}\n  {% generation %}{{ ' a '.strip() }}{{ eos_token }}{%- endgeneration %}";
        let template =
            Template::new(Some(source.into()), None, [("eos_token".into(), "</s>".into())].into(), ToolFormat::Hermes);
        for (tools, want) in [(Value::Null, "a</s>"), (serde_json::json!([]), "toolsa</s>")] {
            assert_eq!(template.render(CHAT, &template.variables(Value::Null, tools, Map::new())).unwrap(), want);
        }
    }
}
