//! How a model family writes tool calls. A dialect gives the grammar that holds the model to its
//! format, and the parser that reads whatever that grammar allows.

mod hermes;

use std::sync::Arc;

use rouse_checkpoint::Vocabulary;
use serde_json::Value;

use crate::schema::Schema;

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Arc<Schema>,
}

/// What a reply may hold.
#[derive(Clone, Default)]
pub struct Rules {
    /// The tools that may be called. Empty, the reply must not even begin a call.
    pub tools: Vec<Tool>,
    /// Whether the reply is nothing but calls.
    pub must_call: bool,
    pub parallel: bool,
    /// If set, a reply is either calls or a JSON value of this schema.
    pub answer: Option<Arc<Schema>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    CallStart { name: String },
    Arguments(String),
    CallEnd,
}

pub trait Dialect: Sync {
    /// A format of XGrammar's structural tags.
    fn format(&self, rules: &Rules) -> Value;
    fn parser(&self, rules: &Rules) -> Box<dyn Parser>;
}

/// However a text is split, the pieces join into the same reply. None is ever taken back.
pub trait Parser: Send {
    fn push(&mut self, text: &str, out: &mut Vec<Piece>);
    /// Gives up text that was held back in case it began a marker.
    fn finish(&mut self, out: &mut Vec<Piece>);
}

/// The dialect that a chat template teaches the model.
pub fn detect(template: &str, vocabulary: &Vocabulary) -> Option<&'static dyn Dialect> {
    hermes::is_spoken(template, vocabulary).then_some(&hermes::Hermes)
}
