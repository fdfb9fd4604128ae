//! Products of matrices. Each output is summed in one order along its row of weights, so its value does not
//! depend on the tile, block or thread that computes it.
//!
//! The input is first packed into tiles of a few rows, in the order in which its arithmetic reads them. A task then
//! multiplies a block of tiles, which stays in the second cache, by a run of weight panels.
#![allow(unsafe_op_in_unsafe_fn)]

use std::ops::Range;

use super::simd::{LANES, Simd, tile_height, tile_width, with_constant};

pub const MAX_TILE_ROWS: usize = 12;
/// Words and column pairs in a block of input: about half a megabyte. The pairs are whole groups of every format.
pub const BLOCK_WORDS: usize = 132 << 10;
pub const BLOCK_PAIRS: usize = 512;
/// Panels that every tile of a block meets before the next ones are touched.
pub const GROUP_PANELS: usize = 4;

/// How one kind of weights is multiplied.
pub trait Arithmetic: Sized {
    type Simd: Simd;

    const TILE_ROWS: usize = tile_height::<Self::Simd>(MAX_TILE_ROWS);
    /// Whether a lone row keeps no weights in registers, and so meets four panels at once in any set. Memory is read
    /// faster in more streams.
    const STREAMS_LONE_ROW: bool = false;
    /// Whether a tile fetches a part of all upcoming panels while it meets one, and not just of that one's successor.
    const FETCHES_IN_STREAMS: bool = false;

    /// Of each tile but the last, in a block of so many rows.
    #[inline(always)]
    fn height(_rows: usize) -> usize {
        Self::TILE_ROWS
    }
    /// The panels that a block of so many rows meets together. Threads share out whole groups.
    #[inline(always)]
    fn group(_rows: usize) -> usize {
        GROUP_PANELS
    }
    /// What the first `pairs` of columns take in a row of packed input, and in a panel.
    fn input_words(pairs: usize) -> usize;
    fn panel_words(pairs: usize) -> usize;
    /// Writes one of a tile's `rows`.
    ///
    /// # Safety
    /// The CPU must have the features of the set.
    unsafe fn pack_row(values: &[f32], row: usize, rows: usize, out: &mut [u32]);
    /// # Safety
    /// The CPU must have the features of the set, and the task's pointers must cover what its counts say.
    #[inline(always)]
    unsafe fn multiply(task: &Task) {
        multiply_in_groups::<Self>(task);
    }
    /// # Safety
    /// As for [`Self::multiply`].
    unsafe fn multiply_tile<const ROWS: usize, const PANELS: usize>(tile: Tile);
}

/// An [`Arithmetic`] as it is compiled for one kernel set.
pub struct Products {
    pub tile_rows: usize,
    pub height: fn(usize) -> usize,
    pub group: fn(usize) -> usize,
    pub input_words: fn(usize) -> usize,
    pub pack: unsafe fn(&[&[f32]], &mut [u32]),
    pub multiply: unsafe fn(&Task),
}

/// Some rows of packed input times some panels.
pub struct Task {
    pub input: *const u32,
    pub rows: usize,
    pub pairs: usize,
    pub weights: *const u32,
    pub panels: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    /// Whether the sums start from what `out` holds.
    pub adds: bool,
    /// The first of the panels that its thread goes on with.
    pub next_weights: Option<*const u32>,
}

impl Task {
    /// The first panel and pair that are read after these, where a block of pairs meets all panels before the next does.
    #[inline(always)]
    pub fn after(&self, panels: Range<usize>, pairs: Range<usize>, panel_stride: usize) -> Option<(*const u32, usize)> {
        if panels.end < self.panels {
            Some((self.weights.wrapping_add(panels.end * panel_stride), pairs.start))
        } else if pairs.end < self.pairs {
            Some((self.weights, pairs.end))
        } else {
            self.next_weights.map(|weights| (weights, 0))
        }
    }
}

/// The most rows of a block, before they are made whole tiles, if each takes so many words of it.
pub const fn block_rows(words: usize) -> usize {
    BLOCK_WORDS / words
}

/// # Safety
/// The CPU must have the features of `A`'s set.
#[inline(always)]
pub unsafe fn pack<A: Arithmetic>(rows: &[&[f32]], out: &mut [u32]) {
    for (row, values) in rows.iter().enumerate() {
        A::pack_row(values, row, rows.len(), out);
    }
}

/// One tile of input against some panels, over a run of column pairs.
#[derive(Clone, Copy)]
pub struct Tile {
    pub input: *const u32,
    pub weights: *const u32,
    pub panel_stride: usize,
    pub pairs: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    /// This tile's part of the weights that come next, which it fetches into the second cache: where that starts in the
    /// first panel, and its bytes for each pair.
    pub upcoming: *const u8,
    pub upcoming_step: usize,
    /// Whether no other tile meets these weights.
    pub is_alone: bool,
    /// Whether `out` holds the sums of earlier pairs.
    pub resumes: bool,
}

/// Where some rows of sums lie.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: *mut f32,
    pub stride: usize,
}

impl Rows {
    #[inline(always)]
    pub fn row(self, row: usize) -> *mut f32 {
        self.first.wrapping_add(row * self.stride)
    }

    #[inline(always)]
    pub fn from(self, row: usize) -> Self {
        Self { first: self.row(row), ..self }
    }
}

impl Tile {
    /// The sums of the pairs before `pair` if there are any, and the place for the new ones.
    #[inline(always)]
    pub fn rows(&self, pair: usize) -> (Option<Rows>, Rows) {
        let out = Rows { first: self.out, stride: self.out_stride };
        ((self.resumes || pair > 0).then_some(out), out)
    }
}

/// # Safety
/// As for [`Arithmetic::multiply`].
#[inline(always)]
pub unsafe fn multiply_in_groups<A: Arithmetic>(task: &Task) {
    // A lone tile reads each weight once, and is best served by unbroken streams.
    let block_pairs = if task.rows <= A::TILE_ROWS { task.pairs } else { BLOCK_PAIRS };
    let (panel_stride, height) = (A::panel_words(task.pairs), A::height(task.rows));
    let upcoming_step = (4 * A::panel_words(BLOCK_PAIRS) / BLOCK_PAIRS).div_ceil(task.rows.div_ceil(height));
    for pair in (0..task.pairs).step_by(block_pairs) {
        let pairs = block_pairs.min(task.pairs - pair);
        for panel in (0..task.panels).step_by(GROUP_PANELS) {
            let next = task.after(panel..panel + GROUP_PANELS, pair..pair + pairs, panel_stride);
            // What is there already costs nothing to fetch.
            let (next, next_pair) = next.unwrap_or((task.weights.add(panel * panel_stride), pair));
            let next = next.wrapping_add(A::panel_words(next_pair)).cast::<u8>();
            for row in (0..task.rows).step_by(height) {
                let rows = height.min(task.rows - row);
                let tile = Tile {
                    input: task.input.add(row * A::input_words(task.pairs) + rows * A::input_words(pair)),
                    weights: task.weights.add(panel * panel_stride + A::panel_words(pair)),
                    panel_stride,
                    pairs,
                    upcoming: next.wrapping_add(row / height * pairs * upcoming_step),
                    upcoming_step,
                    is_alone: rows == task.rows,
                    out: task.out.add(row * task.out_stride + panel * LANES),
                    out_stride: task.out_stride,
                    resumes: task.adds || pair > 0,
                };
                let panels = GROUP_PANELS.min(task.panels - panel);
                with_constant!(ROWS = rows, up to A::TILE_ROWS, in [1 2 3 4 5 6 7 8 9 10 11 12], {
                    across::<A, ROWS>(tile, panels);
                });
            }
        }
    }
}

#[inline(always)]
unsafe fn across<A: Arithmetic, const ROWS: usize>(mut tile: Tile, mut panels: usize) {
    while panels > 0 {
        let done = if const { tile_width::<A::Simd>(ROWS) >= 4 || ROWS == 1 && A::STREAMS_LONE_ROW } && panels >= 4 {
            A::multiply_tile::<ROWS, 4>(tile);
            4
        } else if const { tile_width::<A::Simd>(ROWS) >= 2 } && panels >= 2 {
            A::multiply_tile::<ROWS, 2>(tile);
            2
        } else {
            A::multiply_tile::<ROWS, 1>(tile);
            1
        };
        panels -= done;
        tile.weights = tile.weights.wrapping_add(done * tile.panel_stride);
        let fetched =
            if A::FETCHES_IN_STREAMS { tile.pairs / GROUP_PANELS * tile.upcoming_step } else { 4 * tile.panel_stride };
        tile.upcoming = tile.upcoming.wrapping_add(done * fetched);
        tile.out = tile.out.wrapping_add(done * LANES);
    }
}
