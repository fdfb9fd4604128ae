//! An MLP's first projection and its gate in one. A thread computes a few gates and the up values that belong to them, so that
//! neither leaves its cache.

use std::cell::RefCell;

use super::gemm::{GROUP_PANELS, Task};
use super::projection::{Projection, SharedOutput};
use super::simd::{LANES, prefetch_to_write};
use super::stretches::Run;

/// Gates and up values that a thread has at once, unless a group of panels has more.
const SCRATCH_VALUES: usize = 32 << 10;
const ROWS_AHEAD: usize = 6;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

impl Projection<'_> {
    /// The matrix is the gates' rows and then as many for the up values, each in whole panels. `out` gets a row for each of
    /// `input`.
    pub fn run_gated(&self, input: &[&[f32]], packed: &mut [u32], out: &mut [f32]) {
        let (blocks, half) = (self.blocks(&[input.len()]), self.part_panels(2));
        assert_eq!(out.len(), input.len() * half * LANES);
        self.pack(&blocks, input, packed);
        let (packed, out) = (&*packed, &SharedOutput(out.as_mut_ptr()));
        self.threads.for_each_listed(&self.stretches(&blocks, half), |Run { block, panels, next }| {
            let rows = blocks[*block].rows.clone();
            let at_once = (SCRATCH_VALUES / (2 * rows.len() * GROUP_PANELS * LANES)).max(1) * GROUP_PANELS;
            SCRATCH.with_borrow_mut(|scratch| {
                scratch.resize(scratch.len().max((2 * rows.len() * at_once + 1) * LANES), 0.0);
                let aligned = scratch.as_ptr().align_offset(4 * LANES).min(LANES);
                for first in panels.clone().step_by(at_once) {
                    let end = panels.end.min(first + at_once);
                    let (width, after) = ((end - first) * LANES, if end < panels.end { Some(end) } else { *next });
                    let both = &mut scratch[aligned..][..rows.len() * 2 * width];
                    for (side, next) in [(0, Some(half + first)), (1, after)] {
                        let own = side * half + first..side * half + end;
                        let out = both[side * width..].as_mut_ptr();
                        let task = Task { out, out_stride: 2 * width, ..self.task(packed, &rows, own.clone(), next) };
                        // SAFETY: the rows were packed above, and the scratch has both sides for each.
                        unsafe { self.multiply(&task, own.start) };
                    }
                    let place = |row: usize| out.0.wrapping_add((row * half + first) * LANES);
                    for (row, both) in rows.clone().zip(both.chunks_exact(2 * width)) {
                        (0..width)
                            .step_by(LANES)
                            .for_each(|at| prefetch_to_write(place(row + ROWS_AHEAD).wrapping_add(at)));
                        // SAFETY: that is within `out`, and no other task has this row and these panels.
                        self.kernels.gate(both, unsafe { std::slice::from_raw_parts_mut(place(row), width) });
                    }
                }
            })
        });
    }
}
