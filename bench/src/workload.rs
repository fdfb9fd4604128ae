//! What is sent. A seed fixes an order of distinct requests, so two servers can be given the same
//! ones, and a later run others.

use std::ops::Range;
use std::str::FromStr;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Error;

pub enum Workload {
    /// Chat requests with tools, from the Berkeley Function Calling Leaderboard.
    Bfcl { categories: Vec<Category>, tool_choice: String },
    /// Completions of random token ids, whose length is exact under any tokenizer.
    Random { input_tokens: usize, token_ids: Range<u32> },
}

#[derive(Clone, Copy)]
pub struct Category(&'static str);

impl FromStr for Category {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "simple" => Ok(Self(include_str!("../data/simple.jsonl"))),
            "live_simple" => Ok(Self(include_str!("../data/live_simple.jsonl"))),
            "multiple" => Ok(Self(include_str!("../data/multiple.jsonl"))),
            _ => Err("choose among simple, live_simple and multiple"),
        }
    }
}

#[derive(Deserialize)]
struct Case {
    question: [Value; 1],
    function: Vec<Value>,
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

fn chat_body(line: &str, tool_choice: &str) -> Value {
    let Case { question: [messages], function } =
        serde_json::from_str(line).expect("the built-in cases are well formed");
    let tools = function.into_iter().map(|mut function| {
        to_json_schema(&mut function["parameters"]);
        json!({"type": "function", "function": function})
    });
    json!({"messages": messages, "tools": tools.collect::<Value>(), "tool_choice": tool_choice})
}

impl Workload {
    pub(crate) fn path(&self) -> &'static str {
        match self {
            Self::Bfcl { .. } => "chat/completions",
            Self::Random { .. } => "completions",
        }
    }

    pub(crate) fn bodies(&self, wanted: Range<usize>, seed: u64) -> Result<Vec<Value>, Error> {
        let mut rng = StdRng::seed_from_u64(seed);
        match self {
            Self::Bfcl { categories, tool_choice } => {
                let mut lines: Vec<&str> = categories.iter().flat_map(|category| category.0.lines()).collect();
                lines.shuffle(&mut rng);
                let lines = lines.get(wanted).ok_or(Error::TooFewCases(lines.len()))?;
                Ok(lines.iter().map(|line| chat_body(line, tool_choice)).collect())
            }
            Self::Random { input_tokens, token_ids } => {
                let mut prompt = || (0..*input_tokens).map(|_| rng.random_range(token_ids.clone())).collect::<Value>();
                Ok((0..wanted.end)
                    .map(|_| json!({"prompt": prompt(), "ignore_eos": true}))
                    .skip(wanted.start)
                    .collect())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bfcl_tool_becomes_a_valid_json_schema() {
        let categories = ["simple", "live_simple", "multiple"].map(|name| name.parse().unwrap()).to_vec();
        let workload = Workload::Bfcl { categories, tool_choice: "auto".into() };
        let bodies = workload.bodies(0..858, 1).unwrap();
        for tool in bodies.iter().flat_map(|body| body["tools"].as_array().unwrap()) {
            assert!(jsonschema::meta::is_valid(&tool["function"]["parameters"]), "{tool}");
        }
        assert_eq!(workload.bodies(5..9, 1).unwrap(), bodies[5..9]);
        assert!(matches!(workload.bodies(0..859, 1), Err(Error::TooFewCases(858))));
    }
}
