//! A model's own chat template, in the Jinja environment that `transformers` gives it.

use std::collections::BTreeMap;

use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::python_json::tojson;
use crate::error::ApiError;

/// Ends a template that loops without end. Real ones use some hundreds of instructions a message.
const MAX_INSTRUCTIONS: u64 = 20_000_000;
const CHAT: &str = "chat";
const TOOL: &str = "tool";

pub struct Template {
    jinja: Environment<'static>,
    has_tool_template: bool,
    /// Whether it takes a past turn's reasoning apart from its content.
    pub knows_reasoning: bool,
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

impl Template {
    /// Templates are compiled on first use, so a missing or broken one leaves completions working.
    pub fn new(chat: Option<String>, tool: Option<String>, special_tokens: BTreeMap<String, String>) -> Self {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_fuel(Some(MAX_INSTRUCTIONS));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // In Jinja2, none is not iterable.
        jinja.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_filter("tojson", tojson);
        jinja.add_function("strftime_now", strftime_now);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        special_tokens.into_iter().for_each(|(name, spelling)| jinja.add_global(name, spelling));
        let has_tool_template = tool.is_some();
        let knows_reasoning = chat.iter().chain(&tool).any(|source| source.contains("reasoning_content"));
        jinja.set_loader(move |name| Ok(if name == TOOL { tool.clone() } else { chat.clone() }));
        Self { jinja, has_tool_template, knows_reasoning }
    }

    /// `variables` holds `messages`, `tools` and whatever else the client passed.
    pub fn render(&self, mut variables: Map<String, Value>) -> Result<String, ApiError> {
        let name =
            if self.has_tool_template && variables.get("tools").is_some_and(Value::is_array) { TOOL } else { CHAT };
        let template = self.jinja.get_template(name).map_err(|error| {
            let cause = match error.kind() {
                ErrorKind::TemplateNotFound => "the model has no chat template".to_owned(),
                _ => format!("the model's chat template cannot be read ({error})"),
            };
            ApiError::bad_request(
                "no_chat_template",
                format!(
                    "{cause}; use /v1/completions, or put a chat_template.jinja in its checkpoint and restart Rouse"
                ),
            )
        })?;
        variables.insert("add_generation_prompt".to_owned(), true.into());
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
        let source =
            "{% if tools is iterable %}tools{% endif %}\n  {% if true %}{{ ' a '.strip() }}{{ eos_token }}{% endif %}";
        let template = Template::new(Some(source.into()), None, [("eos_token".into(), "</s>".into())].into());
        for (tools, want) in [(Value::Null, "a</s>"), (serde_json::json!([]), "toolsa</s>")] {
            assert_eq!(template.render([("tools".to_owned(), tools)].into_iter().collect()).unwrap(), want);
        }
    }
}
