//! Weights, packed once into the order in which every kernel set reads them.
//!
//! A panel holds 16 rows. Within it, each pair of columns is one cache line: 16 words, each with a
//! row's two BF16 values. That is the operand of the BF16 dot product as it stands, and a shift or
//! a mask turns it into F32.

use rouse_backend::{Allocation, Bytes, DeviceError, Result};

use crate::kernels::{LANES, Word, transpose};
use crate::pages::resident_bytes;

/// It computes on the host's copy, wherever that lies.
pub struct Matrix {
    packed: Bytes,
    rows: usize,
    pairs: usize,
}

pub fn pack(panel: &mut [u8], first_row: usize, rows: &[u8]) {
    let lines: &mut [[Word; LANES]] = panel.as_chunks_mut().0.as_chunks_mut().0;
    let (words, pairs) = (rows.as_chunks().0, lines.len());
    if words.len() == LANES * pairs {
        transpose(words, lines);
    } else {
        for (row, words) in (first_row..LANES).zip(words.chunks_exact(pairs)) {
            lines.iter_mut().zip(words).for_each(|(line, word)| line[row] = *word);
        }
    }
}

impl Allocation for Matrix {
    fn measured_bytes(&self) -> u64 {
        resident_bytes(&self.packed)
    }
}

impl Matrix {
    pub(crate) fn new(packed: Bytes, rows: usize, columns: usize) -> Result<Self> {
        if !columns.is_multiple_of(2) {
            return Err(DeviceError(format!(
                "the CPU back end needs layers of even width, and this model has one of {columns}"
            )));
        }
        let matrix = Self { packed, rows, pairs: columns / 2 };
        // The kernels rely on it.
        assert_eq!(matrix.words().len(), rows.next_multiple_of(LANES) * matrix.pairs);
        Ok(matrix)
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    /// Half the number of columns.
    pub(crate) fn pairs(&self) -> usize {
        self.pairs
    }

    pub(crate) fn words(&self) -> &[u32] {
        bytemuck::cast_slice(&self.packed)
    }

    fn start_of(&self, row: usize) -> usize {
        assert!(row < self.rows);
        row / LANES * LANES * self.pairs + row % LANES
    }

    pub(crate) fn read_row(&self, row: usize, scale: f32, out: &mut [f32]) {
        let words = self.words()[self.start_of(row)..].iter().step_by(LANES);
        for (pair, word) in out.as_chunks_mut().0.iter_mut().zip(words) {
            *pair = [f32::from_bits(word << 16) * scale, f32::from_bits(word & 0xffff_0000) * scale];
        }
    }
}
