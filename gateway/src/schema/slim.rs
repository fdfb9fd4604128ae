//! A tool as a model is shown it, without what costs tokens and tells it nothing. Masks and validation never see this.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::visit;

type Keywords = Map<String, Value>;

const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// Each puts the definitions that refer to no other in their places.
const INLINING_PASSES: usize = 4;
/// Well within what a template can be sent.
const MAX_DEPTH: usize = 64;
/// What a thing is comes before its parts. In pydantic's order, the alphabet's, a small model more often calls nothing.
const ORDER: [&str; 8] = ["type", "anyOf", "description", "enum", "items", "required", "properties", "default"];

/// Takes a tool's `function`, and returns whether it has changed that.
pub fn slim(function: &mut Value) -> bool {
    let before = function.clone();
    let Some(fields) = function.as_object_mut() else { return false };
    fields.retain(|name, value| name != "strict" && !(name == "description" && *value == ""));
    let description = fields.get("description").cloned();
    if let Some(parameters @ Value::Object(_)) = fields.get_mut("parameters") {
        slim_schema(parameters);
        let has_properties = parameters["properties"].as_object().is_some_and(|it| !it.is_empty());
        // Arguments are always an object. Templates read the types further down, so those stay.
        let says_more = |keyword: &str, value: &Value| match keyword {
            "title" => false,
            "type" => !(has_properties && *value == "object"),
            "description" => Some(value) != description.as_ref(),
            _ => true,
        };
        parameters.as_object_mut().into_iter().for_each(|top| top.retain(|keyword, value| says_more(keyword, value)));
    }
    let is_slimmed = *function != before;
    if let Some(parameters) = function.get_mut("parameters").filter(|_| is_slimmed) {
        visit(parameters, &mut put_in_order);
    }
    is_slimmed
}

fn put_in_order(schema: &mut Keywords) {
    let mut ordered: Keywords = ORDER.iter().filter_map(|keyword| schema.shift_remove_entry(*keyword)).collect();
    ordered.append(schema);
    *schema = ordered;
}

fn slim_schema(schema: &mut Value) {
    // Any other reference may point at a part that is moved.
    let is_movable = references(schema).keys().all(|target| definition(target).is_some());
    visit(schema, &mut |schema| {
        schema.retain(|keyword, value| !says_nothing(keyword, value));
        let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
        let required: HashSet<&str> = required.iter().filter_map(Value::as_str).collect();
        for (keyword, named) in
            schema.iter_mut().filter(|(it, _)| *it == "properties" || DEFINITIONS.contains(&it.as_str()))
        {
            for (name, member) in named.as_object_mut().into_iter().flatten() {
                let Some(member) = member.as_object_mut() else { continue };
                if is_movable && keyword == "properties" && !required.contains(name.as_str()) {
                    without_null(member);
                }
                member.retain(|it, value| {
                    it != "title" || value.as_str().is_some_and(|title| letters(title) != letters(name))
                });
            }
        }
    });
    if is_movable {
        let mut inlined = schema.clone();
        (0..INLINING_PASSES).for_each(|_| inline(&mut inlined));
        if depth(&inlined) <= MAX_DEPTH {
            *schema = inlined;
        }
    }
}

/// Masks let no property be invented, so a model need not be told.
fn says_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "$schema" | "$comment" => true,
        "default" => value.is_null(),
        "description" => *value == "",
        "required" => *value == json!([]),
        "additionalProperties" => *value == false,
        _ => false,
    }
}

fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// What stands beside a reference or an alternative is the more particular.
fn merge(schema: &mut Keywords, mut general: Keywords) {
    general.append(schema);
    *schema = general;
}

/// A property that may be left out need not be offered as null too, unless that differs from its default.
fn without_null(property: &mut Keywords) {
    let Some(Value::Array(branches)) = property.get("anyOf").filter(|_| !property.contains_key("default")) else {
        return;
    };
    let null = json!({"type": "null"});
    if let [Value::Object(only)] = branches.iter().filter(|branch| **branch != null).collect::<Vec<_>>()[..] {
        let only = only.clone();
        property.shift_remove("anyOf");
        merge(property, only);
    }
}

/// How often each is referred to.
fn references(value: &Value) -> HashMap<String, usize> {
    let (mut counts, mut unseen) = (HashMap::new(), vec![value]);
    while let Some(value) = unseen.pop() {
        unseen.extend(children(value));
        let targets =
            ["$ref", "$dynamicRef", "$recursiveRef"].into_iter().filter_map(|keyword| value[keyword].as_str());
        targets.for_each(|target| *counts.entry(target.to_owned()).or_default() += 1);
    }
    counts
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values))
}

fn depth(value: &Value) -> usize {
    1 + children(value).map(depth).max().unwrap_or_default()
}

/// The keyword and the name, if the reference is plainly to a whole definition.
fn definition(target: &str) -> Option<(&str, &str)> {
    let (keyword, name) = target.strip_prefix("#/")?.split_once('/')?;
    (DEFINITIONS.contains(&keyword) && !name.contains(['/', '~', '%'])).then_some((keyword, name))
}

/// Moves each definition that is used once, and uses no other, to where it is used.
fn inline(schema: &mut Value) {
    let leaf = |target: &str| {
        let (keyword, name) = definition(target)?;
        Some(&schema[keyword][name]).filter(|it| references(it).is_empty())?.as_object().cloned()
    };
    let once = references(schema).into_iter().filter(|(_, count)| *count == 1);
    let mut waiting: HashMap<_, _> = once.filter_map(|(target, _)| Some((target.clone(), leaf(&target)?))).collect();
    let mut moved = HashSet::new();
    visit(schema, &mut |schema| {
        if let Some((target, body)) = schema.get("$ref").and_then(|it| waiting.remove_entry(it.as_str()?)) {
            schema.shift_remove("$ref");
            merge(schema, body);
            moved.insert(target);
        }
    });
    schema.as_object_mut().into_iter().for_each(|top| {
        top.retain(|keyword, value| match value {
            Value::Object(named) if DEFINITIONS.contains(&keyword.as_str()) => {
                named.retain(|name, _| !moved.contains(&format!("#/{keyword}/{name}")));
                !named.is_empty()
            }
            _ => true,
        });
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slimmed(parameters: Value) -> Value {
        let mut function = json!({"name": "f", "description": "Does.", "parameters": parameters});
        assert_eq!(slim(&mut function), function["parameters"] != parameters);
        function["parameters"].take()
    }

    #[test]
    fn what_pydantic_adds_is_dropped() {
        let optional = |schema: Value| json!({"anyOf": [schema, {"type": "null"}], "default": null});
        let sent = json!({
            "$defs": {
                "Unit": {"enum": ["c", "f"], "title": "Unit", "description": "A unit."},
                "Place": {"properties": {"unit": {"$ref": "#/$defs/Unit", "description": "Its unit."}}, "title": "Place"},
            },
            "description": "Does.",
            "properties": {"city_name": {"title": "City Name", "type": "string"}, "at": optional(json!({"$ref": "#/$defs/Place"}))},
            "required": ["city_name"],
            "title": "Arguments",
            "type": "object",
            "additionalProperties": false,
        });
        let at = json!({"properties": {"unit": {"enum": ["c", "f"], "description": "Its unit."}}});
        assert_eq!(
            slimmed(sent),
            json!({"properties": {"city_name": {"type": "string"}, "at": at}, "required": ["city_name"]})
        );
    }

    #[test]
    fn keywords_are_put_in_order_and_properties_keep_theirs() {
        let size = json!({"default": 1, "description": "Big.", "maximum": 9, "type": "integer"});
        let sent = json!({"properties": {"size": size, "type": {}}, "required": ["type"], "title": "Arguments"});
        let size = json!({"type": "integer", "description": "Big.", "default": 1, "maximum": 9});
        let shown = json!({"required": ["type"], "properties": {"size": size, "type": {}}});
        assert_eq!(slimmed(sent).to_string(), shown.to_string());
    }

    #[test]
    fn what_tells_the_model_something_stays() {
        let (nullable, to) =
            (json!([{"type": "integer"}, {"type": "null"}]), |it: &str| json!({"$ref": format!("#/{it}")}));
        let deep = |inner: Value| (0..40).fold(inner, |inner, _| json!({"items": inner}));
        for schema in [
            json!({"type": "object", "properties": {}}),
            json!({"properties": {"a": {"type": "object", "properties": {"b": {"type": "string", "enum": ["c"]}}}}}),
            json!({"properties": {"title": {"type": "string"}, "default": {"const": {"default": null}}, "t": {"title": "In °C"}}}),
            json!({"properties": {"a": {"anyOf": nullable}}, "required": ["a"], "description": "More."}),
            json!({"properties": {"a": {"anyOf": nullable, "default": 5}}, "additionalProperties": true}),
            json!({"$defs": {"A": {"type": "null"}}, "properties": {"a": to("$defs/A"), "b": to("$defs/A")}}),
            json!({"$defs": {"A": {"items": to("$defs/A")}}, "properties": {"a": to("$defs/A")}}),
            json!({"$defs": {"A": {"type": "null"}}, "properties": {"a": {"not": to("$defs/A")}}}),
            json!({"properties": {"a": {"anyOf": nullable}, "b": to("properties/a/anyOf/0")}}),
            json!({"$defs": {"A": deep(json!({}))}, "properties": {"a": deep(to("$defs/A"))}}),
        ] {
            assert_eq!(slimmed(schema.clone()).to_string(), schema.to_string());
        }
    }
}
