//! Hermes calls, as Granite 4, Qwen2.5, Qwen3 and Hermes 3 write them:
//!
//! ```text
//! <tool_call>
//! {"name": "NAME", "arguments": {…}}
//! </tool_call>
//! ```

use rouse_checkpoint::Vocabulary;
use serde_json::{Value, json};

use super::{Dialect, Parser, Piece, Rules};

const OPEN: &str = "<tool_call>";
/// Begins with the brace that closes the call's object.
const CLOSE: &str = "}\n</tool_call>";

pub struct Hermes;

pub fn is_spoken(template: &str, vocabulary: &Vocabulary) -> bool {
    // Qwen3-Coder has the same marker around XML. A marker without bytes can be neither masked nor parsed.
    let marker_bytes = vocabulary.added_token(OPEN).and_then(|token| vocabulary.tokens().get(token as usize));
    template.contains(OPEN) && !template.contains("<function=") && marker_bytes.is_none_or(|bytes| !bytes.is_empty())
}

/// What lies between the marker and the arguments.
fn header(name: &str) -> String {
    format!("\n{{\"name\": {}, \"arguments\": ", Value::from(name))
}

impl Dialect for Hermes {
    fn format(&self, rules: &Rules) -> Value {
        let tags = rules.tools.iter().map(|tool| json!({"type": "tag", "begin": format!("{OPEN}{}", header(&tool.name)), "content": tool.parameters.format, "end": CLOSE}));
        let (tags, single): (Vec<Value>, _) = (tags.collect(), !rules.parallel);
        let calls = || json!({"type": "tags_with_separator", "tags": tags, "separator": "\n", "at_least_one": true, "stop_after_first": single});
        match &rules.answer {
            _ if rules.must_call => calls(),
            Some(answer) if tags.is_empty() => answer.format.clone(),
            Some(answer) => json!({"type": "or", "elements": [calls(), answer.format]}),
            None if tags.is_empty() => json!({"type": "any_text", "excludes": [OPEN]}),
            None => json!({"type": "triggered_tags", "triggers": [OPEN], "tags": tags, "stop_after_first": single}),
        }
    }

    fn parser(&self, rules: &Rules) -> Box<dyn Parser> {
        Box::new(HermesParser {
            headers: rules.tools.iter().map(|tool| (header(&tool.name), tool.name.clone())).collect(),
            answer_is_json: rules.answer.is_some(),
            state: State::Text,
            held: String::new(),
            follows_call: false,
        })
    }
}

#[derive(Clone, Copy)]
enum State {
    Text,
    /// A JSON answer, in whose strings a marker means nothing.
    Answer,
    Header,
    Arguments {
        depth: usize,
        in_string: bool,
        escaped: bool,
    },
    /// With this many bytes of [`CLOSE`] to come.
    Closing(usize),
}

struct HermesParser {
    /// Each tool's header and name.
    headers: Vec<(String, String)>,
    answer_is_json: bool,
    state: State,
    /// A header so far; or in text, white space and the beginning of a marker.
    held: String,
    follows_call: bool,
}

fn append(out: &mut Vec<Piece>, piece: Piece) {
    match (out.last_mut(), piece) {
        (Some(Piece::Text(text)), Piece::Text(more)) | (Some(Piece::Arguments(text)), Piece::Arguments(more)) => {
            *text += &more
        }
        (_, piece) => out.push(piece),
    }
}

impl HermesParser {
    /// White space beside a call is part of the format, not of the text.
    fn text(&mut self, c: char, out: &mut Vec<Piece>) -> State {
        if self.follows_call && self.held.is_empty() && c.is_whitespace() {
            return State::Text;
        }
        self.held.push(c);
        let marker = (1..=OPEN.len()).rev().find(|length| self.held.ends_with(&OPEN[..*length])).unwrap_or(0);
        let certain = self.held[..self.held.len() - marker].trim_end().len();
        if certain > 0 {
            append(out, Piece::Text(self.held.drain(..certain).collect()));
            self.follows_call = false;
            if self.answer_is_json {
                return State::Answer;
            }
        }
        if marker < OPEN.len() {
            return State::Text;
        }
        self.held.clear();
        State::Header
    }

    fn header(&mut self, c: char, out: &mut Vec<Piece>) -> State {
        self.held.push(c);
        let Some((_, name)) = self.headers.iter().find(|(header, _)| *header == self.held) else {
            return State::Header;
        };
        out.push(Piece::CallStart { name: name.clone() });
        self.held.clear();
        self.follows_call = true;
        State::Arguments { depth: 0, in_string: false, escaped: false }
    }
}

impl Parser for HermesParser {
    fn push(&mut self, text: &str, out: &mut Vec<Piece>) {
        for c in text.chars() {
            self.state = match self.state {
                State::Text => self.text(c, out),
                State::Answer => {
                    append(out, Piece::Text(c.into()));
                    State::Answer
                }
                State::Header => self.header(c, out),
                State::Arguments { depth: 0, in_string: false, .. } if c == '}' => {
                    out.push(Piece::CallEnd);
                    State::Closing(CLOSE.len() - 1)
                }
                State::Arguments { depth, in_string, escaped } => {
                    append(out, Piece::Arguments(c.into()));
                    let depth = match c {
                        '{' if !in_string => depth + 1,
                        '}' if !in_string => depth - 1,
                        _ => depth,
                    };
                    State::Arguments {
                        depth,
                        in_string: in_string != (c == '"' && !escaped),
                        escaped: c == '\\' && !escaped,
                    }
                }
                State::Closing(1) => State::Text,
                State::Closing(left) => State::Closing(left - 1),
            };
        }
    }

    fn finish(&mut self, out: &mut Vec<Piece>) {
        if matches!(self.state, State::Text) && !self.held.is_empty() {
            append(out, Piece::Text(std::mem::take(&mut self.held)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dialect::Tool;
    use crate::schema::Schemas;
    use crate::schema::tests::allows;

    fn rules(must_call: bool, parallel: bool, tools: &[&str], answer: Option<Value>) -> Rules {
        let check = |schema: Value| Schemas::new().check(&schema).unwrap();
        let tool = |name: &&str| Tool { name: (*name).to_owned(), parameters: check(json!({"type": "object"})) };
        Rules { tools: tools.iter().map(tool).collect(), must_call, parallel, answer: answer.map(check) }
    }

    fn call(name: &str, arguments: &str) -> (String, [Piece; 3]) {
        let pieces = [Piece::CallStart { name: name.into() }, Piece::Arguments(arguments.into()), Piece::CallEnd];
        (format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>"), pieces)
    }

    #[test]
    fn what_the_grammar_allows_parses_the_same_wherever_it_is_split() {
        let text = |text: &str| vec![Piece::Text(text.into())];
        let (f, f_pieces) = call("f", r#"{"a": "\"}} </tool_call> <tool_call>\\", "b": {"c": ["烏"]}}"#);
        let (fg, fg_pieces) = call("f.g", "{}");
        let (auto, json) =
            (rules(false, true, &["f", "f.g"], None), rules(false, true, &["f"], Some(json!({"type": "string"}))));
        for (rules, output, want) in [
            (&auto, " a <tool b <\n".to_owned(), text(" a <tool b <\n")),
            (
                &auto,
                format!("I will <<\n{f}\n{fg}\n"),
                [text("I will <<"), f_pieces.to_vec(), fg_pieces.to_vec()].concat(),
            ),
            (&auto, format!("{fg}\nDone <tool_"), [fg_pieces.to_vec(), text("Done <tool_")].concat()),
            (
                &rules(true, true, &["f", "f.g"], None),
                format!("{fg}\n{f}"),
                [fg_pieces.clone(), f_pieces.clone()].concat(),
            ),
            (&json, "\"a <tool_call> b\"".to_owned(), text("\"a <tool_call> b\"")),
            (&json, f.clone(), f_pieces.to_vec()),
        ] {
            assert!(allows(&Hermes.format(rules), &output), "{output}");
            for (split, _) in output.char_indices() {
                let (mut parser, mut pieces) = (Hermes.parser(rules), Vec::new());
                parser.push(&output[..split], &mut pieces);
                parser.push(&output[split..], &mut pieces);
                parser.finish(&mut pieces);
                assert_eq!(pieces, want, "{output:?} split at {split}");
            }
        }
    }

    #[test]
    fn the_grammar_forbids_what_the_rules_forbid() {
        let (f, _) = call("f", "{}");
        for (rules, output) in [
            (rules(true, true, &["f"], None), "text".to_owned()),
            (rules(true, true, &["f"], None), String::new()),
            (rules(true, false, &["f"], None), format!("{f}\n{f}")),
            (rules(false, false, &["f"], None), format!("{f}\n{f}")),
            (rules(false, true, &["g"], None), f.clone()),
            (rules(false, true, &[], None), f.clone()),
            (rules(false, true, &["f"], None), call("f", "[]").0),
        ] {
            assert!(!allows(&Hermes.format(&rules), &output), "{output}");
        }
    }
}
