//! What tools have returned, by who asked and what for. It is only in this gateway's memory.

use std::sync::Arc;
use std::time::Duration;

use rouse_api::keys::Key;
use rouse_api::rpc::Handling;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::memo::Memo;
use crate::request::ToolResult;

/// Each counts for its text and the second. Beyond it, those least recently used are forgotten.
const MAX_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 256;
/// Larger ones are not remembered.
const MAX_RESULT_BYTES: usize = 64 << 10;
const MAX_ARGUMENT_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Remembered {
    /// The same for every call that is the same.
    pub call: blake3::Hash,
    pub content: Arc<str>,
    pub since: Instant,
}

pub struct Results(Memo<Remembered>);

/// A key's users are kept apart too, where it names them.
pub fn scope(key: &Key, model: &str, user: &Value) -> blake3::Hash {
    blake3::hash(json!([key.name, key.sha256, model, user]).to_string().as_bytes())
}

/// Writes whole numbers in one way. Returns false if one may have lost digits, and so could pass for another.
fn settle_numbers(value: &mut Value) -> bool {
    match value {
        Value::Array(items) => items.iter_mut().all(settle_numbers),
        Value::Object(fields) => fields.values_mut().all(settle_numbers),
        _ => {
            let Some(whole) = value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0) else {
                return true;
            };
            *value = (whole as i64).into();
            whole.abs() < 2f64.powi(53)
        }
    }
}

fn call_hash(scope: &blake3::Hash, name: &str, arguments: &str) -> Option<blake3::Hash> {
    let text = Some(arguments.trim()).filter(|text| text.len() <= MAX_ARGUMENT_BYTES)?;
    let mut arguments: Value = serde_json::from_str(if text.is_empty() { "{}" } else { text }).ok()?;
    arguments.sort_all_objects();
    let is_exact = settle_numbers(&mut arguments);
    is_exact.then(|| blake3::keyed_hash(scope.as_bytes(), json!([name, arguments]).to_string().as_bytes()))
}

/// As the model is shown it.
fn text_of(content: &Value) -> Option<String> {
    let parts = || content.as_array()?.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>();
    let parts = content.as_str().map(|text| vec![text]).or_else(parts)?;
    (parts.iter().map(|part| part.len() + 1).sum::<usize>() <= MAX_RESULT_BYTES).then(|| parts.join("\n"))
}

impl Results {
    pub fn new() -> Self {
        Self(Memo::new(MAX_BYTES))
    }

    pub fn learn(&self, scope: &blake3::Hash, handling: &Handling, results: &[ToolResult<'_>]) {
        let read = |ToolResult { function, content, .. }: &ToolResult<'_>| {
            let name = function["name"].as_str().filter(|name| handling.result_lifetimes_ms.contains_key(*name))?;
            let call = call_hash(scope, name, function["arguments"].as_str()?)?;
            Some(Remembered { call, content: text_of(content)?.into(), since: Instant::now() })
        };
        for result in results.iter().filter_map(read) {
            let (call, bytes) = (result.call, result.content.len() + ENTRY_BYTES);
            self.0.keep(call, result, bytes);
        }
    }

    pub fn get(&self, scope: &blake3::Hash, handling: &Handling, name: &str, arguments: &str) -> Option<Remembered> {
        let lifetime = Duration::from_millis(*handling.result_lifetimes_ms.get(name)?);
        self.0.get(&call_hash(scope, name, arguments)?).filter(|result| result.since.elapsed() < lifetime)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_result_is_found_for_the_same_call_of_the_same_caller_within_its_lifetime() {
        let lifetimes = |names: &[&str]| Handling {
            result_lifetimes_ms: names.iter().map(|name| ((*name).to_owned(), 60_000)).collect(),
            ..Handling::default()
        };
        let of = |key: &str, model, user: Value| {
            scope(&Key { name: key.into(), tenant: Some("t".into()), ..Key::default() }, model, &user)
        };
        let (results, own, arguments) =
            (Results::new(), of("k", "m", Value::Null), r#"{"a": 1, "b": {"c": "é", "d": [2.0]}}"#);
        let (large, text) = (json!("a".repeat(MAX_RESULT_BYTES)), json!([{"type": "text", "text": "x"}]));
        let huge = r#"{"a": 100000000000000000001}"#;
        for (name, arguments, content) in
            [("f", arguments, &text), ("g", arguments, &text), ("f", huge, &text), ("f", "", &large)]
        {
            let function = &json!({"name": name, "arguments": arguments});
            results.learn(&own, &lifetimes(&["f"]), &[ToolResult { call_id: "", function, content }]);
        }
        let get =
            |scope, name, arguments| results.get(&scope, &lifetimes(&["f", "g"]), name, arguments).map(|it| it.content);
        tokio::time::advance(Duration::from_secs(59)).await;
        assert_eq!(get(own, "f", r#"{"b":{"d":[2],"c":"\u00e9"},"a":1.0}"#).as_deref(), Some("x"));
        for (scope, name, arguments) in [
            (of("l", "m", Value::Null), "f", arguments),
            (of("k", "n", Value::Null), "f", arguments),
            (of("k", "m", "u".into()), "f", arguments),
            (own, "g", arguments),
            (own, "f", r#"{"a": 1}"#),
            (own, "f", r#"{"a": 100000000000000000002}"#),
            (own, "f", "{}"),
        ] {
            assert_eq!(get(scope, name, arguments), None, "{name} {arguments}");
        }
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(get(own, "f", arguments), None);
    }
}
