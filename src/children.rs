//! The workers of `rouse serve`: its native ones, and for vLLM those with each number of devices.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use rouse_api::{MAX_GPUS, ModelSpec};
use rouse_checkpoint::reserved_bytes;
use rouse_pool::machine::Fleet;
use rouse_pool::{Clearing, Devices, Group, Processes};
use rouse_runtime::Memory;
use tokio::sync::watch;

use crate::device::{Choice, WorkerSettings};
use crate::logs::Logs;

pub struct Children {
    /// The native ones first.
    groups: Vec<Group>,
    /// On the CPU, each native worker's memory counts as one.
    devices: usize,
    /// The native workers that one of them has room for.
    places: usize,
}

impl Children {
    pub fn new(native: Group, choice: &Choice) -> Self {
        let (workers, reserved) = (native.fleet.max_workers, reserved_bytes(native.device));
        let devices = if choice.gpus.is_empty() { workers } else { choice.gpus.len() };
        let places = workers.div_ceil(devices);
        let for_vllm = |gpus: usize| {
            let mut group = native.clone().for_vllm(format!("{}.vllm{gpus}", native.name), gpus as u32, gpus * places);
            // It has a device to itself, so what each native worker would keep of that is kept only once.
            group.fleet.device_bytes += reserved * (gpus * (places - 1)) as u64;
            Group { fleet: Fleet { max_workers: devices / gpus, ..group.fleet }, ..group }
        };
        let groups = (1..=devices.min(MAX_GPUS as usize)).map(for_vllm);
        Self { groups: std::iter::once(native.clone()).chain(groups).collect(), devices, places }
    }

    /// The names of those that may serve a model.
    pub fn groups_for(&self) -> impl Fn(&ModelSpec) -> Vec<String> + Send + Sync + use<> {
        let groups = self.groups.clone();
        move |spec| {
            let suitable = groups.iter().filter(|group| group.vllm_gpus.is_some() == spec.vllm.is_some());
            suitable.map(|group| group.name.clone()).collect()
        }
    }

    pub fn launcher(
        self,
        settings: &WorkerSettings,
        logs: &Logs,
        choice: &Choice,
        sockets: &Path,
        clearing: watch::Receiver<Option<Clearing>>,
    ) -> anyhow::Result<Processes> {
        let Group { fleet: Fleet { device_bytes, host_bytes, max_workers, .. }, device, .. } = self.groups[0];
        let [native, vllm] = [false, true].map(|runs_vllm| {
            let memory = Memory { device_bytes, host_bytes };
            [settings.arguments(device, runs_vllm, max_workers, memory), logs.arguments()].concat()
        });
        let gpus: Vec<(usize, u64)> = choice.gpus.iter().map(|gpu| (gpu.ordinal, gpu.memory_bytes)).collect();
        let of_each = (device_bytes + reserved_bytes(device)) * self.places as u64;
        let arguments = move |taken: &[usize], vllm_gpus: Option<u32>| {
            let taken = taken.iter().filter_map(|index| gpus.get(*index));
            let share = taken.clone().map(|(_, bytes)| of_each as f64 / *bytes as f64).fold(1.0, f64::min);
            let for_vllm = vllm_gpus.map(|gpus| [format!("--vllm-gpus={gpus}"), format!("--vllm-share={share}")]);
            let own = taken.map(|(ordinal, _)| format!("--gpu-index={ordinal}")).chain(for_vllm.into_iter().flatten());
            if vllm_gpus.is_some() { &vllm } else { &native }.iter().cloned().chain(own.map(OsString::from)).collect()
        };
        Ok(Processes {
            program: std::env::current_exe()?,
            arguments: Arc::new(arguments),
            sockets: sockets.to_owned(),
            devices: Devices::new(self.devices, self.places, self.groups, clearing),
        })
    }
}
