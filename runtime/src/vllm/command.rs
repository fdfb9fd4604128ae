//! The command line and the environment of a vLLM.

use std::path::Path;

use rouse_api::Device;
use rouse_api::rpc::{Access, Allowance, VllmOrder};
use rouse_checkpoint::GPU_SHARE;
use tokio::process::Command;

use super::VllmSettings;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

impl VllmSettings {
    /// vLLM has no such mode on the CPU.
    pub(super) fn may_sleep(&self) -> bool {
        self.may_park && self.device == Device::Cuda
    }

    pub(super) fn command(&self, files: &Path, socket: &Path, allowance: &Allowance, order: &VllmOrder) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("serve").arg(files).arg("--uds").arg(socket).args([
            &format!("--tensor-parallel-size={}", self.gpus),
            &format!("--max-model-len={}", allowance.max_context),
            &format!("--max-num-seqs={}", allowance.max_batch),
            // The gateway has applied the checkpoint's defaults already.
            "--generation-config=vllm",
            r#"--structured-outputs-config={"backend":"xgrammar"}"#,
            "--language-model-only",
            "--enable-prompt-tokens-details",
            "--disable-uvicorn-access-log",
        ]);
        command.arg(match self.device {
            Device::Cpu => format!("--kv-cache-memory-bytes={}", order.kv_bytes.max(1)),
            Device::Cuda => format!("--gpu-memory-utilization={:.3}", GPU_SHARE * self.share),
        });
        if self.may_sleep() {
            command.arg("--enable-sleep-mode").env("VLLM_SERVER_DEV_MODE", "1");
        }
        if !self.ordinals.is_empty() {
            command.env(VISIBLE, visible(&self.ordinals, std::env::var(VISIBLE).ok().as_deref()));
        }
        // It has its files, so it needs neither a network nor credentials.
        for name in Access::NAMES {
            command.env_remove(name);
        }
        command.envs([("HF_HUB_OFFLINE", "1"), ("VLLM_NO_USAGE_STATS", "1"), ("VLLM_HOST_IP", "127.0.0.1")]);
        command.args(&order.arguments).envs(&order.environment);
        command
    }
}

/// Ordinals count among the GPUs that this process sees.
fn visible(ordinals: &[usize], own: Option<&str>) -> String {
    let name = |ordinal: &usize| {
        own.and_then(|list| list.split(',').nth(*ordinal)).map_or_else(|| ordinal.to_string(), |it| it.trim().into())
    };
    ordinals.iter().map(name).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn ordinals_count_among_the_visible_gpus() {
        assert_eq!([None, Some("4, 7,GPU-ab")].map(|own| super::visible(&[1, 2], own)), ["1,2", "7,GPU-ab"]);
    }
}
