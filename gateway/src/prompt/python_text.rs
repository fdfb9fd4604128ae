//! Values as Python prints and trims them, since that is what models were trained on.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::python_json::float;

/// As `str`.
pub fn string(value: &Value) -> String {
    let members = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::None => "None".to_owned(),
        ValueKind::Bool => if value.is_true() { "True" } else { "False" }.to_owned(),
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
        }
        ValueKind::Seq => format!("[{}]", members().map(|item| repr(&item)).collect::<Vec<_>>().join(", ")),
        ValueKind::Map => {
            let entry = |key: Value| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", members().map(entry).collect::<Vec<_>>().join(", "))
        }
        _ => value.to_string(),
    }
}

fn repr(value: &Value) -> String {
    let Some(text) = value.as_str() else { return string(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = text.chars().map(|c| match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        c if c == quote => format!("\\{c}"),
        c if c.is_control() || c == '\u{a0}' => format!("\\x{:02x}", u32::from(c)),
        c => c.into(),
    });
    format!("{quote}{}{quote}", escaped.collect::<String>())
}

/// To Python, four control characters are white space too.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// As `str.strip`.
pub fn trim(value: &Value, characters: Option<&str>) -> String {
    let is_trimmed = |c: char| characters.map_or(is_space(c), |all| all.contains(c));
    string(value).trim_matches(is_trimmed).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_that_of_python() {
        let value = serde_json::json!({"a": [null, true, 1e-7, 2, 1.0], "it's": "\"'\n\u{1}é"});
        let want = r#"{'a': [None, True, 1e-07, 2, 1.0], "it's": '"\'\n\x01é'}"#;
        assert_eq!(string(&Value::from_serialize(value)), want);
        assert_eq!([trim(&"\u{a0} a\x1f".into(), None), trim(&"xa ".into(), Some("x"))], ["a", "a "]);
    }
}
