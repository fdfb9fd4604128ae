//! The `tojson` filter as `transformers` has it, which is Python's `json.dumps`. Models were trained
//! on its exact spacing.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::tokenizer::MARK_CHARACTERS;

const MAX_INDENT: usize = 16;
/// Indenting what is nested deep could make gigabytes of a request. It may grow by this factor.
const MAX_GROWTH: usize = 32;

struct Style {
    indent: Option<usize>,
    after_item: String,
    after_key: String,
    ascii: bool,
    /// Writing stops beyond this.
    max_bytes: usize,
}

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?.and_then(|given| given.try_into().ok());
    let [after_item, after_key] =
        separators.unwrap_or([if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()]);
    let max_bytes = indent.map_or(usize::MAX, |_| MAX_GROWTH * value.to_string().len());
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let mut out = String::new();
    Style { indent, after_item, after_key, ascii, max_bytes }.value(&value, 0, &mut out);
    if out.len() > max_bytes {
        Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deep to indent"))
    } else {
        Ok(out)
    }
}

/// With every option at its default.
pub fn dumps(value: &Value) -> String {
    let mut out = String::new();
    Style { indent: None, after_item: ", ".into(), after_key: ": ".into(), ascii: false, max_bytes: usize::MAX }
        .value(value, 0, &mut out);
    out
}

impl Style {
    fn value(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Array(items) => self.members(['[', ']'], items.iter().map(|item| (None, item)), depth, out),
            Value::Object(map) => self.members(['{', '}'], map.iter().map(|(key, item)| (Some(key), item)), depth, out),
            Value::String(text) => self.string(text, out),
            Value::Number(number) if number.is_f64() => *out += &float(number.as_f64().unwrap_or_default()),
            other => *out += &other.to_string(),
        }
    }

    fn members<'a>(
        &self,
        [open, close]: [char; 2],
        members: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
        out: &mut String,
    ) {
        let indent = self.indent.filter(|_| members.len() > 0);
        let line = |depth: usize| indent.map(|width| format!("\n{}", " ".repeat(width * depth))).unwrap_or_default();
        out.push(open);
        for (index, (key, item)) in members.enumerate() {
            if out.len() > self.max_bytes {
                return;
            }
            out.extend([if index > 0 { &self.after_item } else { "" }, &line(depth + 1)]);
            if let Some(key) = key {
                self.string(key, out);
                *out += &self.after_key;
            }
            self.value(item, depth + 1, out);
        }
        *out += &line(depth);
        out.push(close);
    }

    fn string(&self, text: &str, out: &mut String) {
        if !self.ascii && !text.bytes().any(|byte| byte < 0x20 || byte == b'"' || byte == b'\\') {
            return out.extend(["\"", text, "\""]);
        }
        for c in Value::from(text).to_string().chars() {
            if self.ascii && !c.is_ascii() && !MARK_CHARACTERS.contains(&c) {
                c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| write!(out, "\\u{unit:04x}").unwrap_or_default());
            } else {
                out.push(c);
            }
        }
    }
}

/// Rust switches to exponents at the same sizes as Python, which adds a sign and a second digit.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn output_is_that_of_python() {
        let mut jinja = minijinja::Environment::new();
        jinja.add_filter("tojson", super::tojson);
        let value = serde_json::json!({"z": [1, 1.0, 1e-5, 1e16, null], "a": "<é'\n>", "e": {}});
        for (arguments, want) in [
            ("", r#"{"z": [1, 1.0, 1e-05, 1e+16, null], "a": "<é'\n>", "e": {}}"#),
            (
                "sort_keys=true, ensure_ascii=true, separators=(',', ':')",
                r#"{"a":"<\u00e9'\n>","e":{},"z":[1,1.0,1e-05,1e+16,null]}"#,
            ),
            (
                "indent=1",
                "{\n \"z\": [\n  1,\n  1.0,\n  1e-05,\n  1e+16,\n  null\n ],\n \"a\": \"<é'\\n>\",\n \"e\": {}\n}",
            ),
        ] {
            let template = format!("{{{{ value | tojson({arguments}) }}}}");
            assert_eq!(jinja.render_str(&template, minijinja::context! { value }).unwrap(), want);
        }
        let deep = (0..100).fold(serde_json::json!(vec![0; 1000]), |inner, _| serde_json::json!([inner]));
        assert!(jinja.render_str("{{ deep | tojson(indent=4) }}", minijinja::context! { deep }).is_err());
    }
}
