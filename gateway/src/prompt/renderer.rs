//! A model's own chat template, in the Jinja environment that `transformers` gives it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;

use minijinja::{Environment, Error, ErrorKind};
use rouse_api::ToolFormat;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::adapt::{Adapter, simplify};
use super::habits::Habits;
use super::python_json::tojson;
use super::python_text;
use super::shown::Shown;
use crate::dialect::Dialect;

const CHAT: &str = "chat";
const TOOL: &str = "tool";
/// Of a template's own words in an error.
const MAX_COMPLAINT_CHARACTERS: usize = 500;

/// All that a renderer is made from.
#[derive(Deserialize, Serialize)]
pub struct Recipe {
    pub chat: Option<String>,
    pub tool: Option<String>,
    pub special_tokens: BTreeMap<String, String>,
    pub format: ToolFormat,
}

/// Why there is no prompt.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Refusal {
    Missing,
    Unreadable(String),
    Objection(String),
    /// Of what it took too much.
    Excess(String),
}

pub struct Renderer {
    jinja: Environment<'static>,
    has_tool_template: bool,
    special_tokens: BTreeMap<String, String>,
    format: ToolFormat,
    /// Without tools, and with them.
    habits: [OnceCell<Habits>; 2],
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

impl Renderer {
    /// Templates are compiled on first use.
    pub fn new(Recipe { chat, tool, special_tokens, format }: Recipe) -> Self {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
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
        let has_tool_template = tool.is_some();
        jinja.set_loader(move |name| {
            Ok(if name == TOOL { &tool } else { &chat }.as_deref().map(without_generation_tags))
        });
        Self { jinja, has_tool_template, special_tokens, format, habits: Default::default() }
    }

    /// For each run of the template.
    pub fn allow_instructions(&mut self, count: u64) {
        self.jinja.set_fuel(Some(count));
    }

    fn habits(&self, name: &str, has_tools: bool) -> Result<&Habits, Refusal> {
        let (known, dialect) = (&self.habits[usize::from(has_tools)], Dialect::of(self.format));
        if let Some(habits) = known.get() {
            return Ok(habits);
        }
        let excess = RefCell::new(None);
        let render = |messages, tools| {
            let mut excess = excess.borrow_mut();
            match excess.is_none().then(|| self.render(name, &self.variables(messages, tools, Map::new())))? {
                Err(refusal @ Refusal::Excess(_)) => excess.replace(refusal).and(None),
                outcome => outcome.ok(),
            }
        };
        let trigger = *dialect.triggers.first().unwrap_or(&dialect.headers[0]);
        let habits = Habits::of(render, has_tools, (self.format != ToolFormat::Generic).then_some(trigger));
        excess.into_inner().map_or_else(|| Ok(known.get_or_init(|| habits)), Err)
    }

    /// The prompt, and all that the template was given for it. `extra` is what the client passes to the template.
    pub fn prompt(
        &self,
        messages: Vec<Value>,
        tools: &Shown,
        extra: Map<String, Value>,
    ) -> Result<(String, minijinja::Value), Refusal> {
        let (dialect, has_tools) = (Dialect::of(self.format), !tools.marked.is_empty());
        let name = if self.has_tool_template && has_tools && self.format != ToolFormat::Generic { TOOL } else { CHAT };
        let habits = self.habits(name, has_tools)?;
        let adapter = Adapter { habits, dialect };
        let adapted_tools = || adapter.tools(tools.marked.clone());
        let mut json = self.variables(adapter.messages(messages, &tools.marked).into(), Value::Null, extra);
        let shown = tools.variable(adapted_tools);
        let convert = |(name, value): (&String, &Value)| {
            (name.clone(), if name == "tools" { shown.clone() } else { minijinja::Value::from_serialize(value) })
        };
        let attempt = |variables| self.render(name, &variables).map(|prompt| (prompt, variables));
        attempt(json.iter().map(convert).collect::<minijinja::Value>()).or_else(|refusal| {
            if let Refusal::Excess(_) = refusal {
                return Err(refusal);
            }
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

    fn render(&self, name: &str, variables: &impl Serialize) -> Result<String, Refusal> {
        let brief = |text: String| format!("{text:.MAX_COMPLAINT_CHARACTERS$}");
        let template = self.jinja.get_template(name).map_err(|error| match error.kind() {
            ErrorKind::TemplateNotFound => Refusal::Missing,
            _ => Refusal::Unreadable(brief(error.to_string())),
        })?;
        template.render(variables).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => Refusal::Excess("instructions".into()),
            kind => Refusal::Objection(brief(error.detail().map_or_else(|| kind.to_string(), str::to_owned))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_sees_what_it_would_in_python() {
        let source = "{% if tools is iterable %}tools{% endif %}\n  {% generation %}{{ ' a '.strip() }}{{ eos_token }}{%- endgeneration %}";
        let special_tokens = [("eos_token".into(), "</s>".into())].into();
        let template =
            Renderer::new(Recipe { chat: Some(source.into()), tool: None, special_tokens, format: ToolFormat::Hermes });
        for (tools, want) in [(Value::Null, "a</s>"), (serde_json::json!([]), "toolsa</s>")] {
            assert_eq!(template.render(CHAT, &template.variables(Value::Null, tools, Map::new())).unwrap(), want);
        }
    }
}
