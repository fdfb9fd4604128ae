//! A reply as a row of blocks, each of which is reasoning, text or one call. Responses and Messages both have that shape.

use std::sync::Arc;

use serde_json::Value;

use crate::agent::Turn;
use crate::dialect::Piece;
use crate::new_id;
use crate::output::{Delta, End};

#[derive(PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Open,
    Whole,
    /// By the limit on tokens.
    Cut,
}

pub struct Block {
    pub kind: Kind,
    pub id: String,
    /// Of a call, its arguments.
    pub text: String,
    pub progress: Progress,
}

pub enum Change {
    Begun,
    Grown(String),
    Ended,
}

pub struct Blocks {
    pub turn: Arc<Turn>,
    pub all: Vec<Block>,
    /// As far as it has come. They have a reason once it has ended.
    pub totals: End,
    pub reasoning_tokens: usize,
    pub stop_string: Option<String>,
}

impl Blocks {
    pub fn new(turn: Arc<Turn>) -> Self {
        Self { turn, all: Vec::new(), totals: End::default(), reasoning_tokens: 0, stop_string: None }
    }

    pub fn is_cut(&self) -> bool {
        self.totals.finish_reason == "length"
    }

    /// Each change, with the index of its block.
    pub fn add(&mut self, delta: Delta) -> Vec<(usize, Change)> {
        let mut changes = Vec::new();
        self.reasoning_tokens += usize::from(delta.pieces.iter().any(|piece| matches!(piece, Piece::Reasoning(_))));
        (self.totals, self.stop_string) = (delta.end.unwrap_or(delta.so_far), delta.stop_string);
        for piece in delta.pieces {
            let (kind, text) = match piece {
                Piece::Reasoning(text) => (Some(Kind::Reasoning), text),
                Piece::Text(text) => (Some(Kind::Text), text),
                Piece::CallStart { name } => {
                    (Some(Kind::Call { id: self.turn.stem(0).new_call_id(), name }), String::new())
                }
                Piece::Arguments(text) => (None, text),
                Piece::CallEnd => {
                    changes.extend(self.end(Progress::Whole));
                    continue;
                }
            };
            if let Some(kind) = kind.filter(|kind| self.open().is_none_or(|(_, open)| open.kind != *kind)) {
                changes.extend(self.end(Progress::Whole));
                changes.push((self.all.len(), Change::Begun));
                self.all.push(Block { kind, id: new_id(""), text: String::new(), progress: Progress::Open });
            }
            if let Some((index, block)) = self.open().filter(|_| !text.is_empty()) {
                block.text += &text;
                changes.push((index, Change::Grown(text)));
            }
        }
        if delta.end.is_some() {
            changes.extend(self.end(if self.is_cut() { Progress::Cut } else { Progress::Whole }));
        }
        changes
    }

    fn open(&mut self) -> Option<(usize, &mut Block)> {
        self.all.iter_mut().enumerate().next_back().filter(|(_, block)| block.progress == Progress::Open)
    }

    fn end(&mut self, progress: Progress) -> Option<(usize, Change)> {
        let (index, block) = self.open()?;
        block.progress = progress;
        Some((index, Change::Ended))
    }

    /// Adds what was done to the request, once that is settled.
    pub fn with_applied(&self, mut reply: Value) -> Value {
        if let Some(applied) = self.turn.applied().to_json().filter(|_| !self.totals.finish_reason.is_empty()) {
            reply["applied"] = applied;
        }
        reply
    }
}
