//! The reasoning that may come before a reply. White space around it belongs to neither.

use rouse_checkpoint::Vocabulary;

use super::scan::{MAX_HELD_BYTES, begun, certain};
use super::{Piece, append};

pub struct Reasoning {
    pub opens: &'static [&'static str],
    pub close: &'static str,
    /// Around the text that follows.
    pub wrappers: &'static [&'static str],
    /// A template that has this teaches it.
    sign: &'static str,
}

/// More particular ones first.
pub(super) const ALL: [Reasoning; 4] = [
    Reasoning {
        // The second is a remark before a call.
        opens: &["<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"],
        close: "<|end|><|start|>assistant",
        wrappers: &[],
        sign: "<|channel|>analysis",
    },
    Reasoning { opens: &["[THINK]"], close: "[/THINK]", wrappers: &[], sign: "[/THINK]" },
    Reasoning {
        opens: &["<think>"],
        close: "</think>",
        wrappers: &["<response>", "</response>"],
        sign: "<response></response>",
    },
    Reasoning { opens: &["<think>"], close: "</think>", wrappers: &[], sign: "</think>" },
];

/// That a reply may begin with reasoning.
#[derive(Clone, Copy)]
pub struct Thinking {
    pub markers: &'static Reasoning,
    /// Whether the prompt has begun it.
    pub is_open: bool,
}

impl Reasoning {
    pub fn taught_by(template: &str) -> Option<&'static Self> {
        ALL.iter().find(|reasoning| template.contains(reasoning.sign))
    }

    /// A model reasons if it has a token for that or is asked to, unless the prompt has closed the reasoning.
    pub fn after(&'static self, prompt: &str, vocabulary: &Vocabulary) -> Option<Thinking> {
        let (open, end) = (self.opens[0], prompt.trim_end());
        let token = &open[..open.find(['>', ']']).map_or(open.len(), |last| last + 1)];
        // Harmony's close is also how each of its turns begins.
        let may_open = !end.ends_with(self.close) || self.close.contains("<|start|>");
        let is_able = vocabulary.added_token(token).is_some() || prompt.contains(open);
        (may_open && is_able).then_some(Thinking { markers: self, is_open: end.ends_with(open) })
    }
}

#[derive(Clone, Copy)]
enum State {
    Before,
    Inside { has_begun: bool },
    After,
}

#[derive(Clone)]
pub struct ThoughtReader {
    markers: &'static Reasoning,
    state: State,
    held: String,
}

impl ThoughtReader {
    pub fn new(Thinking { markers, is_open }: Thinking) -> Self {
        Self {
            markers,
            state: if is_open { State::Inside { has_begun: false } } else { State::Before },
            held: String::new(),
        }
    }

    /// Once it is past the reasoning, it gives what it has read of the rest.
    pub fn push(&mut self, c: char, out: &mut Vec<Piece>) -> Option<String> {
        match self.state {
            State::After => return (!c.is_ascii_whitespace()).then(|| c.into()),
            State::Inside { has_begun: false } if c.is_whitespace() && self.held.is_empty() => {}
            State::Inside { has_begun } => {
                self.held.push(c);
                let marker = begun(&self.held, self.markers.close);
                let certain = certain(&self.held[..self.held.len() - marker]);
                append(out, Piece::Reasoning(self.held.drain(..certain).collect()));
                let has_begun = has_begun || certain > 0;
                self.state =
                    if marker == self.markers.close.len() { State::After } else { State::Inside { has_begun } };
            }
            State::Before => {
                self.held.push(c);
                let start = self.held.trim_ascii_start();
                if self.markers.opens.contains(&start) {
                    (self.state, self.held) = (State::Inside { has_begun: false }, String::new());
                } else if self.held.len() > MAX_HELD_BYTES
                    || !self.markers.opens.iter().any(|open| open.starts_with(start))
                {
                    return Some(std::mem::take(&mut self.held));
                }
            }
        }
        None
    }

    /// Gives what it has held back that is no reasoning.
    pub fn finish(self, out: &mut Vec<Piece>) -> String {
        match self.state {
            State::Before => return self.held,
            State::Inside { .. } => append(out, Piece::Reasoning(self.held)),
            State::After => {}
        }
        String::new()
    }
}
