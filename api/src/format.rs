//! How the values of one matrix are held.

use crate::rpc::Quantization;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bf16,
    /// BF16 values as whole multiples of a power of two, of which each group has its own. Only a back end chooses it.
    Int16,
    /// The same with the upper bytes apart, so that they can be read alone.
    SplitInt16,
    /// Rounded as it is loaded, with an F32 scale for each group.
    Int8,
    /// E4M3, with an F32 scale for each group.
    Fp8,
    /// E2M1, two in a byte and the first in its low half. A byte for each group is its power of two, plus 127.
    Mxfp4,
}

impl Format {
    /// A row of Int16 is filled up with zeros to a multiple of this many values.
    pub const INT16_RUN: usize = 8;

    /// The values of a row that share a scale.
    pub const fn group(self) -> usize {
        match self {
            Self::Int16 | Self::SplitInt16 => 1024,
            Self::Bf16 | Self::Int8 | Self::Fp8 => Quantization::GROUP,
            Self::Mxfp4 => 32,
        }
    }

    pub const fn scale_bytes(self) -> usize {
        match self {
            Self::Bf16 => 0,
            Self::Int16 | Self::SplitInt16 | Self::Int8 | Self::Fp8 => 4,
            Self::Mxfp4 => 1,
        }
    }

    pub const fn value_bytes(self, values: usize) -> usize {
        match self {
            Self::Bf16 => 2 * values,
            Self::Int16 | Self::SplitInt16 => 2 * values.next_multiple_of(Self::INT16_RUN),
            Self::Int8 | Self::Fp8 => values,
            Self::Mxfp4 => values / 2,
        }
    }

    pub const fn row_bytes(self, columns: usize) -> usize {
        self.value_bytes(columns) + self.scale_bytes() * columns.div_ceil(self.group())
    }

    /// Whether a checkpoint has it so, and it stands for its values times their scales, rounded to BF16.
    pub const fn is_narrow(self) -> bool {
        matches!(self, Self::Fp8 | Self::Mxfp4)
    }

    /// Of a row as it is given to be packed: a narrow one's values and then its scales, and any other in BF16.
    pub const fn given_bytes(self, columns: usize) -> usize {
        if self.is_narrow() { self.row_bytes(columns) } else { 2 * columns }
    }
}
