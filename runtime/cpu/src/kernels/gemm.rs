//! Projections. Each output is summed in one order along its row of weights, so its value does not
//! depend on the tile, block or thread that computes it.
//!
//! The input is first packed into tiles of a few rows, interleaved by pairs of columns. A task then
//! multiplies a block of tiles, which stays in the second cache, by a run of weight panels.
#![allow(unsafe_op_in_unsafe_fn)]

use std::cell::RefCell;
use std::ops::Range;

use super::Kernels;
use super::simd::{LANES, Simd, tile_height, tile_width, with_constant};
use super::stretches::{Run, stretches};
use crate::matrix::Matrix;
use crate::threads::Threads;

const MAX_TILE_ROWS: usize = 12;
/// Words and column pairs in a block of input: about half a megabyte. The pairs are whole groups of every format.
pub const BLOCK_WORDS: usize = 132 << 10;
const BLOCK_PAIRS: usize = 512;
/// Panels that every tile of a block meets before the next ones are touched.
pub const GROUP_PANELS: usize = 4;

thread_local! {
    /// A group of panels of a narrow matrix, in BF16.
    static WIDENED: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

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

pub struct SharedOutput(pub *mut f32);
// SAFETY: tasks write disjoint parts of it.
unsafe impl Sync for SharedOutput {}

/// Rows of input, and a matrix. It has the CPU features that `products` needs.
pub struct Projection<'a> {
    pub(super) kernels: Kernels,
    pub(super) products: &'a Products,
    pub(super) threads: &'a Threads,
    pub(super) matrix: &'a Matrix,
}

/// Rows of input that stay in the second cache together, and the first panel of their part of the matrix.
pub struct Block {
    pub rows: Range<usize>,
    panel: usize,
}

impl Projection<'_> {
    /// The panels of each of so many equal parts of the matrix.
    pub(super) fn part_panels(&self, parts: usize) -> usize {
        let rows = self.matrix.shape().rows;
        assert!(parts == 1 || rows.is_multiple_of(parts * LANES));
        rows.div_ceil(LANES) / parts
    }

    pub(super) fn blocks(&self, groups: &[usize]) -> Vec<Block> {
        let (most, panels) = (block_rows((self.products.input_words)(BLOCK_PAIRS)), self.part_panels(groups.len()));
        let (mut blocks, mut end) = (Vec::new(), 0);
        for (part, &rows) in groups.iter().enumerate().filter(|(_, rows)| **rows > 0) {
            let (start, each) = (end, rows.div_ceil(rows.div_ceil(most)).next_multiple_of(self.products.tile_rows));
            end += rows;
            let block = |row: usize| Block { rows: row..end.min(row + each), panel: part * panels };
            blocks.extend((start..end).step_by(each).map(block));
        }
        blocks
    }

    pub(super) fn stretches(&self, blocks: &[Block], panels: usize) -> Vec<Vec<Run>> {
        let group = blocks.iter().map(|block| (self.products.group)(block.rows.len())).max();
        stretches(blocks.len(), panels, group.unwrap_or(GROUP_PANELS), self.threads.count())
    }

    /// `out` gets a row for each of `input`, padded to whole panels. `packed` is scratch space.
    pub fn run(&self, input: &[&[f32]], packed: &mut [u32], out: &mut [f32]) {
        self.run_groups(&[input.len()], input, packed, out);
    }

    /// The matrix is equal parts, one after another, and `groups` has the rows of input for each.
    pub fn run_groups(&self, groups: &[usize], input: &[&[f32]], packed: &mut [u32], out: &mut [f32]) {
        let (blocks, panels) = (self.blocks(groups), self.part_panels(groups.len()));
        self.compute(&blocks, &self.stretches(&blocks, panels), panels, input, packed, out);
    }

    /// Computes only these panels, which ascend, for one row.
    pub fn run_on(&self, panels: &[usize], input: &[f32], packed: &mut [u32], out: &mut [f32]) {
        let shares = panels.chunks(panels.len().div_ceil(self.threads.count()).max(1));
        let run = |panel: &usize| Run { block: 0, panels: *panel..panel + 1, is_followed: false };
        let lists: Vec<_> = shares.map(|share| share.iter().map(run).collect()).collect();
        self.compute(&self.blocks(&[1]), &lists, self.part_panels(1), &[input], packed, out);
    }

    /// Adds the products to the rows of `out`, on this thread alone.
    pub fn add_alone(&self, input: &[&[f32]], packed: &mut [u32], out: &mut [f32], out_stride: usize) {
        let (&Self { products, matrix, .. }, rows, panels) = (self, input.len(), self.part_panels(1));
        let (pairs, width) = (matrix.shape().columns / 2, panels * LANES);
        assert!(input.iter().all(|row| row.len() == 2 * pairs));
        assert!(
            !matrix.shape().format.is_narrow()
                && rows > 0
                && width <= out_stride
                && (rows - 1) * out_stride + width <= out.len()
        );
        let (row_words, tile_rows) = ((products.input_words)(pairs), (products.height)(rows));
        for (tile, packed) in input.chunks(tile_rows).zip(packed[..rows * row_words].chunks_mut(tile_rows * row_words))
        {
            // SAFETY: the CPU has the features, and packing checks its own bounds.
            unsafe { (products.pack)(tile, packed) };
        }
        let task =
            Task { out: out.as_mut_ptr(), out_stride, adds: true, ..self.task(packed, &(0..rows), 0..panels, None) };
        // SAFETY: the rows were packed above, and `out` has whole panels for each.
        unsafe { self.multiply(&task, 0) };
    }

    /// `runs` has a list for each thread. A block's part has `part_panels`.
    fn compute(
        &self,
        blocks: &[Block],
        runs: &[Vec<Run>],
        part_panels: usize,
        input: &[&[f32]],
        packed: &mut [u32],
        out: &mut [f32],
    ) {
        let out_stride = part_panels * LANES;
        assert_eq!(out.len(), input.len() * out_stride);
        let bounds = |Run { block, panels, .. }: &Run| [(*block, panels.start), (*block, panels.end)];
        assert!(runs.iter().flatten().flat_map(bounds).is_sorted());
        assert!(runs.iter().flatten().all(|run| run.panels.end <= part_panels));
        self.pack(blocks, input, packed);
        let (packed, out) = (&*packed, &SharedOutput(out.as_mut_ptr()));
        self.threads.for_each_listed(runs, |Run { block, panels, is_followed }| {
            let Block { rows, panel } = &blocks[*block];
            let own = panel + panels.start..panel + panels.end;
            let out = out.0.wrapping_add(rows.start * out_stride + panels.start * LANES);
            let task = Task { out, out_stride, ..self.task(packed, rows, own.clone(), is_followed.then_some(own.end)) };
            // SAFETY: the task's rows were packed above, matrix and output are both padded to whole panels, and no other task
            // has these rows and panels.
            unsafe { self.multiply(&task, own.start) };
        });
    }

    pub(super) fn pack(&self, blocks: &[Block], input: &[&[f32]], mut packed: &mut [u32]) {
        let (products, columns) = (self.products, self.matrix.shape().columns);
        assert!(input.iter().all(|row| row.len() == columns));
        assert_eq!(blocks.last().map_or(0, |block| block.rows.end), input.len());
        let row_words = (products.input_words)(columns / 2);
        let tiles =
            blocks.iter().flat_map(|block| input[block.rows.clone()].chunks((products.height)(block.rows.len())));
        let tiles = tiles.map(|tile| (tile, packed.split_off_mut(..tile.len() * row_words).expect("a step has room")));
        // SAFETY: the CPU has the features, and packing checks its own bounds.
        self.threads.for_each(tiles, 1, |_, (tile, packed)| unsafe { (products.pack)(tile, packed) });
    }

    /// For a block's rows, as yet without a place for its output. `next` is the panel that its thread reads after these.
    pub(super) fn task(&self, packed: &[u32], rows: &Range<usize>, panels: Range<usize>, next: Option<usize>) -> Task {
        let pairs = self.matrix.shape().columns / 2;
        Task {
            input: packed[rows.start * (self.products.input_words)(pairs)..].as_ptr(),
            rows: rows.len(),
            pairs,
            weights: self.matrix.panels(panels.start).as_ptr(),
            panels: panels.len(),
            out: std::ptr::null_mut(),
            out_stride: 0,
            adds: false,
            next_weights: next.map(|panel| self.matrix.panels(panel).as_ptr()),
        }
    }

    /// # Safety
    /// The task's pointers must cover what its counts say. Its weights are those from the panel `first` on.
    pub(super) unsafe fn multiply(&self, task: &Task, first: usize) {
        // SAFETY: the CPU has the features, and a widened task covers a part of the given one.
        let multiply = |task: &Task| unsafe { (self.products.multiply)(task) };
        match self.matrix.shape().format.is_narrow() {
            true => WIDENED.with_borrow_mut(|scratch| self.widening(task, first, scratch, multiply)),
            false => multiply(task),
        }
    }

    /// Cuts a task on a narrow matrix, from the panel `first` on, into tasks on BF16.
    fn widening(&self, task: &Task, first: usize, scratch: &mut Vec<u32>, multiply: impl Fn(&Task)) {
        let words = task.pairs * LANES;
        scratch.resize(scratch.len().max(GROUP_PANELS * words + LANES), 0);
        let aligned = scratch.as_ptr().align_offset(4 * LANES).min(LANES);
        for start in (0..task.panels).step_by(GROUP_PANELS) {
            let (panels, widened) = (GROUP_PANELS.min(task.panels - start), &mut scratch[aligned..]);
            for (panel, out) in widened.chunks_mut(words).take(panels).enumerate() {
                self.kernels.widen(self.matrix.shape().format, self.matrix.panel(first + start + panel), out);
            }
            let out = task.out.wrapping_add(start * LANES);
            multiply(&Task { weights: widened.as_ptr(), panels, out, next_weights: None, ..*task });
        }
    }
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
