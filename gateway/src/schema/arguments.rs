//! The grammar of a call's arguments as JSON, with keys in any order. Held to the schema's order, a model that writes
//! a later argument first could never go back for an earlier one.
//!
//! It allows a space after a comma or colon, and no other: longer white space is most of what masks cost.

use rouse_grammar::{Occurs, any_order};
use serde_json::Value;

use super::fields::{detached, resolved};
use super::format_of;
use super::formats::{constant, regex, sequence};
use super::masks::lacks;

/// Objects and lists within this many others keep the schema's order.
const MAX_DEPTH: usize = 3;
/// References are written out, so the grammar may grow to this many times the schema's text, and to this many bytes.
/// That is some hundreds of values. A larger schema keeps its own order.
const MAX_GROWTH: usize = 8;
const MAX_BYTES: usize = 32 << 10;
/// What each value takes of the budget for copies, beside what it refers to.
const VALUE_BYTES: usize = 64;
/// An object or list with one of these is left to XGrammar.
const SPECIAL: [&str; 16] = [
    "anyOf",
    "oneOf",
    "allOf",
    "const",
    "enum",
    "$ref",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "unevaluatedProperties",
    "prefixItems",
    "minItems",
    "maxItems",
    "contains",
    "unevaluatedItems",
];

/// `None` if it would grow past `budget`.
fn value(root: &Value, part: &Value, depth: usize, budget: &mut usize) -> Option<Value> {
    *budget = budget.checked_sub(VALUE_BYTES)?;
    let schema = resolved(root, part);
    let is_plain = depth < MAX_DEPTH && schema.as_object().is_some_and(|keywords| lacks(keywords, &SPECIAL));
    let is_closed = matches!(schema["additionalProperties"], Value::Null | Value::Bool(false));
    match (schema["type"].as_str().filter(|_| is_plain), schema["properties"].as_object()) {
        (Some("object"), Some(properties)) if is_closed => {
            let member = |(key, property): (&String, &Value)| {
                let is_required = schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == key));
                *budget = budget.checked_sub(key.len())?;
                // The opening quote ends the separator, whose masks then need no look at what follows.
                let key = constant(&format!("{}:", &Value::from(key.as_str()).to_string()[1..]));
                let format = sequence([key, regex(" ?"), value(root, property, depth + 1, budget)?]);
                Some((if is_required { Occurs::Once } else { Occurs::AtMostOnce }, format))
            };
            let members = properties.iter().map(member).collect::<Option<_>>()?;
            Some(sequence([constant("{"), any_order([constant("\""), regex(", ?\"")], members), constant("}")]))
        }
        (Some("array"), _) if schema["items"].is_object() => {
            let item = (Occurs::Repeatedly, value(root, &schema["items"], depth + 1, budget)?);
            Some(sequence([constant("["), any_order([constant(""), regex(", ?")], vec![item]), constant("]")]))
        }
        _ if depth == 0 => None,
        _ => {
            *budget = budget.checked_sub(part.to_string().len())?;
            Some(format_of(&detached(root, part, budget)?))
        }
    }
}

/// `root` is as the masks have it.
pub(super) fn format(root: &Value) -> Value {
    let mut budget = (MAX_GROWTH * root.to_string().len()).min(MAX_BYTES);
    value(root, root, 0, &mut budget).unwrap_or_else(|| format_of(root))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn references_that_multiply_are_not_written_out() {
        let of = |count, property: Value| {
            let properties: Value = (0..count).map(|index: u32| (index.to_string(), property.clone())).collect();
            json!({"type": "object", "properties": properties})
        };
        for (count, is_written_out) in [(2, true), (18, false)] {
            let mut root = of(count, json!({"$ref": "#/$defs/b"}));
            root["$defs"] =
                json!({"b": of(count, json!({"$ref": "#/$defs/c"})), "c": of(count, json!({"type": "null"}))});
            assert_eq!(format(&root) != format_of(&root), is_written_out);
        }
    }
}
