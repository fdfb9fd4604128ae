//! An adapter's packed weights: thin matrices, whose products are added to some of its base's projections.

use std::ops::Range;

use crate::{Bytes, MatrixShape};

/// A projection fuses at most this many modules, and the rank of each is a multiple of 8 up to the second.
pub const MAX_UPS: usize = 3;
pub const MAX_RANK: usize = 256;

/// A BF16 matrix among the packed weights.
#[derive(Clone, Debug)]
pub struct Placed {
    pub range: Range<usize>,
    pub shape: MatrixShape,
}

/// `out[first_output..] += scale * matrix * its part of the down projection`. It begins at a multiple of 16, and may begin
/// and end with rows of zeros, also beyond the width of `out`.
#[derive(Clone, Debug)]
pub struct Up {
    pub matrix: Placed,
    pub first_output: usize,
    pub scale: f32,
}

/// What changes one projection. The rows of `down` belong to the ups in turn.
#[derive(Clone, Debug)]
pub struct LowRank {
    pub down: Placed,
    pub ups: Vec<Up>,
}

pub struct PackedAdapter {
    pub weights: Bytes,
    /// For each matrix of the base.
    pub sites: Vec<Option<LowRank>>,
}
