//! Activations on the device: rows end to end, each a whole number of 16-byte vectors.

use std::sync::Arc;

use rouse_backend::{Allocation, DeviceError, Precision, Result, bf16};

use crate::driver::{Address, Addresses, Context, Region};

/// Values in the widest access of the kernels.
pub const VECTOR: usize = 8;

pub fn check_width(width: usize) -> Result<()> {
    if width.is_multiple_of(VECTOR) {
        return Ok(());
    }
    Err(DeviceError(format!(
        "the CUDA back end needs widths that are multiples of {VECTOR}, and this model has one of {width}; serve it on the CPU"
    )))
}

pub struct Buffer {
    region: Region,
    max_rows: usize,
    pub(crate) rows: usize,
    pub(crate) width: usize,
    pub(crate) precision: Precision,
}

impl Allocation for Buffer {
    fn measured_bytes(&self) -> u64 {
        self.region.mapped_bytes() as u64
    }
}

fn row_bytes(width: usize, precision: Precision) -> usize {
    width.next_multiple_of(VECTOR) * if precision == Precision::Full { 4 } else { 2 }
}

impl Buffer {
    pub(crate) fn new(
        context: &Arc<Context>,
        addresses: &Addresses,
        [max_rows, width]: [usize; 2],
        precision: Precision,
    ) -> Result<Self> {
        // Only logits may have padding.
        if precision == Precision::Half {
            check_width(width)?;
        }
        let region = addresses.take_whole(context, max_rows * row_bytes(width, precision))?;
        Ok(Self { region, max_rows, rows: 0, width, precision })
    }

    pub(crate) fn stride(&self) -> usize {
        self.width.next_multiple_of(VECTOR)
    }

    pub(crate) fn row_bytes(&self) -> usize {
        row_bytes(self.width, self.precision)
    }

    /// A kernel takes its operands in one precision.
    pub(crate) fn address(&self, precision: Precision) -> Address {
        assert_eq!(self.precision, precision);
        self.region.start()
    }

    /// Sets the number of rows.
    pub(crate) fn fill(&mut self, rows: usize, precision: Precision) -> Address {
        assert!(rows <= self.max_rows);
        self.rows = rows;
        self.address(precision)
    }

    pub(crate) fn write(&mut self, context: &Context, values: &[f32]) -> Result<()> {
        let padding = self.stride() - self.width;
        let padded =
            values.chunks(self.width).flat_map(|row| row.iter().copied().chain(std::iter::repeat_n(0.0, padding)));
        let bytes: Vec<u8> = match self.precision {
            Precision::Full => padded.flat_map(f32::to_le_bytes).collect(),
            Precision::Half => padded.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        };
        context.write(self.fill(values.len() / self.width, self.precision), &bytes)
    }

    pub(crate) fn read(&self, context: &Context) -> Result<Vec<f32>> {
        let bytes = context.read(self.region.start(), self.rows * self.row_bytes())?;
        let padded: Vec<f32> = match self.precision {
            Precision::Full => bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
            Precision::Half => bytes.as_chunks().0.iter().map(|bytes| bf16::from_le_bytes(*bytes).to_f32()).collect(),
        };
        Ok(padded.chunks(self.stride()).flat_map(|row| &row[..self.width]).copied().collect())
    }
}
