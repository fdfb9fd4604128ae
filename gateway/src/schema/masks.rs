//! The schema that the masks are given. Where XGrammar would forbid a valid value, a model is forced
//! into a wrong one that still validates, and nobody is told. So such keywords are rewritten, or left
//! to the validator, whose refusal is at least loud.

use serde_json::{Map, Value, json};

const ONE_OR_LIST: [&str; 7] =
    ["items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "propertyNames"];
const BY_NAME: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// Masks count a string's characters up to here. Their cost grows with the count.
const MAX_COUNTED_LENGTH: u64 = 64;
const UNENFORCED: [&str; 19] = [
    "allOf",
    "oneOf",
    "not",
    "if",
    "pattern",
    "minLength",
    "maxLength",
    "multipleOf",
    "uniqueItems",
    "contains",
    "unevaluatedItems",
    "propertyNames",
    "patternProperties",
    "minProperties",
    "maxProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
];
/// Without these, many properties have the same schema, and share its rules.
const ANNOTATIONS: [&str; 6] = ["description", "title", "default", "examples", "$comment", "deprecated"];
/// Beside a reference or alternatives, masks follow only one of the two.
const SHAPING: [&str; 10] =
    ["type", "enum", "const", "properties", "required", "items", "minimum", "maximum", "minItems", "maxItems"];

type Keywords = Map<String, Value>;

/// Visits schemas alone, so that a property or an `enum` value that looks like one is left as it is.
pub fn visit(schema: &mut Value, change: &mut impl FnMut(&mut Keywords)) {
    match schema {
        Value::Array(list) => list.iter_mut().for_each(|schema| visit(schema, change)),
        Value::Object(schema) => {
            for (keyword, value) in schema.iter_mut() {
                match value {
                    Value::Object(named) if BY_NAME.contains(&&**keyword) => {
                        named.values_mut().for_each(|schema| visit(schema, change))
                    }
                    _ if ONE_OR_LIST.contains(&&**keyword) => visit(value, change),
                    _ => {}
                }
            }
            change(schema);
        }
        _ => {}
    }
}

pub fn for_masks(schema: &Value) -> Value {
    let mut schema = schema.clone();
    visit(&mut schema, &mut |schema| {
        schema.retain(|keyword, _| !ANNOTATIONS.contains(&&**keyword));
        alternatives(schema);
        strings(schema);
        numbers(schema);
        lists(schema);
        objects(schema);
    });
    schema
}

/// Whether masks may let a value through that breaks it, in any dialect.
pub fn has_gaps(schema: &Value) -> bool {
    let mut found = false;
    visit(&mut schema.clone(), &mut |schema| {
        let has_siblings = !lacks(schema, &["anyOf", "$ref"]) && !lacks(schema, &SHAPING);
        found |= has_siblings || !lacks(schema, &UNENFORCED);
    });
    found
}

fn may_be(schema: &Keywords, kind: &str) -> bool {
    schema.get("type").is_some_and(|it| it == kind || it.as_array().is_some_and(|all| all.contains(&kind.into())))
}

pub(super) fn lacks(schema: &Keywords, keywords: &[&str]) -> bool {
    keywords.iter().all(|keyword| !schema.contains_key(*keyword))
}

/// XGrammar follows a combinator instead of the keywords beside it, and reads a branch that gives no
/// shape, such as `{"required": […]}` or zod's `{"not": {}}`, as any value at all.
fn alternatives(schema: &mut Keywords) {
    let has_shape = |schema: &Keywords| !lacks(schema, &["type", "$ref", "const", "enum", "anyOf", "oneOf", "allOf"]);
    let is_typed = schema.contains_key("type");
    schema.retain(|keyword, value| match (keyword.as_str(), value) {
        ("anyOf" | "oneOf" | "allOf", Value::Array(branches)) => {
            if keyword != "allOf" && branches.len() > 1 {
                branches.retain(|branch| *branch != json!({"not": {}}));
            }
            !is_typed || branches.iter().filter_map(Value::as_object).all(has_shape)
        }
        _ => true,
    });
}

fn strings(schema: &mut Keywords) {
    // XGrammar matches a pattern against the whole string, and lacks lookaround and some classes.
    let is_usable = |pattern: &str| {
        let alone = json!({"type": "json_schema", "json_schema": {"type": "string", "pattern": pattern}});
        pattern.starts_with('^') && pattern.ends_with('$') && rouse_grammar::check(&super::grammar(&alone)).is_ok()
    };
    schema.retain(|keyword, value| keyword != "pattern" || value.as_str().is_some_and(is_usable));

    // Its own counted strings allow no escapes, so no quote or line break. A pattern with a raw control
    // character is matched against the JSON text as it stands, and can allow them.
    let [min, max] = ["minLength", "maxLength"].map(|keyword| schema.shift_remove(keyword).and_then(|it| it.as_u64()));
    if let (min, Some(max @ ..=MAX_COUNTED_LENGTH)) = (min.unwrap_or(0), max) {
        let character = "[^\"\\\\\\x00-\u{1f}]|\\\\[\"\\\\/bfnrt]";
        schema.entry("pattern").or_insert(format!("^({character}){{{min},{max}}}$").into());
    }
}

/// XGrammar refuses integer bounds past 64 bits.
fn numbers(schema: &mut Keywords) {
    let is_bound = |keyword: &str| ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"].contains(&keyword);
    schema.retain(|keyword, value| !is_bound(keyword) || value.as_f64().is_none_or(|bound| bound.abs() < 9e18));
}

fn lists(schema: &mut Keywords) {
    // A tuple, as draft 7 writes it.
    if let Some(items) = schema.get_mut("items").filter(|items| items.is_array()).map(Value::take) {
        schema["items"] = schema.get("additionalItems").cloned().unwrap_or(false.into());
        schema.insert("prefixItems".into(), items);
    }
    if may_be(schema, "array") && lacks(schema, &["items", "prefixItems"]) {
        schema.insert("items".into(), json!({}));
    }
}

/// XGrammar forbids every property that is not described. That keeps a model from inventing
/// arguments, but must not empty a free-form object, or leave out a required property.
fn objects(schema: &mut Keywords) {
    if may_be(schema, "object") && lacks(schema, &["properties", "patternProperties", "additionalProperties"]) {
        schema.insert("additionalProperties".into(), true.into());
    }
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.retain(|_, property| *property != false);
    }
    let any = schema.get("additionalProperties").filter(|it| it.is_object()).cloned().unwrap_or(json!({}));
    if let Some(Value::Array(required)) = schema.get("required").cloned()
        && let Some(properties) = schema.entry("properties").or_insert(json!({})).as_object_mut()
    {
        required.iter().filter_map(Value::as_str).for_each(|name| _ = properties.entry(name).or_insert(any.clone()));
    }
}
