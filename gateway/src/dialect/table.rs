//! Every dialect. A block of calls is
//!
//! ```text
//! open header arguments footer (separator header arguments footer)* close
//! ```
//!
//! Where there are several spellings, the model may write any, and the first is the one for past calls.

use rouse_api::ToolFormat;
use serde_json::Value;

use crate::prompt::python_json::dumps;

/// In a header, these stand for the tool's name, and for a call's id of nine letters or digits.
pub const NAME: &str = "{name}";
pub const ID: &str = "{id}";
pub const ID_LENGTH: usize = 9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// Each call stands alone, with text before and after it.
    Anywhere,
    /// The block ends the reply.
    AfterText,
    /// A reply is calls or text, and its beginning says which.
    Alone,
}

/// Arguments as a list of tags: `open key after_key value close`.
pub struct Tags {
    pub open: &'static str,
    /// Before a bare string, and before JSON. If they are the same, only the schema tells the two apart.
    pub after_key: [&'static str; 2],
    /// A bare string cannot hold this.
    pub close: &'static str,
    pub after_close: &'static str,
}

pub struct Dialect {
    pub place: Place,
    /// A block begins with one of these, and text cannot.
    pub triggers: &'static [&'static str],
    /// White space that may come before a block that is all of a reply.
    pub lead: &'static str,
    pub opens: &'static [&'static str],
    pub headers: &'static [&'static str],
    /// `None` for a JSON object.
    pub tags: Option<Tags>,
    pub footers: &'static [&'static str],
    /// `None` if a turn has only one call.
    pub separator: Option<&'static str>,
    pub close: &'static str,
    /// What a reply that is no call must begin with.
    pub text_open: &'static str,
    /// These are dropped from text, and the next are kept out of it.
    pub wrappers: &'static [&'static str],
    pub strays: &'static [&'static str],
    /// For a template that knows no tools: the roles of the turn that lists them, and of a result.
    pub roles: Option<[&'static str; 2]>,
}

const NAMED_ARGUMENTS: &str = r#"{"name": "{name}", "arguments": "#;
const NAMED_PARAMETERS: &str = r#"{"name": "{name}", "parameters": "#;

const USUAL: Dialect = Dialect {
    place: Place::AfterText,
    triggers: &[],
    lead: "",
    opens: &[""],
    headers: &[NAMED_ARGUMENTS],
    tags: None,
    footers: &["}"],
    separator: None,
    close: "",
    text_open: "",
    wrappers: &[],
    strays: &[],
    roles: None,
};

const HERMES: Dialect = Dialect {
    place: Place::Anywhere,
    triggers: &["<tool_call>"],
    headers: &["<tool_call>\n{\"name\": \"{name}\", \"arguments\": "],
    footers: &["}\n</tool_call>"],
    separator: Some("\n"),
    strays: &["</tool_call>"],
    ..USUAL
};

const QWEN3_XML: Dialect = Dialect {
    headers: &["<tool_call>\n<function={name}>\n"],
    tags: Some(Tags { open: "<parameter=", after_key: [">\n"; 2], close: "\n</parameter>", after_close: "\n" }),
    footers: &["</function>\n</tool_call>"],
    ..HERMES
};

/// Granite 3.1 writes `<tool_call>`, though its template asks for the special token.
const GRANITE3: Dialect = Dialect {
    triggers: &["<|tool_call|>", "<tool_call>"],
    opens: &["<|tool_call|>[", "<|tool_call|> [", "<tool_call>[", "<tool_call> ["],
    separator: Some(", "),
    close: "]",
    ..USUAL
};

const LLAMA3: Dialect = Dialect {
    place: Place::Alone,
    triggers: &["<|python_tag|>", r#"{"name": ""#, r#"{"type": "function", "name": ""#],
    opens: &["", "<|python_tag|>"],
    wrappers: &["<|python_tag|>"],
    headers: &[NAMED_PARAMETERS, r#"{"type": "function", "name": "{name}", "parameters": "#],
    ..USUAL
};

const MISTRAL: Dialect = Dialect {
    triggers: &["[TOOL_CALLS]"],
    headers: &["[TOOL_CALLS]{name}[ARGS]"],
    footers: &[""],
    separator: Some(""),
    strays: &["[ARGS]", "[CALL_ID]"],
    ..USUAL
};

const MISTRAL_ID: Dialect = Dialect { headers: &["[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"], ..MISTRAL };

const MISTRAL_LIST: Dialect = Dialect {
    triggers: &["[TOOL_CALLS]"],
    opens: &["[TOOL_CALLS][", "[TOOL_CALLS] ["],
    footers: &[r#", "id": "{id}"}"#, "}"],
    ..GRANITE3
};

const INTERNLM2: Dialect = Dialect {
    triggers: &["<|action_start|>"],
    opens: &["<|action_start|><|plugin|>\n"],
    headers: &[NAMED_PARAMETERS, NAMED_ARGUMENTS],
    footers: &["}<|action_end|>"],
    strays: &["<|plugin|>", "<|action_end|>"],
    roles: Some(["system name=<|plugin|>", "environment name=<|plugin|>"]),
    ..USUAL
};

/// The token that ends a call also ends the turn.
const HARMONY: Dialect = Dialect {
    place: Place::Alone,
    lead: " ",
    headers: &[
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.{name}<|message|>",
        "to=functions.{name}<|channel|>commentary json<|message|>",
        "to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>",
    ],
    footers: &[""],
    text_open: "<|channel|>final<|message|>",
    wrappers: &["<|channel|>final<|message|>"],
    strays: &["<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"],
    ..USUAL
};

const DEEPSEEK_V31: Dialect = Dialect {
    triggers: &["<｜tool▁calls▁begin｜>"],
    opens: &["<｜tool▁calls▁begin｜>"],
    headers: &["<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>"],
    footers: &["<｜tool▁call▁end｜>"],
    separator: Some(""),
    close: "<｜tool▁calls▁end｜>",
    strays: &["<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
    ..USUAL
};

macro_rules! dsml {
    ($space:literal, $block:literal) => {
        Dialect {
            triggers: &["<｜DSML｜"],
            lead: "\n\n",
            opens: &[concat!("<｜DSML｜", $space, $block, ">\n")],
            headers: &[concat!("<｜DSML｜", $space, "invoke name=\"{name}\">\n")],
            tags: Some(Tags {
                open: concat!("<｜DSML｜", $space, "parameter name=\""),
                after_key: ["\" string=\"true\">", "\" string=\"false\">"],
                close: concat!("</｜DSML｜", $space, "parameter>"),
                after_close: "\n",
            }),
            footers: &[concat!("</｜DSML｜", $space, "invoke>\n"), concat!("\n</｜DSML｜", $space, "invoke>\n")],
            separator: Some(""),
            close: concat!("</｜DSML｜", $space, $block, ">"),
            strays: &["</｜DSML｜"],
            ..USUAL
        }
    };
}

impl Dialect {
    /// For a completion, whose text has no parts.
    pub const NONE: &Self = &USUAL;

    pub fn of(format: ToolFormat) -> &'static Self {
        match format {
            ToolFormat::Generic | ToolFormat::Hermes => &HERMES,
            ToolFormat::Qwen3Xml => &QWEN3_XML,
            ToolFormat::Granite3 => &GRANITE3,
            ToolFormat::Llama3 => &LLAMA3,
            ToolFormat::Mistral => &MISTRAL,
            ToolFormat::MistralId => &MISTRAL_ID,
            ToolFormat::MistralList => &MISTRAL_LIST,
            ToolFormat::Internlm2 => &INTERNLM2,
            ToolFormat::Harmony => &HARMONY,
            ToolFormat::DeepseekV31 => &DEEPSEEK_V31,
            ToolFormat::DeepseekV32 => &dsml!("", "function_calls"),
            ToolFormat::DeepseekV4 => &dsml!("", "tool_calls"),
            ToolFormat::DeepseekV41 => &dsml!(" ", "calls"),
        }
    }

    /// A block of calls as the model would write it, from their names and arguments.
    pub fn write<'a>(&self, calls: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
        let one = |(index, (name, arguments)): (usize, (&str, &Value))| {
            let with_id = |text: &str| text.replace(ID, &format!("{index:0ID_LENGTH$}"));
            let arguments = match (&self.tags, arguments) {
                (Some(tags), Value::Object(fields)) => {
                    fields.iter().map(|(key, value)| tags.write(key, value)).collect()
                }
                (_, Value::String(unparsed)) => unparsed.clone(),
                _ => dumps(arguments),
            };
            [with_id(self.headers[0]).replace(NAME, name), arguments, with_id(self.footers[0])].concat()
        };
        let calls: Vec<String> = calls.enumerate().map(one).collect();
        [self.opens[0], &calls.join(self.separator.unwrap_or("\n")), self.close].concat()
    }
}

impl Tags {
    fn write(&self, key: &str, value: &Value) -> String {
        let text = value.as_str().map_or_else(|| dumps(value), str::to_owned);
        [self.open, key, self.after_key[usize::from(!value.is_string())], &text, self.close, self.after_close].concat()
    }
}
