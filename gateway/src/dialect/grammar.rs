//! The grammar of a reply, as a format of XGrammar's structural tags.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::table::{ID, ID_LENGTH, NAME, Place};
use super::{Syntax, Thinking, Tool, tagged};

/// As much as templates put around reasoning.
const SPACE: &str = "[ \\n]{0,2}";

pub fn constant(text: &str) -> Value {
    json!({"type": "const_string", "value": text})
}

fn regex(pattern: &str) -> Value {
    json!({"type": "regex", "pattern": pattern})
}

pub fn text_without(markers: &[&str]) -> Value {
    json!({"type": "any_text", "excludes": markers})
}

pub fn optional(content: Value) -> Value {
    json!({"type": "optional", "content": content})
}

fn group(kind: &str, mut elements: Vec<Value>) -> Value {
    match elements.len() {
        0 => constant(""),
        1 => elements.remove(0),
        _ => json!({"type": kind, "elements": elements}),
    }
}

pub fn sequence(elements: impl IntoIterator<Item = Value>) -> Value {
    group("sequence", elements.into_iter().filter(|element| element["value"] != "").collect())
}

pub fn either(elements: impl IntoIterator<Item = Value>) -> Value {
    group("or", elements.into_iter().collect())
}

/// Any of these spellings, for one tool.
fn spelt(spellings: &[&str], name: &str) -> Value {
    let named = |text: &str| constant(&text.replace(NAME, name));
    either(spellings.iter().map(|spelling| match spelling.split_once(ID) {
        Some((before, after)) => sequence([named(before), regex(&format!("[A-Za-z0-9]{{{ID_LENGTH}}}")), named(after)]),
        None => named(spelling),
    }))
}

/// A pattern for the texts that begin with none of `prefixes`, nor with one of the characters in `barred`.
fn not_beginning(prefixes: &[&str], barred: &str) -> String {
    let firsts: BTreeSet<char> = prefixes.iter().filter_map(|prefix| prefix.chars().next()).collect();
    let escaped = |c: &char| format!("\\u{:04x}", u32::from(*c));
    let mut branches = vec![format!("[^{barred}{}][\\s\\S]*", firsts.iter().map(escaped).collect::<String>())];
    for first in &firsts {
        let rests: Vec<&str> = prefixes.iter().filter_map(|prefix| prefix.strip_prefix(*first)).collect();
        branches.extend((!rests.contains(&"")).then(|| escaped(first) + &not_beginning(&rests, "")));
    }
    format!("({})?", branches.join("|"))
}

impl Syntax {
    /// `None` if the reply is free.
    pub fn format(&self) -> Option<Value> {
        let reply = self.is_constrained().then(|| self.reply())?;
        let Some(Thinking { markers, is_open }) = self.thinking else { return Some(reply) };
        let rest = [text_without(&[markers.close]), constant(markers.close), regex(SPACE)];
        let open = [regex(SPACE), spelt(markers.opens, "")];
        Some(sequence([if is_open { sequence(rest) } else { optional(sequence(open.into_iter().chain(rest))) }, reply]))
    }

    fn arguments(&self, tool: &Tool) -> Value {
        let as_json = || tool.parameters.format.clone();
        self.dialect.tags.as_ref().map_or_else(as_json, |tags| tagged::format(tags, &tool.parameters))
    }

    /// Of a dialect whose calls stand anywhere. Those have one plain header and footer.
    fn tags(&self) -> Vec<Value> {
        let tag = |tool: &Tool| {
            let (begin, end) = (self.dialect.headers[0].replace(NAME, &tool.name), self.dialect.footers[0]);
            json!({"type": "tag", "begin": begin, "content": self.arguments(tool), "end": end})
        };
        self.rules.tools.iter().map(tag).collect()
    }

    fn block(&self) -> Value {
        let dialect = self.dialect;
        let separator = dialect.separator.filter(|_| self.rules.parallel);
        let tags = if dialect.place == Place::Anywhere {
            self.tags()
        } else {
            // XGrammar wants an end for a tag that holds a list of tags, and can have no id in an end.
            let (footers, ends) =
                if dialect.tags.is_some() { (&[""][..], dialect.footers) } else { (dialect.footers, &[""][..]) };
            let call =
                |tool: &Tool| sequence([spelt(dialect.headers, &tool.name), self.arguments(tool), spelt(footers, "")]);
            vec![json!({"type": "tag", "begin": "", "content": either(self.rules.tools.iter().map(call)), "end": ends})]
        };
        let calls = json!({
            "type": "tags_with_separator",
            "tags": tags,
            "separator": separator.unwrap_or_default(),
            "at_least_one": true,
            "stop_after_first": separator.is_none(),
        });
        sequence([spelt(dialect.opens, ""), calls, constant(dialect.close)])
    }

    fn reply(&self) -> Value {
        let (dialect, rules) = (self.dialect, &self.rules);
        let lead = (!dialect.lead.is_empty()).then(|| optional(constant(dialect.lead)));
        let only_calls = (!rules.tools.is_empty()).then(|| sequence(lead.into_iter().chain([self.block()])));
        let or_calls =
            |text: Value| either(only_calls.clone().into_iter().chain([sequence([constant(dialect.text_open), text])]));
        let of_thinking =
            self.thinking.iter().flat_map(|it| it.markers.opens.iter().copied().chain([it.markers.close]));
        let strays: Vec<&str> = dialect.strays.iter().copied().chain(of_thinking).collect();
        let text = text_without(&[dialect.triggers, &strays].concat());
        match (dialect.place, &rules.answer) {
            _ if rules.must_call => either(only_calls),
            (_, Some(answer)) => or_calls(answer.format.clone()),
            (Place::Alone, _) if dialect.text_open.is_empty() => {
                let firsts: Vec<&str> = dialect.triggers.iter().chain(&strays).copied().collect();
                or_calls(regex(&format!("{SPACE}{}", not_beginning(&firsts, " \\n\\r\\t\\f"))))
            }
            (Place::Alone, _) => or_calls(text),
            _ if rules.tools.is_empty() => text,
            (Place::AfterText, _) => sequence([text, optional(self.block())]),
            (Place::Anywhere, _) => json!({
                "type": "triggered_tags",
                "triggers": dialect.triggers,
                "tags": self.tags(),
                "stop_after_first": !rules.parallel,
                "excludes": strays,
            }),
        }
    }
}
