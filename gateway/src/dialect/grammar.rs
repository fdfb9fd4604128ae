//! The grammar of a reply, as a format of XGrammar's structural tags.

use std::collections::BTreeSet;

use serde_json::Value;

use super::table::{ID, ID_LENGTH, NAME, Place};
use super::{Syntax, Thinking, Tool, tagged};
use crate::schema::formats::{constant, either, optional, regex, repeated, sequence, text_without};

/// As much as templates put around reasoning.
const SPACE: &str = "[ \\n]{0,2}";

/// Any of these spellings.
fn spelt(spellings: &[&str]) -> Value {
    let id = || regex(&format!("[A-Za-z0-9]{{{ID_LENGTH}}}"));
    either(spellings.iter().map(|spelling| match spelling.split_once(ID) {
        Some((before, after)) => sequence([constant(before), id(), constant(after)]),
        None => constant(spelling),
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
        let open = [regex(SPACE), spelt(markers.opens)];
        Some(sequence([if is_open { sequence(rest) } else { optional(sequence(open.into_iter().chain(rest))) }, reply]))
    }

    fn arguments(&self, tool: &Tool) -> Value {
        let as_json = || tool.parameters.arguments().clone();
        self.dialect.tags.as_ref().map_or_else(as_json, |tags| tagged::format(tags, &tool.parameters))
    }

    /// One call, less the `trigger` that it begins with. What all tools spell alike stands once, in rules that are the
    /// same in every grammar, so that their masks are compiled only once.
    fn call(&self, trigger: &str) -> Value {
        let calls = self.dialect.headers.iter().map(|header| {
            let (before, after) = header[trigger.len()..].split_once(NAME).expect("a header names its tool");
            let named = |tool: &Tool| sequence([constant(&tool.name), spelt(&[after]), self.arguments(tool)]);
            sequence([constant(before), either(self.rules.tools.iter().map(named))])
        });
        sequence([either(calls), spelt(self.dialect.footers)])
    }

    fn block(&self) -> Value {
        let dialect = self.dialect;
        let calls = match dialect.separator.filter(|_| self.rules.parallel) {
            Some(separator) => sequence([self.call(""), repeated(sequence([constant(separator), self.call("")]))]),
            None => self.call(""),
        };
        sequence([spelt(dialect.opens), calls, constant(dialect.close)])
    }

    fn reply(&self) -> Value {
        let (dialect, rules) = (self.dialect, &self.rules);
        let lead = (!dialect.lead.is_empty()).then(|| optional(constant(dialect.lead)));
        let only_calls = || (!rules.tools.is_empty()).then(|| sequence(lead.iter().cloned().chain([self.block()])));
        let or_calls =
            |text: Value| either(only_calls().into_iter().chain([sequence([constant(dialect.text_open), text])]));
        let of_thinking =
            self.thinking.iter().flat_map(|it| it.markers.opens.iter().copied().chain([it.markers.close]));
        let strays: Vec<&str> = dialect.strays.iter().copied().chain(of_thinking).collect();
        let text = text_without(&[dialect.triggers, &strays].concat());
        match (dialect.place, &rules.answer) {
            _ if rules.must_call => either(only_calls()),
            (_, Some(answer)) => or_calls(answer.format.clone()),
            (Place::Alone, _) if dialect.text_open.is_empty() => {
                let firsts: Vec<&str> = dialect.triggers.iter().chain(&strays).copied().collect();
                or_calls(regex(&format!("{SPACE}{}", not_beginning(&firsts, " \\n\\r\\t\\f"))))
            }
            (Place::Alone, _) => or_calls(text),
            _ if rules.tools.is_empty() => text,
            (Place::AfterText, _) => sequence([text, optional(self.block())]),
            (Place::Anywhere, _) => {
                let call = sequence([constant(dialect.triggers[0]), self.call(dialect.triggers[0])]);
                let more = if rules.parallel { repeated(sequence([call, text.clone()])) } else { optional(call) };
                sequence([text, more])
            }
        }
    }
}
