//! `response_format`, and vLLM's `guided_*` and `structured_outputs`: what an answer must be like.

use serde_json::{Map, Value, json};

use super::Body;
use super::tools::{check_schema, within_limits};
use crate::dialect::Answer;
use crate::error::ApiError;
use crate::schema::formats::{constant, either, regex};
use crate::schema::{self, MAX_SCHEMA_BYTES, Schemas};

const KINDS: [&str; 4] = ["json", "regex", "choice", "grammar"];

fn of_schema(schemas: &Schemas, schema: &Value, param: &str) -> Result<Answer, ApiError> {
    let owner = format!("`{}`", param.trim_end_matches(".json_schema.schema"));
    let schema = check_schema(schemas, schema, param, &owner)?;
    Ok(Answer { format: schema.format.clone(), schema: Some(schema) })
}

/// `kind` is one of [`KINDS`].
fn guided(schemas: &Schemas, kind: &str, given: Value, param: &str) -> Result<Answer, ApiError> {
    let format = match (kind, given) {
        ("json", Value::String(text)) => {
            let schema = serde_json::from_str(&text)
                .map_err(|error| ApiError::invalid(param, format!("must be a JSON Schema: {error}")))?;
            return of_schema(schemas, &schema, param);
        }
        ("json", schema) => return of_schema(schemas, &schema, param),
        ("regex", Value::String(pattern)) => regex(&pattern),
        ("grammar", Value::String(grammar)) => json!({"type": "grammar", "grammar": grammar}),
        ("choice", Value::Array(texts)) if !texts.is_empty() && texts.iter().all(Value::is_string) => {
            either(texts.iter().filter_map(Value::as_str).map(constant))
        }
        ("choice", _) => return Err(ApiError::invalid(param, "must be a list of at least one string")),
        _ => return Err(ApiError::invalid(param, "must be a string")),
    };
    let grammar = schema::grammar(&format);
    if grammar.len() > MAX_SCHEMA_BYTES {
        return Err(ApiError::invalid(param, format!("is past the limit of {MAX_SCHEMA_BYTES} bytes; shorten it")));
    }
    let remedy = if kind == "grammar" { "write it in GBNF, with a rule named root" } else { "correct or simplify it" };
    rouse_grammar::check(&grammar)
        .map_err(|error| ApiError::invalid(param, format!("cannot be used: {:.300}; {remedy}", error.to_string())))?;
    Ok(Answer { format, schema: None })
}

impl Body {
    /// Whether it has any field that [`Self::answer`] reads.
    pub(super) fn may_shape_answer(&self) -> bool {
        let shapes =
            |name: &str| ["response_format", "structured_outputs"].contains(&name) || name.starts_with("guided_");
        self.fields.iter().any(|(name, value)| shapes(name) && !value.is_null())
    }

    pub(super) fn answer(&mut self, schemas: &Schemas) -> Result<Option<Answer>, ApiError> {
        let mut outputs: Map<String, Value> = self.take("structured_outputs")?.unwrap_or_default();
        outputs.retain(|_, value| !value.is_null() && *value != false);
        let mut given = Vec::new();
        if outputs.shift_remove("json_object").is_some() {
            given.push(("structured_outputs.json_object".to_owned(), "json", json!({"type": "object"})));
        }
        for kind in KINDS {
            let flat = format!("guided_{kind}");
            given.extend(self.take(&flat)?.map(|value| (flat, kind, value)));
            given.extend(outputs.shift_remove(kind).map(|value| (format!("structured_outputs.{kind}"), kind, value)));
        }
        if let Some(other) = outputs.keys().next() {
            return Err(ApiError::unsupported(&format!("structured_outputs.{other:.100}"), "leave it out"));
        }
        given.extend(
            self.response_format()?.map(|schema| ("response_format.json_schema.schema".to_owned(), "json", schema)),
        );
        if let [(first, ..), (second, ..), ..] = &given[..] {
            return Err(ApiError::invalid(first, format!("cannot be used together with `{second}`; leave one out")));
        }
        given
            .pop()
            .map(|(param, kind, value)| {
                let schemas = schemas.clone();
                within_limits(&param.clone(), || "it".into(), move || guided(&schemas, kind, value.clone(), &param))
            })
            .transpose()
    }

    /// Its schema.
    fn response_format(&mut self) -> Result<Option<Value>, ApiError> {
        let Some(format) = self.take::<Value>("response_format")? else { return Ok(None) };
        match (format["type"].as_str(), &format["json_schema"]["schema"]) {
            (Some("text"), _) => Ok(None),
            (Some("json_object"), _) => Ok(Some(json!({"type": "object"}))),
            (Some("json_schema"), Value::Null) => {
                Err(ApiError::invalid("response_format.json_schema.schema", "is missing; put the JSON Schema there"))
            }
            (Some("json_schema"), schema) => Ok(Some(schema.clone())),
            _ => Err(ApiError::invalid("response_format.type", r#"must be "text", "json_object" or "json_schema""#)),
        }
    }
}
