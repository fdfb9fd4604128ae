//! Splits a reply into text and calls. White space beside a call is part of the format, not of the text.

use std::sync::Arc;

use super::scan::{Choice, JsonPlace, Progress, begun, certain, pattern};
use super::table::Place;
use super::tagged::TagReader;
use super::{Piece, Syntax, append};

#[derive(Clone, Copy)]
enum Next {
    /// To this one of the rules' tools.
    Call(usize),
    BlockEnd,
    /// Of the footer, once the call has been reported as ended.
    CallEnd,
}

#[derive(Clone)]
enum State {
    /// Only white space so far, where the beginning says what the reply is.
    Start,
    Text,
    /// In which a marker means nothing.
    Answer,
    Markup(Choice<Next>),
    Json(JsonPlace),
    Tagged(TagReader),
}

#[derive(Clone)]
pub struct CallReader {
    syntax: Arc<Syntax>,
    state: State,
    /// White space, and what may be the beginning of a marker.
    held: String,
    /// Whether white space is to be dropped until there is text.
    trims: bool,
    has_called: bool,
}

impl CallReader {
    pub fn new(syntax: Arc<Syntax>) -> Self {
        let is_decided_at_once = syntax.dialect.place == Place::Alone || syntax.rules.answer.is_some();
        let state = if is_decided_at_once { State::Start } else { State::Text };
        Self { syntax, state, held: String::new(), trims: false, has_called: false }
    }

    /// Each tool's headers, after each of `prefixes`.
    fn headers(&self, prefixes: &[&str]) -> Vec<(String, Next)> {
        let mut all = Vec::new();
        for (index, tool) in self.syntax.rules.tools.iter().enumerate() {
            for header in self.syntax.dialect.headers.iter().map(|header| pattern(header, &tool.name)) {
                all.extend(prefixes.iter().map(|prefix| (format!("{prefix}{header}"), Next::Call(index))));
            }
        }
        all
    }

    fn begin_block(&mut self, read: &str, out: &mut Vec<Piece>) {
        self.state = State::Markup(Choice::new(self.headers(self.syntax.dialect.opens)));
        read.chars().for_each(|c| self.push(c, out));
    }

    pub fn push(&mut self, c: char, out: &mut Vec<Piece>) {
        match &mut self.state {
            State::Start if c.is_ascii_whitespace() => self.held.push(c),
            State::Start => self.begin_block(c.encode_utf8(&mut [0; 4]), out),
            State::Text => self.text(c, out),
            State::Answer => append(out, Piece::Text(c.into())),
            State::Markup(choice) => match choice.push(c) {
                Progress::Going => {}
                Progress::Found(next) => self.go_on(next, out),
                Progress::Lost(read) => self.take_as_text(&read, out),
            },
            State::Json(place) => {
                place.push(c);
                append(out, Piece::Arguments(c.into()));
                if place.depth == 0 {
                    out.push(Piece::CallEnd);
                    match self.syntax.dialect.footers {
                        [""] => self.go_on(Next::CallEnd, out),
                        footers => {
                            self.state =
                                State::Markup(Choice::new(footers.iter().map(|it| (pattern(it, ""), Next::CallEnd))))
                        }
                    }
                }
            }
            State::Tagged(reader) => {
                if reader.push(c, out) {
                    out.push(Piece::CallEnd);
                    self.go_on(Next::CallEnd, out);
                }
            }
        }
    }

    fn go_on(&mut self, next: Next, out: &mut Vec<Piece>) {
        let dialect = self.syntax.dialect;
        self.held.clear();
        self.state = match (next, dialect.separator) {
            (Next::Call(index), _) => {
                let tool = &self.syntax.rules.tools[index];
                out.push(Piece::CallStart { name: tool.name.clone() });
                (self.trims, self.has_called) = (true, true);
                match &dialect.tags {
                    Some(tags) => State::Tagged(TagReader::new(tags, dialect.footers, tool.parameters.clone())),
                    None => State::Json(JsonPlace::default()),
                }
            }
            (Next::CallEnd, Some(separator)) if dialect.place != Place::Anywhere => {
                let close = (!dialect.close.is_empty()).then(|| (dialect.close.to_owned(), Next::BlockEnd));
                State::Markup(Choice::new(self.headers(&[separator]).into_iter().chain(close)))
            }
            _ => State::Text,
        };
    }

    /// What looked like the beginning of a call is none.
    fn take_as_text(&mut self, read: &str, out: &mut Vec<Piece>) {
        let text = std::mem::take(&mut self.held) + read;
        let is_answer = self.syntax.rules.answer.is_some() && self.syntax.dialect.text_open.is_empty();
        self.state = if is_answer { State::Answer } else { State::Text };
        match self.syntax.dialect.place {
            // Only here can reading it again not find the same beginning.
            Place::Alone => text.chars().for_each(|c| self.push(c, out)),
            _ => append(out, Piece::Text(text)),
        }
    }

    fn text(&mut self, c: char, out: &mut Vec<Piece>) {
        if self.trims && self.held.is_empty() && c.is_whitespace() {
            return;
        }
        self.held.push(c);
        let syntax = self.syntax.clone();
        let seeks_calls = !syntax.rules.tools.is_empty() && syntax.dialect.place != Place::Alone;
        let triggers = syntax.dialect.triggers.iter().filter(|_| seeks_calls).map(|trigger| (*trigger, true));
        let markers = triggers.chain(syntax.wrappers().map(|wrapper| (wrapper, false)));
        let found = markers.map(|(marker, is_trigger)| (begun(&self.held, marker), marker, is_trigger)).max();
        let (length, marker, is_trigger) = found.unwrap_or_default();
        let before = &self.held[..self.held.len() - length];
        let certain = if seeks_calls { certain(before) } else { before.len() };
        self.trims &= certain == 0;
        append(out, Piece::Text(self.held.drain(..certain).collect()));
        if length == 0 || length < marker.len() {
            return;
        }
        if is_trigger {
            self.begin_block(marker, out);
        } else {
            self.held.truncate(self.held.len() - length);
            if syntax.rules.answer.is_some() {
                self.state = State::Answer;
            }
        }
    }

    /// A call that was cut off gives up nothing more. Of its markup, only what could as well be text does.
    pub fn finish(&mut self, out: &mut Vec<Piece>) {
        match std::mem::replace(&mut self.state, State::Answer) {
            State::Start | State::Text => append(out, Piece::Text(std::mem::take(&mut self.held))),
            State::Markup(Choice { read, .. }) if !self.has_called => {
                let dialect = self.syntax.dialect;
                let is_markup = |marker: &&str| read.starts_with(marker) && !marker.starts_with('{');
                if dialect.text_open.is_empty() && !dialect.triggers.iter().any(is_markup) {
                    append(out, Piece::Text(std::mem::take(&mut self.held) + &read));
                }
            }
            _ => {}
        }
    }
}
