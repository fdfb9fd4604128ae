//! One step's work: the new tokens of several sequences, laid end to end.

use std::ops::Range;

use crate::BLOCK_TOKENS;

#[derive(Clone, Debug, Default)]
pub struct Batch {
    tokens: Vec<u32>,
    blocks: Vec<u32>,
    spans: Vec<Span>,
}

/// One sequence's rows in a batch.
#[derive(Clone, Debug)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first row in its sequence.
    pub position: usize,
    /// Whether a token is to be picked after the last row.
    pub samples: bool,
    /// Where the sequence's block table lies in [`Batch::blocks`].
    pub blocks: Range<usize>,
}

impl Batch {
    /// `blocks` holds the sequence's KV from position 0 through the last of `tokens`.
    pub fn push(&mut self, tokens: &[u32], position: usize, blocks: &[u32], samples: bool) {
        assert!(!tokens.is_empty() && position + tokens.len() <= blocks.len() * BLOCK_TOKENS);
        self.spans.push(Span {
            rows: self.tokens.len()..self.tokens.len() + tokens.len(),
            position,
            samples,
            blocks: self.blocks.len()..self.blocks.len() + blocks.len(),
        });
        self.tokens.extend_from_slice(tokens);
        self.blocks.extend_from_slice(blocks);
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }
}
