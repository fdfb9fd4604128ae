//! The `tojson` filter as `transformers` has it, which is Python's `json.dumps`. Models were trained
//! on its exact spacing.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

use super::shown::Tool;
use super::tokenizer::MARK_CHARACTERS;

const MAX_INDENT: usize = 16;
/// Indenting what is nested deep could make gigabytes of a request. It may grow by this factor.
const MAX_GROWTH: usize = 32;

struct Style<'a> {
    indent: Option<usize>,
    after_item: &'a str,
    after_key: &'a str,
    ascii: bool,
    /// Of indentation.
    bytes_left: usize,
    depth: usize,
    /// Whether the innermost list or object has any members.
    has_members: bool,
}

const USUAL: Style<'static> = Style {
    indent: None,
    after_item: ", ",
    after_key: ": ",
    ascii: false,
    bytes_left: 0,
    depth: 0,
    has_members: false,
};

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<minijinja::Value, Error> {
    let kept = value.downcast_object_ref::<Tool>().filter(|_| options.args().next().is_none()).map(|tool| &tool.json);
    if let Some(json) = kept.and_then(|kept| kept.get()) {
        return Ok(json.clone());
    }
    let json = minijinja::Value::from(write(value, options)?);
    kept.into_iter().for_each(|kept| drop(kept.set(json.clone())));
    Ok(json)
}

fn write(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (after_item, after_key) = match separators.as_deref() {
        Some([after_item, after_key]) => (after_item.as_str(), after_key.as_str()),
        _ => (if indent.is_some() { "," } else { USUAL.after_item }, USUAL.after_key),
    };
    let is_set = |name| options.get::<Option<bool>>(name).map(|it| it == Some(true));
    let (ascii, is_sorted) = (is_set("ensure_ascii")?, is_set("sort_keys")?);
    options.assert_all_used()?;
    let write = || {
        let bytes_left = if indent.is_some() { MAX_GROWTH * USUAL.write(value)?.len() } else { 0 };
        let style = Style { indent, after_item, after_key, ascii, bytes_left, ..USUAL };
        if !is_sorted {
            return style.write(value);
        }
        let mut value = serde_json::to_value(value)?;
        value.sort_all_objects();
        style.write(&value)
    };
    write().map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))
}

/// With every option at its default.
pub fn dumps(value: &Value) -> String {
    USUAL.write(value).expect("it is JSON, and is not indented")
}

impl Style<'_> {
    fn write(self, value: &impl Serialize) -> serde_json::Result<String> {
        let mut out = Vec::with_capacity(1 << 10);
        value.serialize(&mut Serializer::with_formatter(&mut out, self))?;
        Ok(String::from_utf8(out).expect("only text is written"))
    }

    fn line<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        let Some(width) = self.indent.map(|width| width * self.depth) else { return Ok(()) };
        let too_deep = || io::Error::other("a value is nested too deep to indent");
        self.bytes_left = self.bytes_left.checked_sub(width).ok_or_else(too_deep)?;
        write!(out, "\n{:width$}", "")
    }

    fn open<W: ?Sized + Write>(&mut self, out: &mut W, bracket: u8) -> io::Result<()> {
        (self.depth, self.has_members) = (self.depth + 1, false);
        out.write_all(&[bracket])
    }

    fn member<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.has_members = true;
        out.write_all(if is_first { "" } else { self.after_item }.as_bytes())?;
        self.line(out)
    }

    fn close<W: ?Sized + Write>(&mut self, out: &mut W, bracket: u8) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.has_members, true) {
            self.line(out)?;
        }
        out.write_all(&[bracket])
    }
}

impl Formatter for Style<'_> {
    fn begin_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b'[')
    }

    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.member(out, is_first)
    }

    fn end_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b']')
    }

    fn begin_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b'{')
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.member(out, is_first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.after_key.as_bytes())
    }

    fn end_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b'}')
    }

    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
        out.write_all(float(number).as_bytes())
    }

    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if !self.ascii {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| {
            if c.is_ascii() || MARK_CHARACTERS.contains(&c) {
                return write!(out, "{c}");
            }
            c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))
        })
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
        let shown = crate::prompt::shown::Shown::from(Vec::new());
        let tools = shown.variable(|| serde_json::json!([{"b": 1, "a": 2}]));
        let source = "{% set t = tools[0] %}{{ t|tojson }}{{ t|tojson(sort_keys=true) }}{{ t|tojson }}{{ t|length }}";
        let text = jinja.render_str(source, minijinja::context! { tools }).unwrap();
        assert_eq!(text, r#"{"b": 1, "a": 2}{"a": 2, "b": 1}{"b": 1, "a": 2}2"#);
        let deep = (0..100).fold(serde_json::json!(vec![0; 1000]), |inner, _| serde_json::json!([inner]));
        assert!(jinja.render_str("{{ deep | tojson(indent=4) }}", minijinja::context! { deep }).is_err());
    }
}
