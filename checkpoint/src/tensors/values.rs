//! What a tensor's bytes mean.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use half::{bf16, f16};
use rouse_api::rpc::File;
use safetensors::Dtype;

use crate::{Checkpoint, Error};

/// A tensor whose shape and type have been checked.
#[derive(Clone)]
pub struct Tensor {
    pub file: File,
    pub start: u64,
    pub row_bytes: u64,
    pub(super) dtype: Dtype,
    pub(super) scaling: Option<Box<Scaling>>,
}

/// Of a tensor in FP8 or MXFP4.
#[derive(Clone)]
pub(super) struct Scaling {
    /// A row of it has a scale for each of `groups`, or one for them all.
    pub scales: Tensor,
    pub shared_rows: usize,
    pub groups: usize,
}

/// Those of some of a tensor's rows, if it has any.
#[derive(Default)]
pub struct Scales {
    first: usize,
    stored: Bytes,
}

impl Tensor {
    pub async fn scales(&self, checkpoint: &Checkpoint, rows: Range<usize>) -> Result<Scales, Error> {
        let Some(Scaling { scales, shared_rows, .. }) = self.scaling.as_deref() else { return Ok(Scales::default()) };
        let (first, end) = (rows.start / shared_rows, rows.end.div_ceil(*shared_rows));
        let offset = |row: usize| scales.start + row as u64 * scales.row_bytes;
        Ok(Scales { first, stored: checkpoint.read(&scales.file, offset(first)..offset(end)).await? })
    }

    /// Stored rows, from `first_row` on, as they are given to be packed.
    pub fn to_rows<'a>(&self, stored: &'a [u8], first_row: usize, read: &Scales) -> Cow<'a, [u8]> {
        let Some(Scaling { scales, shared_rows, groups }) = self.scaling.as_deref() else {
            return self.to_bf16(stored);
        };
        let (mut rows, length) = (Vec::with_capacity(stored.len() + stored.len() / 8), scales.row_bytes as usize);
        for (row, values) in (first_row..).zip(stored.chunks(self.row_bytes as usize)) {
            let own = &read.stored[(row / shared_rows - read.first) * length..][..length];
            rows.extend_from_slice(values);
            match scales.dtype {
                Dtype::U8 => rows.extend_from_slice(own),
                _ => rows.extend(scales.to_f32(own).into_iter().cycle().take(*groups).flat_map(f32::to_le_bytes)),
            }
        }
        rows.into()
    }

    /// From stored values of 16 or 32 bits to little-endian BF16.
    pub fn to_bf16<'a>(&self, stored: &'a [u8]) -> Cow<'a, [u8]> {
        match self.dtype {
            Dtype::BF16 => stored.into(),
            _ => self.to_f32(stored).into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        }
    }

    pub fn to_f32(&self, stored: &[u8]) -> Vec<f32> {
        match self.dtype {
            Dtype::BF16 => stored.as_chunks().0.iter().map(|bytes| bf16::from_le_bytes(*bytes).to_f32()).collect(),
            Dtype::F16 => stored.as_chunks().0.iter().map(|bytes| f16::from_le_bytes(*bytes).to_f32()).collect(),
            _ => stored.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
        }
    }
}
