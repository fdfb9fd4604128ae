//! A request's tools as a template sees them. They are kept from turn to turn, and with them each one's JSON.

use std::sync::{Arc, OnceLock};

use minijinja::value::{Enumerator, Object};
use serde_json::Value;

/// For one template, with users' strings marked.
pub struct Shown {
    pub(super) marked: Vec<Value>,
    variable: OnceLock<minijinja::Value>,
}

impl From<Vec<Value>> for Shown {
    fn from(marked: Vec<Value>) -> Self {
        Self { marked, variable: OnceLock::new() }
    }
}

impl Shown {
    /// `adapt` gives the list that the template is to see, or null.
    pub(super) fn variable(&self, adapt: impl FnOnce() -> Value) -> &minijinja::Value {
        let wrap = |tool: &Value| Tool { fields: minijinja::Value::from_serialize(tool), json: OnceLock::new() };
        self.variable.get_or_init(|| match adapt() {
            Value::Array(tools) => tools.iter().map(wrap).map(minijinja::Value::from_object).collect(),
            none => minijinja::Value::from_serialize(none),
        })
    }
}

/// A map like any other to the template.
#[derive(Debug)]
pub struct Tool {
    fields: minijinja::Value,
    /// What `tojson` makes of it without options.
    pub json: OnceLock<minijinja::Value>,
}

impl Object for Tool {
    fn get_value(self: &Arc<Self>, key: &minijinja::Value) -> Option<minijinja::Value> {
        self.fields.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.fields.as_object().map_or(Enumerator::Empty, |fields| fields.enumerate())
    }
}
