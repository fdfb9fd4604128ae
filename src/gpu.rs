//! The GPUs that `plan` and `replay` know, and the speeds that they assume.

use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use rouse_api::Device;
use rouse_checkpoint::reserved_bytes;
use rouse_pool::machine::Speeds;

use crate::units;

const MIB: u64 = 1 << 20;
/// What pinned copies reach on sixteen lanes, in bytes per second.
pub const PCIE_4: f64 = 22e9;
const PCIE_5: f64 = 45e9;

#[derive(Clone)]
pub struct Gpu {
    pub name: String,
    pub bytes: u64,
    host_speed: f64,
}

/// Smallest first, with the memory that `nvidia-smi` shows.
pub fn known() -> impl Iterator<Item = Gpu> {
    [
        ("A10G", 23_028, PCIE_4),
        ("L4", 23_034, PCIE_4),
        ("A100-40GB", 40_960, PCIE_4),
        ("L40S", 46_068, PCIE_4),
        ("H100", 81_559, PCIE_5),
        ("A100-80GB", 81_920, PCIE_4),
        ("H200", 143_771, PCIE_5),
        ("B200", 183_359, PCIE_5),
    ]
    .into_iter()
    .map(|(name, mib, host_speed)| Gpu { name: name.to_owned(), bytes: mib * MIB, host_speed })
}

impl Gpu {
    /// What a worker leaves to its models.
    pub fn usable_bytes(&self) -> u64 {
        self.bytes.saturating_sub(reserved_bytes(Device::Cuda))
    }
}

impl FromStr for Gpu {
    type Err = String;

    /// A name, or a size.
    fn from_str(text: &str) -> Result<Self, String> {
        let sized =
            || Some(Self { name: text.to_owned(), bytes: text.parse::<ByteSize>().ok()?.as_u64(), host_speed: PCIE_5 });
        known().find(|gpu| gpu.name.eq_ignore_ascii_case(text)).or_else(sized).ok_or_else(|| {
            format!(
                "use a size, such as 48GiB, or one of {}",
                known().map(|gpu| gpu.name).collect::<Vec<_>>().join(", ")
            )
        })
    }
}

/// A rate such as `3GB/s`, in bytes per second.
fn speed(text: &str) -> Result<f64, String> {
    let size = text.strip_suffix("/s").unwrap_or(text).parse::<ByteSize>().ok().filter(|size| size.as_u64() >= 1000);
    size.map(|size| size.as_u64() as f64).ok_or_else(|| "use a rate of at least 1kB/s, such as 3GB/s".to_owned())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Assumptions")]
pub struct WakeSpeeds {
    /// From host memory to the GPU [default: 45GB/s, or 22GB/s for a GPU on PCIe 4]
    #[arg(long, value_name = "RATE", value_parser = speed)]
    host_speed: Option<f64>,

    /// From the node's disk
    #[arg(long, value_name = "RATE", default_value = "3GB/s", value_parser = speed)]
    disk_speed: f64,

    /// From S3 or the hub
    #[arg(long, value_name = "RATE", default_value = "1GB/s", value_parser = speed)]
    source_speed: f64,

    /// The time that a worker's pod takes to start
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::time)]
    worker_start: Duration,
}

impl WakeSpeeds {
    pub fn on(&self, gpu: &Gpu) -> Speeds {
        Speeds {
            host: self.host_speed.unwrap_or(gpu.host_speed),
            disk: self.disk_speed,
            source: self.source_speed,
            worker_start: self.worker_start.min(rouse_api::FOREVER),
        }
    }
}
