//! How much memory there is to give out.

use std::num::NonZeroU64;

use anyhow::Context;

/// The machine's memory, or the container's.
pub fn total_memory() -> anyhow::Result<u64> {
    let mut system =
        sysinfo::System::new().context("cannot tell how much memory there is; set --memory and --host-memory")?;
    system.refresh_memory();
    let container = system.cgroup_limits().and_then(|limits| NonZeroU64::new(limits.total_memory));
    Ok(container.map_or(system.total_memory(), NonZeroU64::get))
}
