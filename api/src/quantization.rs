//! The rounding that a user may ask for, and who can do it.

use std::str::FromStr;

use crate::rpc::Quantization;
use crate::{Device, Format};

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

    /// What it makes of a matrix that is stored so.
    pub fn applied_to(self, stored: Format) -> Format {
        if (self, stored) == (Self::Int8, Format::Bf16) { Format::Int8 } else { stored }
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
