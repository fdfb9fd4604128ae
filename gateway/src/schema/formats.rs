//! The formats of XGrammar's structural tags, of which grammars are made.

use serde_json::{Value, json};

pub fn constant(text: &str) -> Value {
    json!({"type": "const_string", "value": text})
}

pub fn regex(pattern: &str) -> Value {
    json!({"type": "regex", "pattern": pattern})
}

pub fn text_without(markers: &[&str]) -> Value {
    json!({"type": "any_text", "excludes": markers})
}

/// `json!` would copy all that is inside, at every level.
pub fn around(kind: &str, key: &str, inside: Value) -> Value {
    Value::from_iter([("type", kind.into()), (key, inside)])
}

pub fn optional(content: Value) -> Value {
    around("optional", "content", content)
}

pub fn repeated(content: Value) -> Value {
    around("star", "content", content)
}

fn group(kind: &str, mut elements: Vec<Value>) -> Value {
    match elements.len() {
        0 => constant(""),
        1 => elements.remove(0),
        _ => around(kind, "elements", elements.into()),
    }
}

pub fn sequence(elements: impl IntoIterator<Item = Value>) -> Value {
    group("sequence", elements.into_iter().filter(|element| element["value"] != "").collect())
}

pub fn either(elements: impl IntoIterator<Item = Value>) -> Value {
    group("or", elements.into_iter().collect())
}
