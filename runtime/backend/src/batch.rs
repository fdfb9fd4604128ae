//! One step's work: the new tokens of several sequences, laid end to end.

use std::ops::Range;

use crate::BLOCK_TOKENS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Known(u32),
    /// Whatever the last sampling has picked in this row. If that is nothing, it is any token.
    Picked(u32),
}

#[derive(Clone, Debug, Default)]
pub struct Batch {
    tokens: Vec<Token>,
    blocks: Vec<u32>,
    /// If sequences have a second table, it lies here as the first does in `blocks`.
    second_blocks: Vec<u32>,
    spans: Vec<Span>,
}

/// One sequence's rows in a batch.
#[derive(Clone, Debug)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first row in its sequence.
    pub position: usize,
    /// How many of its last rows a token is to be picked after.
    pub samples: usize,
    /// Where the sequence's block table lies in [`Batch::blocks`].
    pub blocks: Range<usize>,
}

impl Batch {
    /// `blocks` holds the sequence's KV from position 0 through the last of `tokens`.
    pub fn push(&mut self, tokens: impl IntoIterator<Item = Token>, position: usize, blocks: &[u32], samples: usize) {
        let first = self.tokens.len();
        self.tokens.extend(tokens);
        let rows = first..self.tokens.len();
        assert!(rows.len() >= samples.max(1) && position + rows.len() <= blocks.len() * BLOCK_TOKENS);
        self.spans.push(Span { rows, position, samples, blocks: self.blocks.len()..self.blocks.len() + blocks.len() });
        self.blocks.extend_from_slice(blocks);
    }

    /// Gives the last span its second table, which is as long as its first. What its rows do not see may be any block
    /// that is full.
    pub fn push_second_table(&mut self, blocks: impl IntoIterator<Item = u32>) {
        self.second_blocks.extend(blocks);
        assert_eq!(self.second_blocks.len(), self.blocks.len());
    }

    /// For a model that has only `vocabulary` tokens: any other becomes its first.
    pub fn within(mut self, vocabulary: usize) -> Self {
        let unknown = |token: &&mut Token| matches!(token, Token::Known(id) if *id as usize >= vocabulary);
        self.tokens.iter_mut().filter(unknown).for_each(|token| *token = Token::Known(0));
        self
    }

    /// It then only stores KV.
    pub fn without_samples(mut self) -> Self {
        self.spans.iter_mut().for_each(|span| span.samples = 0);
        self
    }

    /// Each row as if it were the last of its sequence, so that causal attention shows it all the others.
    pub fn seeing_all(&self) -> Self {
        let mut each = Self::default();
        for span in &self.spans {
            let (last, blocks) = (span.position + span.rows.len() - 1, &self.blocks[span.blocks.clone()]);
            self.tokens[span.rows.clone()].iter().for_each(|token| each.push([*token], last, blocks, 0));
        }
        each
    }

    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// The rows that a token is picked after, in the order of the picks.
    pub fn sampled_rows(&self) -> impl Iterator<Item = usize> + Clone {
        self.spans.iter().flat_map(|span| span.rows.end - span.samples..span.rows.end)
    }

    pub fn only_decodes(&self) -> bool {
        self.spans.iter().all(|span| span.samples == span.rows.len())
    }

    pub fn blocks(&self, table: usize) -> &[u32] {
        [&self.blocks, &self.second_blocks][table]
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }
}
