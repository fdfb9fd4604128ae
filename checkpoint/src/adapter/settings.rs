//! PEFT's `adapter_config.json`, as far as it says what the tensors do not.

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{ADAPTER_CONFIG, PLAIN_REMEDY};
use crate::Error;
use crate::error::parse_json;

/// Each is tried on every module, and those that are more than a name take far longer.
const MAX_PATTERNS: usize = 1024;
const MAX_EXPRESSIONS: usize = 16;
const MAX_PATTERN_BYTES: usize = 256;
/// With any of these set, the same tensors mean something else. So it is with PEFT's variants, of which each release has
/// more: `use_…` and `…_config`, but for those that only concern training.
const OTHER_MEANINGS: [&str; 3] = ["alora_invocation_tokens", "layer_replication", "fan_in_fan_out"];
const OF_TRAINING: [&str; 2] = ["eva_config", "megatron_config"];
/// Other ways to begin, such as PiSSA, train against a base that they have changed.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Deserialize)]
struct Raw {
    peft_type: String,
    lora_alpha: Option<f32>,
    use_rslora: Option<bool>,
    alpha_pattern: Option<Map<String, Value>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

enum Pattern {
    Name(String),
    Expression(Regex),
}

pub struct Scales {
    alpha: f32,
    /// The first that matches the end of a module's name gives its alpha.
    patterns: Vec<(Pattern, f32)>,
    is_stabilised: bool,
}

fn unsupported(what: String) -> Error {
    Error::Unsupported { what, remedy: PLAIN_REMEDY }
}

impl Pattern {
    fn is_name(text: &str) -> bool {
        text.bytes().all(|it| it.is_ascii_alphanumeric() || b"._".contains(&it))
    }

    fn parse(text: &str) -> Option<Self> {
        if Self::is_name(text) {
            return Some(Self::Name(text.into()));
        }
        let expression = (text.len() <= MAX_PATTERN_BYTES).then(|| format!(r"^(.*\.)?({text})$"))?;
        regex_lite::RegexBuilder::new(&expression).size_limit(1 << 16).build().ok().map(Self::Expression)
    }

    fn matches(&self, module: &str) -> bool {
        match self {
            Self::Name(name) => module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
            Self::Expression(expression) => expression.is_match(module),
        }
    }
}

impl Scales {
    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        let Raw { peft_type, lora_alpha, use_rslora, alpha_pattern, rest } = parse_json(ADAPTER_CONFIG, json)?;
        if !peft_type.eq_ignore_ascii_case("lora") {
            return Err(unsupported(format!("an adapter of the type `{peft_type:.40}`")));
        }
        let is_variant =
            |name: &str| (name.starts_with("use_") || name.ends_with("_config")) && !OF_TRAINING.contains(&name);
        let is_set =
            |value: &Value| !value.is_null() && *value != false && value.as_object().is_none_or(|it| !it.is_empty());
        if let Some((name, _)) =
            rest.iter().find(|(name, it)| (OTHER_MEANINGS.contains(&name.as_str()) || is_variant(name)) && is_set(it))
        {
            return Err(unsupported(format!("an adapter with `{name:.40}`")));
        }
        let start = rest.get("init_lora_weights").and_then(Value::as_str);
        if let Some(name) = start.filter(|name| !PLAIN_STARTS.contains(&name.to_lowercase().as_str())) {
            return Err(unsupported(format!("an adapter for a base that `{name:.40}` has changed")));
        }
        let patterns = alpha_pattern.unwrap_or_default();
        if patterns.len() > MAX_PATTERNS || patterns.keys().filter(|it| !Pattern::is_name(it)).count() > MAX_EXPRESSIONS
        {
            let what = format!("an `alpha_pattern` of over {MAX_PATTERNS} names or {MAX_EXPRESSIONS} expressions");
            return Err(unsupported(what));
        }
        let pattern = |(text, alpha): (&String, &Value)| {
            let wrong =
                || Error::damaged(ADAPTER_CONFIG, format!("its `alpha_pattern` for `{text:.80}` cannot be read"));
            Pattern::parse(text).zip(alpha.as_f64().map(|it| it as f32)).ok_or_else(wrong)
        };
        let patterns: Vec<_> = patterns.iter().map(pattern).collect::<Result<_, _>>()?;
        let alpha = lora_alpha.unwrap_or(8.0);
        if !patterns.iter().map(|(_, alpha)| alpha).chain([&alpha]).all(|alpha| alpha.is_finite()) {
            return Err(Error::damaged(ADAPTER_CONFIG, "an alpha is too large"));
        }
        Ok(Self { alpha, patterns, is_stabilised: use_rslora == Some(true) })
    }

    pub fn of(&self, module: &str, rank: usize) -> f32 {
        let alpha = self.patterns.iter().find(|(it, _)| it.matches(module)).map_or(self.alpha, |(_, alpha)| *alpha);
        alpha / if self.is_stabilised { (rank as f32).sqrt() } else { rank as f32 }
    }
}
