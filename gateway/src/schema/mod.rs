//! Users' JSON Schemas: checked once before any model is woken, and then used to validate output,
//! since masks leave some keywords unenforced.

mod arguments;
mod fields;
pub mod formats;
mod masks;
mod slim;

use std::sync::{Arc, OnceLock};

use jsonschema::{ValidationError, Validator};
use serde_json::{Value, json};

use crate::memo::Memo;
use fields::Fields;
pub use fields::{Kinds, Property};
pub use masks::visit;
pub use slim::slim;

/// Bounds the time that one schema can take to compile. Beyond it: 400.
pub const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// Compilers recurse through references, and no path is deeper than the depths of all of a schema's
/// references together. This bounds that sum to what [`crate::THREAD_STACK_BYTES`] holds.
pub const MAX_REFERENCE_DEPTHS: usize = 8192;
/// Of the text of the schemas that are kept, each of which counts for at least the second.
const MAX_KEPT_BYTES: usize = 4 << 20;
const ENTRY_BYTES: usize = 1 << 10;
/// Enough to indent nested JSON, while a model that is lost cannot write spaces for ever.
const MAX_WHITESPACE: u32 = 24;

pub struct Schema {
    /// The schema as a part of a grammar, with properties in its own order.
    pub format: Value,
    /// Whether output may break it in spite of the masks.
    pub has_gaps: bool,
    /// Whether validating may take far longer than reading the text, as patterns and references can.
    pub may_be_slow: bool,
    validator: Validator,
    fields: OnceLock<Fields>,
    arguments: OnceLock<Value>,
}

fn describe(error: &ValidationError<'_>) -> String {
    match error.instance_path().as_str() {
        "" => format!("{:.300}", error.to_string()),
        path => format!("at {path}, {:.300}", error.to_string()),
    }
}

fn reference_depths(value: &Value, depth: usize) -> usize {
    match value {
        Value::Array(items) => items.iter().map(|item| reference_depths(item, depth + 1)).sum(),
        Value::Object(map) => {
            let references =
                ["$ref", "$dynamicRef", "$recursiveRef"].iter().filter(|key| map.contains_key(**key)).count();
            references * depth + map.values().map(|item| reference_depths(item, depth + 1)).sum::<usize>()
        }
        _ => 0,
    }
}

fn format_of(masked: &Value) -> Value {
    json!({"type": "json_schema", "json_schema": masked, "max_whitespace_cnt": MAX_WHITESPACE})
}

impl Schema {
    pub fn fields(&self) -> &Fields {
        self.fields.get_or_init(|| Fields::of(&self.format["json_schema"]))
    }

    /// As `format`, with properties in any order.
    pub fn arguments(&self) -> &Value {
        self.arguments.get_or_init(|| arguments::format(&self.format["json_schema"]))
    }

    pub fn validate(&self, text: &str) -> Result<(), String> {
        let value: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        self.validator.validate(&value).map_err(|error| describe(&error))
    }
}

/// A whole grammar, from its outermost part.
pub fn grammar(format: &Value) -> String {
    format!(r#"{{"type":"structural_tag","format":{}}}"#, serde_json::to_string(format).expect("it is JSON"))
}

#[derive(Clone)]
pub struct Schemas(Arc<Memo<Arc<Schema>>>);

impl Schemas {
    pub fn new() -> Self {
        Self(Arc::new(Memo::new(MAX_KEPT_BYTES)))
    }

    /// The error says what is wrong with the schema.
    pub fn check(&self, schema: &Value) -> Result<Arc<Schema>, String> {
        let text = schema.to_string();
        if text.len() > MAX_SCHEMA_BYTES {
            return Err(format!("it has {} bytes, past the limit of {MAX_SCHEMA_BYTES}", text.len()));
        }
        let key = blake3::hash(text.as_bytes());
        if let Some(known) = self.0.get(&key) {
            return Ok(known);
        }
        let depths = reference_depths(schema, 1);
        if depths > MAX_REFERENCE_DEPTHS {
            return Err(format!(
                "the nesting depths of its references add up to {depths}, past the limit of {MAX_REFERENCE_DEPTHS}"
            ));
        }
        // Offline, so that a `$ref` can name no file or host.
        let validator = jsonschema::options()
            .offline()
            .should_validate_formats(false)
            .build(schema)
            .map_err(|error| describe(&error))?;
        let format = format_of(&masks::for_masks(schema));
        rouse_grammar::check(&grammar(&format)).map_err(|error| format!("{:.300}", error.to_string()))?;
        let has_gaps = masks::has_gaps(schema);
        let checked = Arc::new(Schema {
            format,
            has_gaps,
            may_be_slow: has_gaps || depths > 0 || text.contains("\"pattern"),
            validator,
            fields: OnceLock::new(),
            arguments: OnceLock::new(),
        });
        self.0.keep(key, checked.clone(), text.len().max(ENTRY_BYTES));
        Ok(checked)
    }
}

/// With a token for each byte, then one that ends a reply, and then `longer`.
#[cfg(any(test, feature = "fuzz"))]
pub fn over_bytes(format: &Value, longer: &[&str]) -> rouse_grammar::Grammar {
    let bytes: Vec<u8> = (0..=255).chain(longer.concat().bytes()).collect();
    let lengths: Vec<u32> = [1; 256].into_iter().chain([0]).chain(longer.iter().map(|it| it.len() as u32)).collect();
    rouse_grammar::Compiler::new(&bytes, &lengths, &[256]).unwrap().compile(&grammar(format)).unwrap()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Whether the masks let a model write `text` and then end.
    pub fn allows(format: &Value, text: &str) -> bool {
        let mut matcher = over_bytes(format, &[]).matcher().unwrap();
        text.bytes().map(u32::from).chain([256]).all(|token| matcher.accept(token).is_ok())
    }

    #[test]
    fn only_a_plain_schema_is_sure_to_be_quick() {
        for (property, may_be_slow) in [
            (json!({"type": "string", "enum": ["a"]}), false),
            (json!({"type": "string", "pattern": "^a+$"}), true),
            (json!({"type": "array", "uniqueItems": true}), true),
            (json!({"type": "array", "items": {"$ref": "#"}}), true),
        ] {
            let schema = json!({"type": "object", "properties": {"a": property}});
            assert_eq!(Schemas::new().check(&schema).unwrap().may_be_slow, may_be_slow, "{schema}");
        }
    }

    #[test]
    fn masks_allow_valid_values_and_still_forbid_what_they_can() {
        let draft = "http://json-schema.org/draft-07/schema#";
        let of = |schema: Value| json!({"$schema": draft, "type": "object", "properties": {"a": schema}});
        let string = |keyword: &str, value: Value| of(json!({"type": "string", keyword: value}));
        let either = json!({"type": "object", "properties": {"a": {"type": "null"}}, "anyOf": [{"required": ["a"]}]});
        for (schema, text, allowed) in [
            (of(json!({"type": "object", "description": "any"})), r#"{"a": {"b": [1]}}"#, true),
            (of(json!({"type": ["array", "null"], "minItems": 1})), r#"{"a": [1, "b"]}"#, true),
            (of(json!({"anyOf": [{"type": "object", "required": ["b"]}]})), r#"{"a": {"b": 1, "c": 2}}"#, true),
            (of(json!({"type": "object", "required": ["b"]})), r#"{"a": {}}"#, false),
            (of(json!({"const": {"type": "object"}})), r#"{"a": {"type":"object"}}"#, true),
            (string("minLength", json!(1)), r#"{"a": "x = \"a\"\n"}"#, true),
            (string("maxLength", json!(50_000)), r#"{"a": "x = \"a\"\n"}"#, true),
            (string("maxLength", json!(4)), r#"{"a": "\"烏\\\n"}"#, true),
            (string("maxLength", json!(4)), r#"{"a": "abcde"}"#, false),
            (string("maxLength", json!(4)), "{\"a\": \"\t\"}", false),
            (string("pattern", json!("^https://")), r#"{"a": "https://example.com"}"#, true),
            (string("pattern", json!(r"^\p{L}+$")), r#"{"a": "é"}"#, true),
            (string("pattern", json!("^[a-z]{1,255}$")), r#"{"a": "abc"}"#, true),
            (string("pattern", json!("^[a-z]{1,255}$")), r#"{"a": "ab1"}"#, false),
            (of(json!({"type": "integer", "maximum": u64::MAX})), r#"{"a": 7}"#, true),
            (of(json!({"type": "array", "items": [{"type": "null"}, {"const": 1}]})), r#"{"a": [null, 1]}"#, true),
            (of(json!({"anyOf": [{"not": {}}, {"type": "null"}]})), r#"{"a": 1}"#, false),
            (of(json!({"type": "array", "items": {"type": "null"}})), r#"{"a": [null,null, null]}"#, true),
            (of(json!({"type": "array", "items": {"type": "null"}})), r#"{"a": [null,]}"#, false),
            (of(json!({"type": "array", "items": {"type": "null"}, "minItems": 1})), r#"{"a": []}"#, false),
            (json!({"type": "object", "properties": {"\"é\n": {"type": "null"}}}), r#"{"\"é\n":null}"#, true),
            (of(json!(false)), "{}", true),
            (either.clone(), r#"{"a": null}"#, true),
            (either, r#"{"a": 1}"#, false),
            (of(json!({})), r#"{"a": 1, "b": 2}"#, false),
        ] {
            let checked = Schemas::new().check(&schema).unwrap();
            assert_eq!(
                [&checked.format, checked.arguments()].map(|it| allows(it, text)),
                [allowed; 2],
                "{schema} {text}"
            );
        }
    }
}
