//! What each way of holding a matrix takes, and who can use it.

use std::str::FromStr;

use crate::Device;
use crate::rpc::Quantization;

impl Quantization {
    /// The values of a row that share one F32 scale in Int8.
    pub const GROUP: usize = 128;

    /// As flags and manifests spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Int8 => "int8",
        }
    }

    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::None => 2 * columns,
            Self::Int8 => columns + 4 * columns.div_ceil(Self::GROUP),
        }
    }

    pub fn runs_on(self, device: Device) -> bool {
        self == Self::None || device == Device::Cpu
    }
}

impl FromStr for Quantization {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        [Self::None, Self::Int8].into_iter().find(|it| it.name() == name).ok_or("use none or int8")
    }
}
