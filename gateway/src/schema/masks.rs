//! The schema that the masks are given. XGrammar reads whatever a schema leaves unsaid as forbidden,
//! which keeps a model from inventing arguments, but would leave a free-form object or list empty.

use serde_json::{Map, Value, json};

const ONE_OR_LIST: [&str; 7] =
    ["items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "propertyNames"];
const BY_NAME: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// Visits schemas alone, so that a property or an `enum` value that looks like one is left as it is.
fn visit(schema: &mut Value, change: &impl Fn(&mut Map<String, Value>)) {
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

pub fn open_up(schema: &mut Value) {
    visit(schema, &|schema| {
        let may_be = |kind: &str| {
            schema
                .get("type")
                .is_some_and(|it| it == kind || it.as_array().is_some_and(|all| all.contains(&kind.into())))
        };
        let lacks = |keywords: &[&str]| keywords.iter().all(|keyword| !schema.contains_key(*keyword));
        let is_open_list = may_be("array") && lacks(&["items", "prefixItems"]);
        let is_open_object = may_be("object") && lacks(&["properties", "patternProperties", "additionalProperties"]);
        if is_open_list {
            schema.insert("items".into(), json!({}));
        }
        if is_open_object {
            schema.insert("additionalProperties".into(), true.into());
        }
        // A required property that is not described would never be written.
        let any = schema.get("additionalProperties").filter(|it| it.is_object()).cloned().unwrap_or(json!({}));
        if let Some(Value::Array(required)) = schema.get("required").cloned()
            && let Some(properties) = schema.entry("properties").or_insert(json!({})).as_object_mut()
        {
            required
                .iter()
                .filter_map(Value::as_str)
                .for_each(|name| _ = properties.entry(name).or_insert(any.clone()));
        }
    });
}
