//! An object's schema property by property, for dialects that write each on its own.

use rouse_grammar::Occurs;
use serde_json::{Map, Value, json};

use super::format_of;
use super::masks::visit;

/// References and branches are followed this deep. Beyond it, a value may be of any kind.
const MAX_DEPTH: usize = 8;
/// Each property has its own copy of what it refers to. Beyond this in all, masks let the rest be any JSON.
const MAX_COPIED_BYTES: usize = 512 << 10;
const OTHER_TYPES: [&str; 6] = ["null", "boolean", "integer", "number", "array", "object"];

/// What a value may be.
#[derive(Clone, Default)]
pub struct Kinds {
    pub has_any_string: bool,
    /// Those that the schema lists.
    pub strings: Vec<String>,
    /// The types other than string.
    pub others: Vec<&'static str>,
}

pub struct Property {
    pub kinds: Kinds,
    /// The value as JSON, as a part of a grammar.
    pub format: Value,
    pub is_required: bool,
}

pub struct Fields {
    pub named: Vec<(String, Property)>,
    /// What any other key has, if there may be any.
    pub further: Option<Property>,
    /// Whether output in this form may break the schema where JSON would not.
    pub has_gaps: bool,
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn target<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// What a chain of references leads to.
pub(super) fn resolved<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
    std::iter::successors(Some(schema), |schema| target(root, schema)).take(MAX_DEPTH).last().unwrap_or(schema)
}

impl Property {
    pub fn occurs(&self) -> Occurs {
        if self.is_required { Occurs::Once } else { Occurs::AtMostOnce }
    }
}

impl Kinds {
    pub fn admits_other(&self, value: &Value) -> bool {
        let kind = type_of(value);
        self.others.contains(&kind) || kind == "integer" && self.others.contains(&"number")
    }

    /// `budget` bounds the work on branches that refer to one another.
    fn add(&mut self, root: &Value, schema: &Value, depth: usize, budget: &mut usize) {
        let listed = schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice));
        let branches = ["anyOf", "oneOf", "allOf"].into_iter().find_map(|keyword| schema[keyword].as_array());
        let deeper = target(root, schema).map(std::slice::from_ref).or(branches.map(Vec::as_slice));
        *budget = budget.saturating_sub(1);
        if let Some(listed) = listed {
            self.strings.extend(listed.iter().filter_map(Value::as_str).map(str::to_owned));
            self.others.extend(listed.iter().filter(|value| !value.is_string()).map(type_of));
        } else if let Some(deeper) = deeper.filter(|_| depth < MAX_DEPTH && *budget > 0) {
            deeper.iter().for_each(|schema| self.add(root, schema, depth + 1, budget));
        } else {
            let types = &schema["type"];
            let may_be = |kind: &str| {
                types.is_null() || types == kind || types.as_array().is_some_and(|all| all.contains(&kind.into()))
            };
            self.has_any_string |= may_be("string");
            self.others.extend(OTHER_TYPES.into_iter().filter(|kind| may_be(kind)));
        }
    }
}

/// A part of a schema with all that it refers to, so that it can stand alone. That is paid for from `budget`, in bytes.
pub(super) fn detached(root: &Value, part: &Value, budget: &mut usize) -> Option<Value> {
    let (mut paths, mut definitions) = (Vec::<String>::new(), Map::new());
    let relink = |mut schema: Value, paths: &mut Vec<String>| {
        visit(&mut schema, &mut |schema| {
            if let Some(Value::String(path)) = schema.get_mut("$ref") {
                let index = paths.iter().position(|known| known == path).unwrap_or(paths.len());
                paths.extend((index == paths.len()).then(|| path.clone()));
                *path = format!("#/$defs/{index}");
            }
        });
        schema
    };
    let mut own = relink(part.clone(), &mut paths);
    while let Some(path) = paths.get(definitions.len()) {
        let mut target = root.pointer(path.strip_prefix('#')?).filter(|_| *budget > 0)?.clone();
        *budget = budget.saturating_sub(target.to_string().len());
        // A reference to the whole brings only what is reached from it.
        target.as_object_mut().into_iter().for_each(|it| it.retain(|key, _| key != "$defs" && key != "definitions"));
        definitions.insert(definitions.len().to_string(), relink(target, &mut paths));
    }
    if !definitions.is_empty() {
        own.as_object_mut()?.insert("$defs".into(), definitions.into());
    }
    Some(own).filter(|own| !own.is_array())
}

impl Fields {
    /// `root` is as the masks have it.
    pub(super) fn of(root: &Value) -> Self {
        let object = resolved(root, root);
        let (mut budget, mut has_gaps) = (MAX_COPIED_BYTES, false);
        let mut property = |schema: &Value, is_required| {
            let (mut kinds, alone) = (Kinds::default(), detached(root, schema, &mut budget));
            kinds.add(root, schema, 0, &mut 1024);
            // A bare text that reads as a number or a list is taken for one, whatever else its schema asks of that.
            let is_ambiguous =
                kinds.has_any_string && kinds.others.iter().any(|kind| !["null", "boolean"].contains(kind));
            has_gaps |= alone.is_none() || is_ambiguous;
            Property { kinds, format: format_of(&alone.unwrap_or(json!({}))), is_required }
        };
        let is_required = |key: &str| object["required"].as_array().is_some_and(|all| all.contains(&key.into()));
        let named = object["properties"].as_object().into_iter().flatten();
        let further = match &object["additionalProperties"] {
            Value::Null if object["properties"].is_null() => Some(&Value::Bool(true)),
            Value::Null | Value::Bool(false) => None,
            schema => Some(schema),
        };
        let named: Vec<_> = named.map(|(key, schema)| (key.clone(), property(schema, is_required(key)))).collect();
        let further = further.map(|schema| property(schema, false));
        // A further key may repeat a named one.
        Self { has_gaps: has_gaps || further.is_some() && !named.is_empty(), named, further }
    }

    pub fn get(&self, key: &str) -> Option<&Property> {
        self.named.iter().find(|(name, _)| name == key).map(|(_, property)| property).or(self.further.as_ref())
    }
}
