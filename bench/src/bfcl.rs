//! The built-in cases of the Berkeley Function Calling Leaderboard.

use std::str::FromStr;

use flate2::read::GzDecoder;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::score::Expected;

#[derive(Clone, Copy)]
pub struct Category {
    name: &'static str,
    cases: &'static [u8],
    /// `None` if the right reply calls nothing.
    answers: Option<&'static [u8]>,
}

macro_rules! packed {
    ($($path:literal),*) => { include_bytes!(concat!(env!("OUT_DIR"), "/data/", $($path,)* ".jsonl")) };
}

macro_rules! answered {
    ($name:literal) => {
        Category { name: $name, cases: packed!($name), answers: Some(packed!("answers/", $name)) }
    };
}

pub const CATEGORIES: [Category; 6] = [
    answered!("simple"),
    answered!("live_simple"),
    answered!("multiple"),
    answered!("parallel"),
    answered!("parallel_multiple"),
    Category { name: "irrelevance", cases: packed!("irrelevance"), answers: None },
];

impl FromStr for Category {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names = || format!("choose among {}", CATEGORIES.map(|category| category.name).join(", "));
        CATEGORIES.into_iter().find(|category| category.name == name).ok_or_else(names)
    }
}

#[derive(Deserialize)]
struct Case {
    id: String,
    question: [Value; 1],
    function: Vec<Value>,
}

#[derive(Deserialize)]
struct Answer {
    id: String,
    ground_truth: Vec<Value>,
}

fn lines<T: DeserializeOwned>(packed: &[u8]) -> Vec<T> {
    let text = std::io::read_to_string(GzDecoder::new(packed)).expect("the build has compressed it");
    text.lines().map(|line| serde_json::from_str(line).expect("the built-in data is well formed")).collect()
}

/// BFCL names types as Python does.
fn to_json_schema(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    match schema.get("type").and_then(Value::as_str) {
        Some("dict") => schema["type"] = "object".into(),
        Some("float") => schema["type"] = "number".into(),
        Some("tuple") => schema["type"] = "array".into(),
        Some("any") => drop(schema.shift_remove("type")),
        _ => {}
    }
    schema.get_mut("items").into_iter().for_each(to_json_schema);
    schema
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(|map| map.values_mut())
        .for_each(to_json_schema);
}

impl Category {
    /// Each case's request, and its right answer.
    pub(crate) fn cases(&self, tool_choice: &str) -> Vec<(Value, Expected)> {
        let answers: Vec<Answer> = self.answers.map(lines).unwrap_or_default();
        let case = |Case { id, question: [messages], function }| {
            let tools = function.into_iter().map(|mut function: Value| {
                to_json_schema(&mut function["parameters"]);
                json!({"type": "function", "function": function})
            });
            let calls = answers.iter().find(|answer| answer.id == id).map(|answer| answer.ground_truth.clone());
            let body = json!({"messages": messages, "tools": tools.collect::<Value>(), "tool_choice": tool_choice});
            (body, Expected { category: self.name, calls: calls.unwrap_or_default(), id })
        };
        lines(self.cases).into_iter().map(case).collect()
    }
}
