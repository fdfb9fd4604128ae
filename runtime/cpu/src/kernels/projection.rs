//! Cuts a projection into blocks of rows and runs of panels, which are the threads' tasks.

use std::cell::RefCell;
use std::ops::Range;

use rouse_backend::Format;

use super::gemm::{BLOCK_PAIRS, GROUP_PANELS, Products, Task, block_rows};
use super::simd::LANES;
use super::stretches::{Run, stretches};
use super::{BOUNDED_ROWS, Kernels};
use crate::matrix::Matrix;
use crate::threads::Threads;

thread_local! {
    /// A group of panels of a narrow matrix, in BF16.
    static WIDENED: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

pub struct SharedOutput(pub *mut f32);
// SAFETY: tasks write disjoint parts of it.
unsafe impl Sync for SharedOutput {}

/// Rows of input, and a matrix. It has the CPU features that `products` needs.
pub struct Projection<'a> {
    pub kernels: Kernels,
    pub(super) products: &'a Products,
    pub threads: &'a Threads,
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

    /// Computes for each row only its own panels, which ascend.
    pub fn run_on(&self, panels: &[Vec<usize>], input: &[&[f32]], packed: &mut [u32], out: &mut [f32]) {
        let blocks = Vec::from_iter((0..input.len()).map(|row| Block { rows: row..row + 1, panel: 0 }));
        let all = Vec::from_iter(panels.iter().enumerate().flat_map(|(row, own)| own.iter().map(move |it| (row, *it))));
        let list = |share: &[(usize, usize)]| {
            let nexts = share.iter().skip(1).map(|(_, panel)| Some(*panel)).chain([None]);
            share
                .iter()
                .zip(nexts)
                .map(|(&(block, panel), next)| Run { block, panels: panel..panel + 1, next })
                .collect()
        };
        let lists = Vec::from_iter(all.chunks(all.len().div_ceil(self.threads.count()).max(1)).map(list));
        self.compute(&blocks, &lists, self.part_panels(1), input, packed, out);
    }

    /// The most rows for which [`Self::bounds`] saves time.
    pub fn bounded_rows(&self) -> usize {
        if self.matrix.shape().format == Format::SplitInt16 { BOUNDED_ROWS } else { 0 }
    }

    /// Gives an upper bound on each output, from half of a split matrix.
    pub fn bounds(&self) -> Self {
        assert_eq!(self.matrix.shape().format, Format::SplitInt16);
        Self { products: &self.kernels.split().bounds, ..*self }
    }

    pub fn outputs(&self) -> usize {
        self.matrix.shape().rows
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
        self.threads.for_each_listed(runs, |Run { block, panels, next }| {
            let Block { rows, panel } = &blocks[*block];
            let own = panel + panels.start..panel + panels.end;
            let out = out.0.wrapping_add(rows.start * out_stride + panels.start * LANES);
            let task = Task { out, out_stride, ..self.task(packed, rows, own.clone(), next.map(|it| panel + it)) };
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
