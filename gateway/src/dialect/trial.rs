//! Walks through a dialect's grammar, and what must hold of any reply that one ends in. Tests and fuzzing share them.

use rouse_api::ToolFormat::{self, *};
use rouse_grammar::Grammar;
use serde_json::json;

use super::*;
use crate::schema::{Schemas, over_bytes};

/// The token that ends a reply. Those below are bytes, and those above are markers.
pub const END: usize = 256;

pub const FORMATS: [ToolFormat; 13] = [
    Hermes,
    Qwen3Xml,
    Granite3,
    Llama3,
    Mistral,
    MistralId,
    MistralList,
    Internlm2,
    Harmony,
    DeepseekV31,
    DeepseekV32,
    DeepseekV4,
    DeepseekV41,
];

fn tools() -> Vec<Tool> {
    let rich = json!({
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer", "minimum": 0, "maximum": 99},
            "tea": {"enum": ["烏龍茶", "true", 7]},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "tree": {"$ref": "#/$defs/tree"},
        },
        "required": ["text"],
        "$defs": {"tree": {"type": "object", "properties": {"leaf": {"type": "string"}, "more": {"$ref": "#/$defs/tree"}}}},
    });
    let none = json!({"type": "object", "properties": {}, "additionalProperties": false});
    let schemas = [("f", rich), ("f.g", none), ("any", json!({"type": "object"}))];
    schemas.map(|(name, schema)| Tool { name: name.into(), parameters: Schemas::new().check(&schema).unwrap() }).into()
}

pub fn auto() -> Rules {
    Rules { has_seen_tools: true, tools: tools(), parallel: true, ..Rules::default() }
}

pub fn answering(schema: Value) -> Rules {
    let schema = Schemas::new().check(&schema).unwrap();
    Rules { answer: Some(Answer { format: schema.format.clone(), schema: Some(schema) }), ..auto() }
}

/// With the kind of reasoning that the family has, if `is_open` says anything.
pub fn syntax(format: ToolFormat, rules: Rules, is_open: Option<bool>) -> Arc<Syntax> {
    let index =
        [&[Harmony][..], &[Mistral, MistralId], &[Granite3]].iter().take_while(|it| !it.contains(&format)).count();
    let thinking = is_open.map(|is_open| Thinking { markers: &reasoning::ALL[index], is_open });
    Arc::new(Syntax { dialect: Dialect::of(format), thinking, rules })
}

pub fn markers(syntax: &Syntax) -> Vec<&'static str> {
    let dialect = syntax.dialect;
    let tags = dialect.tags.iter().flat_map(|it| [it.open, it.close, it.after_key[0], it.after_key[1]]);
    let thinking =
        syntax.thinking.iter().flat_map(|it| [it.markers.opens, &[it.markers.close], it.markers.wrappers].concat());
    let lists = [dialect.triggers, dialect.opens, dialect.footers, dialect.strays, dialect.wrappers, &[dialect.close]];
    lists.concat().into_iter().chain(tags).chain(thinking).filter(|marker| !marker.is_empty()).collect()
}

pub fn calls(pieces: &[Piece]) -> Vec<(&str, &str)> {
    let starts = pieces.iter().filter(|piece| matches!(piece, Piece::CallStart { .. })).count();
    let call = |three: &'_ [Piece]| matches!(three, [Piece::CallStart { .. }, Piece::Arguments(_), Piece::CallEnd]);
    let whole = pieces.windows(3).filter(|three| call(three)).map(|three| match three {
        [Piece::CallStart { name }, Piece::Arguments(arguments), _] => (name.as_str(), arguments.as_str()),
        _ => unreachable!(),
    });
    let whole: Vec<_> = whole.collect();
    assert_eq!(whole.len(), starts, "{pieces:?}");
    whole
}

pub struct Trial {
    format: ToolFormat,
    pub syntax: Arc<Syntax>,
    /// The tokens after `END`.
    pub longer: Vec<&'static str>,
    grammar: Grammar,
}

impl Trial {
    /// There are twelve kinds.
    pub fn new(format: ToolFormat, kind: usize) -> Self {
        let rules = match kind % 4 {
            0 => answering(json!({"type": "string"})),
            1 => auto(),
            other => Rules { must_call: true, parallel: other == 2, ..auto() },
        };
        let syntax = syntax(format, rules, [None, Some(false), Some(true)][kind % 3]);
        let longer = [markers(&syntax), vec!["烏", "\\\"", "\\\\", "null", "None", "{\"name\": \"", "\"}"]].concat();
        Self { format, grammar: over_bytes(&syntax.format().unwrap(), &longer), syntax, longer }
    }

    /// A way through the masks to an end. `choose` takes one of the tokens that are allowed.
    pub fn walk(&self, mut choose: impl FnMut(&[usize]) -> Option<usize>) -> Option<String> {
        let (mut matcher, mut output) = (self.grammar.matcher().unwrap(), Vec::new());
        for _ in 0..400 {
            let mask = matcher.mask().unwrap();
            let allowed = (0..=END + self.longer.len()).filter(|token| mask[token / 32] >> (token % 32) & 1 == 1);
            let token = choose(&allowed.collect::<Vec<_>>())?;
            matcher.accept(token as u32).unwrap();
            match token {
                END => return String::from_utf8(output).ok(),
                ..END => output.push(token as u8),
                _ => output.extend(self.longer[token - END - 1].bytes()),
            }
        }
        None
    }

    /// `pieces` are what the `output` of a walk was parsed to.
    pub fn check(&self, output: &str, pieces: &[Piece]) {
        let (Syntax { dialect, rules, .. }, calls) = (&*self.syntax, calls(pieces));
        let case = || format!("{:?} {output:?}: {pieces:?}", self.format);
        for (name, arguments) in &calls {
            let tool = rules.tools.iter().find(|tool| tool.name == *name).unwrap_or_else(|| panic!("{}", case()));
            // JSON's grammar allows lone surrogates, numbers beyond F64 and any depth, which the validator then refuses.
            let is_beyond_masks = |cause: &String| {
                ["out of range", "hex escape", "surrogate", "recursion limit"].iter().any(|it| cause.contains(it))
            };
            let outcome = tool.parameters.validate(arguments);
            assert!(outcome.as_ref().err().is_none_or(is_beyond_masks), "{} {outcome:?}", case());
        }
        let texts = || pieces.iter().filter_map(|it| if let Piece::Text(text) = it { Some(&**text) } else { None });
        let text: String = texts().collect();
        assert!(!rules.must_call || !calls.is_empty() && text.is_empty(), "{}", case());
        assert!(rules.parallel || calls.len() <= 1, "{}", case());
        if rules.answer.is_some() {
            assert!(calls.is_empty() == (text.starts_with('"') && text.ends_with('"')), "{}", case());
        } else if self.format != Llama3 {
            let mut leaked = dialect.triggers.iter().chain(dialect.strays);
            assert!(!leaked.any(|marker| texts().any(|text| text.contains(marker))), "{}", case());
        }
    }
}
