//! Activations: a row of F32 values per token.

use rouse_backend::{Allocation, Result};

use crate::kernels::LANES;
use crate::pages::Pages;

pub struct Buffer {
    values: Pages<f32>,
    rows: usize,
    width: usize,
}

impl Allocation for Buffer {
    fn measured_bytes(&self) -> u64 {
        self.values.resident_bytes(self.values.len())
    }
}

impl Buffer {
    pub(crate) fn new(max_rows: usize, width: usize) -> Result<Self> {
        Ok(Self { values: Pages::huge(max_rows * width.next_multiple_of(LANES))?, rows: 0, width })
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    /// Rows are padded to whole vectors.
    pub(crate) fn stride(&self) -> usize {
        self.width.next_multiple_of(LANES)
    }

    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.stride()..][..self.width]
    }

    fn values(&self) -> &[f32] {
        &self.values[..self.rows * self.stride()]
    }

    /// Sets the number of rows, and returns them all with their padding.
    pub(crate) fn resize(&mut self, rows: usize) -> &mut [f32] {
        self.rows = rows;
        let length = rows * self.stride();
        &mut self.values[..length]
    }

    /// `rows` ascend.
    pub(crate) fn keep(&mut self, rows: impl Iterator<Item = usize>) {
        let stride = self.stride();
        self.rows = 0;
        for row in rows {
            self.values.copy_within(row * stride..(row + 1) * stride, self.rows * stride);
            self.rows += 1;
        }
    }

    /// Sets the number of rows, and returns each.
    pub(crate) fn rows_mut(&mut self, rows: usize) -> impl ExactSizeIterator<Item = &mut [f32]> {
        let (stride, width) = (self.stride(), self.width);
        self.resize(rows).chunks_exact_mut(stride).map(move |row| &mut row[..width])
    }
}
