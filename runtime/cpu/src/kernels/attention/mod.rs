//! Attention of some queries over one KV head.
//!
//! A score is one chain along the head's dimensions, and an output one chain along the positions.
//! Positions that a query must not see weigh exactly zero, so the other queries of the task, which
//! may reach further, change none of its bits, unless a later token's values are no numbers.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

mod fetch;
pub mod floats;
pub mod integers;
mod keys;
mod once;
pub mod pairs;
mod queries;
mod values;
mod weights;

use std::ops::Range;

use super::simd::LANES;

/// Halves of tiles that are fetched ahead of the one that is read.
pub const BLOCKS_AHEAD: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum KvFormat {
    F16,
    /// Keys are integers, with two dimensions side by side. Values are BF16, with those of two tokens side by side.
    Bf16Pairs,
    /// The same, with values that are integers too.
    IntegerPairs,
}

/// How a kernel needs its KV and its tasks.
#[derive(Clone, Copy)]
pub struct Layout {
    pub format: KvFormat,
    /// Those that a task should have.
    pub queries: usize,
    /// So many blocks are rounded together, so a task must start at a multiple of them to have the same bits as any other.
    pub aligned_blocks: usize,
}

/// What attention takes from one token's row.
#[derive(Clone, Copy)]
pub struct Asker<'a> {
    /// Those of the KV head's group.
    pub queries: &'a [f32],
    pub key: &'a [f32],
}

pub struct AttentionTask<'a, 'out> {
    /// Consecutive ones.
    pub tokens: &'a [Asker<'a>],
    /// The KV tiles of consecutive blocks.
    pub tiles: &'a [&'a [u16]],
    /// The first ones that the thread is likely to read next.
    pub next_tiles: &'a [&'a [u16]],
    pub head_dim: usize,
    pub group: usize,
    /// The first token's position, counted from the first tile.
    pub position: usize,
    pub window: usize,
    /// Of the group's heads.
    pub sinks: Option<&'a [f32]>,
    pub scale: f32,
    pub scratch: &'a mut Vec<f32>,
    /// For each token, as many values as its queries have.
    pub out: &'a mut [&'out mut [f32]],
}

impl AttentionTask<'_, '_> {
    /// The positions in the tiles that some token sees. The rest of the last was written by an earlier sequence.
    #[inline(always)]
    fn length(&self) -> usize {
        self.position + self.tokens.len()
    }

    #[inline(always)]
    fn check(&self) {
        let (head_dim, length) = (self.head_dim, self.length());
        assert!(head_dim.is_multiple_of(LANES) && self.tiles.iter().all(|tile| tile.len() == 2 * LANES * head_dim));
        assert!(length.div_ceil(LANES) == self.tiles.len() && self.out.len() == self.tokens.len());
    }

    /// The positions that one of the tokens sees.
    #[inline(always)]
    fn seen(&self, token: usize) -> Range<usize> {
        let end = self.position + token + 1;
        end.saturating_sub(self.window)..end
    }
}

/// From the start of a cache line, so that no vector straddles two.
#[inline(always)]
fn aligned(scratch: &mut Vec<f32>, length: usize) -> &mut [f32] {
    scratch.resize(scratch.len().max(length + LANES), 0.0);
    let start = scratch.as_ptr().align_offset(4 * LANES).min(LANES);
    &mut scratch[start..][..length]
}

/// It saturates, because masked values are multiplied by zero, and infinity would turn that into NaN.
#[inline(always)]
fn saturate(values: &mut [f32]) {
    let largest = half::f16::MAX.to_f32_const();
    values.iter_mut().for_each(|value| *value = value.clamp(-largest, largest));
}
