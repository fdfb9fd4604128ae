//! A list of tools, checked and made ready for a model. An agent sends the same one at every turn, so it is kept by
//! its text, and then not even parsed again.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use super::tools::{check_schema, within_limits};
use super::{invalid_json, typed};
use crate::dialect::{Syntax, Tool};
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::memo::{self, Memo};
use crate::prompt::Labelled;
use crate::schema::{self, Schemas};

pub(super) const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 256;
/// Of the text of the lists that are kept, each of which counts for at least the second. They take some tens of times as
/// much memory.
const MAX_KEPT_BYTES: usize = 1 << 20;
const ENTRY_BYTES: usize = 1 << 10;

#[derive(Default)]
pub struct Toolset {
    pub tools: Vec<Tool>,
    /// With users' strings marked.
    pub shown: Labelled,
    /// Whether less is shown than was sent.
    pub is_slimmed: bool,
    /// The first that was asked for, and all else that it depends on.
    grammar: OnceLock<(Choices, Option<String>)>,
}

/// Which of the tools may be called, `must_call`, `parallel`, and how the reply begins with reasoning.
type Choices = (Vec<String>, bool, bool, Option<bool>);

fn choices(Syntax { rules, thinking, .. }: &Syntax) -> Choices {
    let names = rules.tools.iter().map(|tool| tool.name.clone()).collect();
    (names, rules.must_call, rules.parallel, thinking.map(|it| it.is_open))
}

fn key(text: &[u8], frontend: &Frontend, tenant: &str, slims: bool) -> blake3::Hash {
    memo::key(&format!("{} {slims} {tenant}", frontend.id), text)
}

impl Toolset {
    /// Whether [`Self::grammar`] has no schema to write.
    pub fn has_grammar(&self, syntax: &Syntax) -> bool {
        let is_kept = || self.grammar.get().is_some_and(|(first, _)| *first == choices(syntax));
        syntax.rules.answer.is_none() && (syntax.rules.tools.is_empty() || is_kept())
    }

    /// Of a reply to a request with these tools.
    pub fn grammar(&self, syntax: &Syntax) -> Option<String> {
        let write = || syntax.format().as_ref().map(schema::grammar);
        if syntax.rules.answer.is_some() || syntax.rules.tools.is_empty() {
            return write();
        }
        let own = choices(syntax);
        let (first, grammar) = self.grammar.get_or_init(|| (own.clone(), write()));
        if *first == own { grammar.clone() } else { write() }
    }
}

/// All that a gateway remembers of users' schemas.
pub struct Toolsets {
    pub schemas: Schemas,
    kept: Memo<Arc<Toolset>>,
}

impl Toolsets {
    pub fn new() -> Self {
        Self { schemas: Schemas::new(), kept: Memo::new(MAX_KEPT_BYTES) }
    }

    /// As [`Self::get`], if they are kept.
    pub fn find(&self, text: &[u8], frontend: &Frontend, tenant: &str, slims: bool) -> Option<Arc<Toolset>> {
        self.kept.get(&key(text, frontend, tenant, slims))
    }

    /// `text` is the JSON of `tools`.
    pub fn get(&self, text: &[u8], frontend: &Frontend, tenant: &str, slims: bool) -> Result<Arc<Toolset>, ApiError> {
        let key = key(text, frontend, tenant, slims);
        if let Some(known) = self.kept.get(&key) {
            return Ok(known);
        }
        let parsed = serde_json::from_slice(text).map_err(invalid_json)?;
        let offered: Vec<Value> = typed("tools", parsed)?.unwrap_or_default();
        if offered.len() > MAX_TOOLS {
            return Err(ApiError::invalid("tools", format!("may hold at most {MAX_TOOLS} tools")));
        }
        let offered = Arc::new(offered);
        let tools = self.check(&offered)?;
        let (mut offered, mut is_slimmed) = (Arc::unwrap_or_clone(offered), false);
        for tool in &mut offered {
            is_slimmed |= slims && schema::slim(&mut tool["function"]);
            tool["type"] = "function".into();
            frontend.tokenizer.mark_all(tool);
        }
        let new = Arc::new(Toolset { tools, shown: Labelled::new(&offered), is_slimmed, grammar: OnceLock::new() });
        self.kept.keep(key, new.clone(), text.len().max(ENTRY_BYTES));
        Ok(new)
    }

    fn check(&self, offered: &Arc<Vec<Value>>) -> Result<Vec<Tool>, ApiError> {
        let reached = Arc::new(AtomicUsize::new(0));
        let culprit = || {
            let name = offered[reached.load(Ordering::Relaxed)]["function"]["name"].as_str().unwrap_or_default();
            format!("the tool `{name:.MAX_NAME_BYTES$}`, at which that happened")
        };
        let (offered, schemas, reached) = (offered.clone(), self.schemas.clone(), reached.clone());
        within_limits("tools", culprit, move || check_tools(&offered, &schemas, &reached))
    }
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

fn check_tools(offered: &[Value], schemas: &Schemas, reached: &AtomicUsize) -> Result<Vec<Tool>, ApiError> {
    let mut tools: Vec<Tool> = Vec::new();
    for (index, offered) in offered.iter().enumerate() {
        reached.store(index, Ordering::Relaxed);
        let tool = check_tool(index, offered, schemas)?;
        if tools.iter().any(|earlier| earlier.name == tool.name) {
            return Err(ApiError::invalid("tools", format!("has two tools named `{}`; rename one", tool.name)));
        }
        tools.push(tool);
    }
    Ok(tools)
}
