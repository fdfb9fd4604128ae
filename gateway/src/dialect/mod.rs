//! How a model family writes its replies. A dialect is data, in `table`. The grammar that holds a model to it, the
//! parser that reads whatever that grammar allows, and the text of past calls all follow from that data.

mod calls;
mod grammar;
mod reasoning;
mod scan;
mod table;
mod tagged;
#[cfg(test)]
mod tests;
#[cfg(any(test, feature = "fuzz"))]
pub mod trial;

use std::sync::Arc;

use serde_json::Value;

use crate::schema::Schema;
use calls::CallReader;
use reasoning::ThoughtReader;
pub use reasoning::{Reasoning, Thinking};
pub use table::Dialect;

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Arc<Schema>,
}

/// What an answer must be like.
#[derive(Clone)]
pub struct Answer {
    /// A format of XGrammar's structural tags.
    pub format: Value,
    /// Masks enforce all of a pattern or a grammar, but not all of a schema.
    pub schema: Option<Arc<Schema>>,
}

/// What a reply may hold.
#[derive(Clone, Default)]
pub struct Rules {
    /// Whether the model has been shown any tools.
    pub has_seen_tools: bool,
    /// Those that may be called. Without any, a model that has seen some must not even begin a call.
    pub tools: Vec<Tool>,
    /// Whether the reply is nothing but calls.
    pub must_call: bool,
    pub parallel: bool,
    /// If set, a reply is either calls or such an answer.
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    CallStart {
        name: String,
    },
    /// JSON, however the model wrote them.
    Arguments(String),
    CallEnd,
}

/// All that the form of one reply depends on.
pub struct Syntax {
    pub dialect: &'static Dialect,
    pub thinking: Option<Thinking>,
    pub rules: Rules,
}

impl Syntax {
    fn is_constrained(&self) -> bool {
        self.rules.has_seen_tools || self.rules.answer.is_some()
    }

    /// The markers around the text of a reply, which are no part of it.
    fn wrappers(&self) -> impl Iterator<Item = &'static str> {
        let of_thinking = self.thinking.iter().flat_map(|it| it.markers.wrappers);
        self.dialect.wrappers.iter().chain(of_thinking).copied()
    }

    /// Whether the masks may let a call to this tool break its schema.
    pub fn has_gaps(&self, tool: &Tool) -> bool {
        tool.parameters.has_gaps || self.dialect.tags.is_some() && tool.parameters.fields().has_gaps
    }

    /// Whether a special token of this spelling means anything outside a call.
    pub fn reads(&self, spelling: &str) -> bool {
        let of_thinking =
            self.thinking.iter().flat_map(|it| it.markers.opens.iter().copied().chain([it.markers.close]));
        let Dialect { opens, headers, footers, close, .. } = self.dialect;
        let of_calls =
            opens.iter().chain(*headers).chain(*footers).chain([close]).filter(|_| self.rules.has_seen_tools);
        self.rules.answer.is_some()
            || self.wrappers().chain(of_thinking).chain(of_calls.copied()).any(|marker| marker.contains(spelling))
    }
}

/// However a text is split, the pieces join into the same reply. None is ever taken back.
#[derive(Clone)]
pub struct Parser {
    thought: Option<ThoughtReader>,
    rest: CallReader,
}

impl Parser {
    pub fn new(syntax: Arc<Syntax>) -> Self {
        Self { thought: syntax.thinking.map(ThoughtReader::new), rest: CallReader::new(syntax) }
    }

    pub fn push(&mut self, text: &str, out: &mut Vec<Piece>) {
        for c in text.chars() {
            let Some(thought) = &mut self.thought else {
                self.rest.push(c, out);
                continue;
            };
            if let Some(beyond) = thought.push(c, out) {
                self.thought = None;
                self.push(&beyond, out);
            }
        }
    }

    /// Gives up what was held back in case it began a marker.
    pub fn finish(&mut self, out: &mut Vec<Piece>) {
        if let Some(thought) = self.thought.take() {
            let beyond = thought.finish(out);
            self.push(&beyond, out);
        }
        self.rest.finish(out);
    }
}

fn append(out: &mut Vec<Piece>, piece: Piece) {
    use Piece::{Arguments, Reasoning, Text};
    match (out.last_mut(), piece) {
        (_, Reasoning(more) | Text(more) | Arguments(more)) if more.is_empty() => {}
        (Some(Reasoning(text)), Reasoning(more))
        | (Some(Text(text)), Text(more))
        | (Some(Arguments(text)), Arguments(more)) => *text += &more,
        (_, piece) => out.push(piece),
    }
}
