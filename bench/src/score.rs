//! Whether a reply's calls are among BFCL's accepted answers.

use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub struct Expected {
    pub category: &'static str,
    pub id: String,
    /// Each is `{name: {argument: [accepted values]}}`, where `""` accepts that the argument is left out.
    pub calls: Vec<Value>,
}

/// Case, spaces and some punctuation do not count.
fn standard(text: &str) -> String {
    text.to_lowercase().replace(|c| " ,./-_*^".contains(c), "").replace('\'', "\"")
}

fn is_like(got: &Value, want: &Value) -> bool {
    match (got, want) {
        (Value::String(got), Value::String(want)) => standard(got) == standard(want),
        (Value::Number(got), Value::Number(want)) => got.as_f64() == want.as_f64(),
        (Value::Array(got), Value::Array(want)) => {
            got.len() == want.len() && got.iter().zip(want).all(|(got, want)| is_like(got, want))
        }
        (Value::Object(got), Value::Object(want)) => {
            let is_accepted = |(key, accepted): (&String, &Value)| {
                let mut accepted = accepted.as_array().map_or(std::slice::from_ref(accepted), Vec::as_slice).iter();
                accepted.any(|want| got.get(key).map_or(want == "", |got| is_like(got, want)))
            };
            got.keys().all(|key| want.contains_key(key)) && want.iter().all(is_accepted)
        }
        _ => got == want,
    }
}

/// Whether each call can be given an answer of its own.
fn pair_up(calls: &[(&str, Value)], answers: &[&Value]) -> bool {
    let Some(((name, arguments), rest)) = calls.split_first() else { return answers.is_empty() };
    let fitting =
        (0..answers.len()).filter(|index| answers[*index].get(name).is_some_and(|want| is_like(arguments, want)));
    fitting.into_iter().any(|index| pair_up(rest, &[&answers[..index], &answers[index + 1..]].concat()))
}

impl Expected {
    /// `calls` are names and arguments, in any order.
    pub fn is_met_by<'a>(&self, calls: impl Iterator<Item = (&'a str, &'a str)>) -> bool {
        let calls: Vec<_> = calls.map(|(name, text)| (name, serde_json::from_str(text).unwrap_or_default())).collect();
        pair_up(&calls, &self.calls.iter().collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn calls_are_right_in_any_order_with_accepted_values_and_nothing_more() {
        let first = json!({"f": {"city": ["New York", "NYC"], "days": ["", 2.0]}});
        let second = json!({"f": {"city": ["NYC"], "at": [[{"x": [1], "y": ["", true]}]]}});
        let expected = Expected { category: "", id: String::new(), calls: vec![first, second] };
        let other = ("f", r#"{"city": "nyc", "at": [{"x": 1}]}"#);
        for (calls, is_right) in [
            (vec![other, ("f", r#"{"city": "new-york", "days": 2}"#)], true),
            (vec![("f", r#"{"city": "NYC"}"#), other], true),
            (vec![other], false),
            (vec![other, other], false),
            (vec![other, ("g", r#"{"city": "NYC"}"#)], false),
            (vec![other, ("f", r#"{"days": 2}"#)], false),
            (vec![other, ("f", r#"{"city": "NYC", "days": "2"}"#)], false),
            (vec![other, ("f", r#"{"city": "NYC", "unit": "C"}"#)], false),
            (vec![other, ("f", r#"{"city": "NYC""#)], false),
        ] {
            assert_eq!(expected.is_met_by(calls.iter().copied()), is_right, "{calls:?}");
        }
        let nothing = Expected { calls: Vec::new(), ..expected };
        assert!(nothing.is_met_by([].into_iter()) && !nothing.is_met_by([other].into_iter()));
    }
}
