//! Arguments that are written as a tag each, with strings bare: their grammar, and their way back to JSON.

use std::sync::Arc;

use rouse_grammar::{Occurs, any_order};
use serde_json::{Value, json};

use super::scan::{Choice, JsonPlace, Progress, begun};
use super::table::Tags;
use super::{Piece, append};
use crate::schema::formats::{constant, either, regex, sequence, text_without};
use crate::schema::{Kinds, Property, Schema};

/// The grammar of all of a call's arguments, in any order.
pub fn format(tags: &Tags, schema: &Schema) -> Value {
    let tag = |key: Value, Property { kinds, format, .. }: &Property| {
        let closed = |after_key: &str, value: Value| sequence([constant(after_key), value, constant(tags.close)]);
        let listed: Vec<Value> =
            kinds.strings.iter().filter(|text| !text.contains(tags.close)).map(|text| constant(text)).collect();
        let as_string = if kinds.has_any_string {
            // In a tag of its own, or XGrammar would keep the call's footer out of the text too.
            Some(json!({"type": "tag", "begin": tags.after_key[0], "content": text_without(&[]), "end": tags.close}))
        } else {
            (!listed.is_empty()).then(|| closed(tags.after_key[0], either(listed)))
        };
        let as_json =
            (!kinds.others.is_empty() || as_string.is_none()).then(|| closed(tags.after_key[1], format.clone()));
        sequence([constant(tags.open), key, either(as_string.into_iter().chain(as_json)), constant(tags.after_close)])
    };
    let fields = schema.fields();
    let named = fields.named.iter().map(|(key, property)| (property.occurs(), tag(constant(key), property)));
    let any_key = regex("[A-Za-z_][A-Za-z0-9_.-]{0,63}");
    let further = fields.further.iter().map(|property| (Occurs::Repeatedly, tag(any_key.clone(), property)));
    any_order([constant(""), constant("")], named.chain(further).collect())
}

#[derive(Clone)]
enum State {
    /// The next tag, or else the footer.
    Between(Choice<bool>),
    Key,
    /// Sent on as it comes.
    String,
    /// With the kinds that it may be of, unless it is sure to be JSON.
    Value(JsonPlace, Option<Kinds>),
}

#[derive(Clone)]
pub struct TagReader {
    tags: &'static Tags,
    footers: &'static [&'static str],
    schema: Arc<Schema>,
    state: State,
    held: String,
    is_first: bool,
}

fn between(tags: &Tags, footers: &[&str], after: &str) -> State {
    let ends = footers.iter().map(|footer| (*footer, true));
    State::Between(Choice::new(
        ends.chain([(tags.open, false)]).map(|(text, is_end)| (format!("{after}{text}"), is_end)),
    ))
}

/// A bare text is a string, unless it reads as something else that the schema allows.
fn interpret(text: &str, kinds: &Kinds) -> String {
    let as_json = match text {
        "True" | "False" => text.to_lowercase(),
        "None" => "null".to_owned(),
        _ => text.to_owned(),
    };
    let is_listed = kinds.strings.iter().any(|listed| listed == text);
    match serde_json::from_str::<Value>(&as_json) {
        Ok(value) if !is_listed && (kinds.admits_other(&value) || !kinds.has_any_string) => as_json,
        _ => Value::from(text).to_string(),
    }
}

impl TagReader {
    pub fn new(tags: &'static Tags, footers: &'static [&'static str], schema: Arc<Schema>) -> Self {
        Self { tags, footers, schema, state: between(tags, footers, ""), held: String::new(), is_first: true }
    }

    /// Returns whether that was the footer's last character.
    pub fn push(&mut self, c: char, out: &mut Vec<Piece>) -> bool {
        let (mut send, close) = (|text: &str| append(out, Piece::Arguments(text.to_owned())), self.tags.close);
        self.held.push(c);
        match &mut self.state {
            State::Between(choice) => {
                self.held.clear();
                match choice.push(c) {
                    Progress::Going => {}
                    Progress::Found(false) => self.state = State::Key,
                    Progress::Found(true) | Progress::Lost(_) => {
                        send(if self.is_first { "{}" } else { "}" });
                        return true;
                    }
                }
                return false;
            }
            State::Key => {
                self.end_key(&mut send);
                return false;
            }
            State::String => {
                let marker = begun(&self.held, close);
                let quoted = Value::from(self.held.drain(..self.held.len() - marker).as_str()).to_string();
                send(&quoted[1..quoted.len() - 1]);
                if marker < close.len() {
                    return false;
                }
                send("\"");
            }
            State::Value(place, kinds) => {
                place.push(c);
                let Some(text) = self.held.strip_suffix(close).filter(|_| kinds.is_some() || !place.in_string) else {
                    return false;
                };
                send(&kinds.as_ref().map_or_else(|| text.to_owned(), |kinds| interpret(text, kinds)));
            }
        }
        self.held.clear();
        self.state = between(self.tags, self.footers, self.tags.after_close);
        false
    }

    fn end_key(&mut self, send: &mut impl FnMut(&str)) {
        let [before_string, before_json] = self.tags.after_key.map(|after| self.held.strip_suffix(after));
        let Some(key) = before_string.or(before_json) else { return };
        send(&format!("{}{}: ", if self.is_first { "{" } else { ", " }, Value::from(key)));
        let kinds = self.schema.fields().get(key).map(|property| property.kinds.clone()).unwrap_or_default();
        self.state = match (before_string, before_json) {
            (None, _) => State::Value(JsonPlace::default(), None),
            (_, Some(_)) if !kinds.others.is_empty() || kinds.strings.iter().any(|it| it.contains(self.tags.close)) => {
                State::Value(JsonPlace::default(), Some(kinds))
            }
            _ => State::String,
        };
        send(if matches!(self.state, State::String) { "\"" } else { "" });
        (self.held, self.is_first) = (String::new(), false);
    }
}
