//! Users' JSON Schemas: checked once before any model is woken, and then used to validate output,
//! since masks leave some keywords unenforced.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use jsonschema::{ValidationError, Validator};
use lru::LruCache;
use serde_json::{Value, json};

/// Bounds the time that one schema can take to compile. Beyond it: 400.
pub const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_CACHED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Enough to indent nested JSON, while a model that is lost cannot write spaces for ever.
const MAX_WHITESPACE: u32 = 24;

pub struct Schema {
    /// The schema as a part of a grammar.
    pub format: Value,
    validator: Validator,
}

fn describe(error: &ValidationError<'_>) -> String {
    match error.instance_path().as_str() {
        "" => format!("{:.300}", error.to_string()),
        path => format!("at {path}, {:.300}", error.to_string()),
    }
}

impl Schema {
    pub fn validate(&self, text: &str) -> Result<(), String> {
        let value: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        self.validator.validate(&value).map_err(|error| describe(&error))
    }
}

/// A whole grammar, from its outermost part.
pub fn grammar(format: &Value) -> String {
    json!({"type": "structural_tag", "format": format}).to_string()
}

pub struct Schemas(Mutex<LruCache<blake3::Hash, Arc<Schema>>>);

impl Schemas {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(MAX_CACHED)))
    }

    /// The error says what is wrong with the schema.
    pub fn check(&self, schema: &Value) -> Result<Arc<Schema>, String> {
        let text = schema.to_string();
        if text.len() > MAX_SCHEMA_BYTES {
            return Err(format!("it has {} bytes, past the limit of {MAX_SCHEMA_BYTES}", text.len()));
        }
        let key = blake3::hash(text.as_bytes());
        let cache = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = cache().get(&key) {
            return Ok(known.clone());
        }
        // Offline, so that a `$ref` can name no file or host.
        let validator = jsonschema::options()
            .offline()
            .should_validate_formats(false)
            .build(schema)
            .map_err(|error| describe(&error))?;
        let format = json!({"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": MAX_WHITESPACE});
        rouse_grammar::check(&grammar(&format)).map_err(|error| format!("{:.300}", error.to_string()))?;
        let checked = Arc::new(Schema { format, validator });
        cache().put(key, checked.clone());
        Ok(checked)
    }
}
