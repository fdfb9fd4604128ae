//! Activations: a row of F32 values per token.

use rouse_backend::{Allocation, Result};

use crate::kernels::LANES;
use crate::pages::Pages;

pub struct Buffer {
    values: Pages<f32>,
    rows: usize,
    width: usize,
    /// Where each row lies, unless they are in order.
    places: Vec<usize>,
}

impl Allocation for Buffer {
    fn measured_bytes(&self) -> u64 {
        self.values.resident_bytes(self.values.len())
    }
}

impl Buffer {
    pub(crate) fn new(max_rows: usize, width: usize) -> Result<Self> {
        Ok(Self { values: Pages::huge(max_rows * width.next_multiple_of(LANES))?, rows: 0, width, places: Vec::new() })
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
        &self.values()[self.places.get(row).unwrap_or(&row) * self.stride()..][..self.width]
    }

    /// Says where each row lies, without moving any. That holds until [`Self::resize`].
    pub(crate) fn arrange(&mut self, places: Vec<usize>) {
        assert_eq!(places.len(), self.rows);
        self.places = places;
    }

    /// The rows that it has, to be changed.
    pub(crate) fn arranged_mut(&mut self) -> Vec<&mut [f32]> {
        let (stride, width) = (self.stride(), self.width);
        let mut rows: Vec<_> = self.values.chunks_exact_mut(stride).take(self.rows).map(Some).collect();
        let mut take =
            |row: usize| rows[self.places.get(row).copied().unwrap_or(row)].take().expect("a place has one row");
        (0..self.rows).map(|row| &mut take(row)[..width]).collect()
    }

    fn values(&self) -> &[f32] {
        &self.values[..self.rows * self.stride()]
    }

    /// Sets the number of rows, and returns them all with their padding.
    pub(crate) fn resize(&mut self, rows: usize) -> &mut [f32] {
        self.rows = rows;
        self.places.clear();
        let length = rows * self.stride();
        &mut self.values[..length]
    }

    /// `rows` ascend.
    pub(crate) fn keep(&mut self, rows: impl Iterator<Item = usize>) {
        assert!(self.places.is_empty());
        let stride = self.stride();
        self.rows = 0;
        for row in rows {
            self.values.copy_within(row * stride..(row + 1) * stride, self.rows * stride);
            self.rows += 1;
        }
    }

    /// Sets the number of rows, and returns each.
    pub(crate) fn rows_mut(&mut self, rows: usize) -> impl ExactSizeIterator<Item = &mut [f32]> {
        assert!(self.places.is_empty(), "arranged rows would be taken for each other");
        let (stride, width) = (self.stride(), self.width);
        self.resize(rows).chunks_exact_mut(stride).map(move |row| &mut row[..width])
    }
}
