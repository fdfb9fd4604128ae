//! Parses a body's fields, and leaves `tools` as text.
//!
//! `serde_json` has a feature for that, but with it any `Value` takes a certain key's string for JSON. A request could
//! then nest without a limit.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Body;

/// It is borrowed unless it has an escape, and so says where in the body it lies.
#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    /// The text of the value that follows a name.
    fn after(&self, name: &str) -> Option<&'a [u8]> {
        let rest = self.0.get(name.as_ptr().addr() - self.0.as_ptr().addr() + name.len() + 1..)?;
        let rest = rest.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
        let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
        values.next()?.ok().map(|_| &rest[..values.byte_offset()])
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Body;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Body, A::Error> {
        let mut body = Body::default();
        while let Some(Name(name)) = fields.next_key()? {
            let tools = match name {
                Cow::Borrowed(name @ "tools") => {
                    fields.next_value::<IgnoredAny>()?;
                    self.after(name).ok_or_else(|| A::Error::custom("`tools` has no value"))?.to_vec()
                }
                name if name == "tools" => fields.next_value::<Value>()?.to_string().into(),
                name => {
                    body.fields.insert(name.into_owned(), fields.next_value()?);
                    continue;
                }
            };
            body.tools = Some(tools).filter(|text| text != b"null");
        }
        Ok(body)
    }
}

/// In JSON text. An empty list or object counts twice.
pub fn count_values(bytes: &[u8]) -> usize {
    let (mut count, mut is_in_string, mut bytes) = (1, false, bytes.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

pub fn split(bytes: &[u8]) -> serde_json::Result<Body> {
    let mut json = serde_json::Deserializer::from_slice(bytes);
    json.deserialize_map(Fields(bytes)).and_then(|body| json.end().map(|()| body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_stands_in_a_string_is_no_value() {
        assert_eq!(count_values(br#"{"a,": [1, "\",[{", "\\"], "b": {"c": 2}}"#), 7);
    }

    #[test]
    fn the_tools_are_found_however_they_are_written() {
        for (body, want) in [
            (r#"{"a": {"tools": 1}, "tools" :  [{"b": "]}"}] , "z": "tools"}"#, Some(r#"[{"b": "]}"}]"#)),
            (r#"{"tools":[1],"a":0,"tools":7}"#, Some("7")),
            (r#"{"\u0074ools": [ 1 ], "a": 0}"#, Some("[1]")),
            (r#"{"tools": [], "tools": null, "a": 0}"#, None),
        ] {
            let Body { fields, tools, .. } = split(body.as_bytes()).unwrap();
            assert_eq!(tools.as_deref(), want.map(str::as_bytes), "{body}");
            assert!(fields.contains_key("a") && !fields.contains_key("tools"));
        }
        assert!([r#"{"tools": [}"#, r#"{"tools"}"#, "{} 1", "[]"].iter().all(|body| split(body.as_bytes()).is_err()));
    }
}
