//! Weights, packed once into the order in which every kernel set reads them.
//!
//! A panel holds 16 rows. Within it, each pair of columns is one cache line: 16 words, each with a
//! row's two BF16 values. That is the operand of the BF16 dot product as it stands, and a shift or
//! a mask turns it into F32.

use rouse_backend::{DeviceError, Result, bf16};

use crate::kernels::LANES;
use crate::pages::Pages;

pub struct Matrix {
    words: Pages<u32>,
    rows: usize,
    pairs: usize,
}

impl Matrix {
    pub(crate) fn new(rows: usize, columns: usize) -> Result<Self> {
        if !columns.is_multiple_of(2) {
            return Err(DeviceError(format!(
                "the CPU back end needs layers of even width, and this model has one of {columns}"
            )));
        }
        Ok(Self { words: Pages::zeroed(rows.next_multiple_of(LANES) * columns / 2)?, rows, pairs: columns / 2 })
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    /// Half the number of columns.
    pub(crate) fn pairs(&self) -> usize {
        self.pairs
    }

    pub(crate) fn words(&self) -> &[u32] {
        &self.words
    }

    fn start_of(&self, row: usize) -> usize {
        assert!(row < self.rows);
        row / LANES * LANES * self.pairs + row % LANES
    }

    pub(crate) fn write_rows(&mut self, first_row: usize, values: &[bf16]) {
        for (index, row) in values.chunks_exact(2 * self.pairs).enumerate() {
            let start = self.start_of(first_row + index);
            for (word, [even, odd]) in self.words[start..].iter_mut().step_by(LANES).zip(row.as_chunks().0) {
                *word = u32::from(even.to_bits()) | u32::from(odd.to_bits()) << 16;
            }
        }
    }

    pub(crate) fn read_row(&self, row: usize, scale: f32, out: &mut [f32]) {
        let words = self.words[self.start_of(row)..].iter().step_by(LANES);
        for (pair, word) in out.as_chunks_mut().0.iter_mut().zip(words) {
            *pair = [f32::from_bits(word << 16) * scale, f32::from_bits(word & 0xffff_0000) * scale];
        }
    }
}
