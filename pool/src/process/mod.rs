//! A worker as a child process.
//!
//! The child prints a line once it listens, and exits when its standard input closes. So nothing
//! polls for readiness, and a worker does not outlive its parent however that ends.

mod devices;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures::FutureExt;
use rouse_api::error_chain;
use rouse_api::peers::Dialer;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::{Launcher, Link, Start};
pub use devices::Devices;

/// A worker loads no model before it listens, but a GPU's first compiles and checks its kernels.
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// A worker that has not exited this long after it was told to is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for one that has stopped answering, which leaves it time to say why.
const LOST_TIMEOUT: Duration = Duration::from_secs(2);

/// From the devices that a worker has, and their number if it runs vLLM.
type Arguments = dyn Fn(&[usize], Option<u32>) -> Vec<OsString> + Send + Sync;

/// How to start a worker. `--socket PATH` is added to the arguments.
#[derive(Clone)]
pub struct Processes {
    pub program: PathBuf,
    pub arguments: Arc<Arguments>,
    /// A private folder for the workers' sockets.
    pub sockets: PathBuf,
    pub devices: Devices,
}

/// Each group counts its own workers.
pub(crate) fn worker_name(vllm_gpus: Option<u32>, number: u64) -> String {
    vllm_gpus.map_or_else(|| format!("worker-{number}"), |gpus| format!("vllm{gpus}-{number}"))
}

impl Launcher for Processes {
    fn start(&mut self, link: Link) -> Start {
        let (own, mut lease, pid) = (self.clone(), self.devices.lease(&link), Arc::new(AtomicU32::new(0)));
        let shown = Arc::clone(&pid);
        let life = async move {
            tokio::select! { biased; () = lease.granted() => {}, _ = link.dismissed() => return "it never started".into() }
            let socket = own.sockets.join(worker_name(lease.vllm_gpus, link.number));
            let address = format!("unix://{}", socket.display());
            let mut command = Command::new(&own.program);
            command.args((own.arguments)(&lease.devices, lease.vllm_gpus)).arg("--socket").arg(&socket);
            command.stdin(Stdio::piped()).stdout(Stdio::piped());
            // In a group of its own, it does not get the terminal's Ctrl-C while requests still drain.
            let child = command.process_group(0).kill_on_drop(true).spawn();
            let id = child.as_ref().ok().and_then(Child::id).unwrap_or_default();
            pid.store(id, Ordering::Relaxed);
            let cause = match child {
                Ok(mut child) => {
                    let outcome = tokio::select! {
                        outcome = converse(&link, &mut child, &address) => outcome,
                        _ = link.dismissed() => Ok(()),
                    };
                    if let Err(error) = &outcome {
                        tracing::warn!(pid = id, cause = error_chain(&**error), "lost a worker");
                    }
                    reap(child, if outcome.is_ok() { STOP_TIMEOUT } else { LOST_TIMEOUT }).await
                }
                Err(error) => format!("it cannot be started: {error}"),
            };
            drop(lease);
            tracing::info!(pid = id, cause, "worker ended");
            tokio::fs::remove_file(socket).await.ok();
            cause
        };
        Start { pid: shown, pod: String::new(), life: life.boxed() }
    }
}

async fn converse(
    link: &Link,
    child: &mut Child,
    address: &str,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let mut output = BufReader::new(child.stdout.as_mut().ok_or("no standard output")?).lines();
    timeout(START_TIMEOUT, output.next_line()).await??.ok_or("it ended before it listened")?;
    link.converse(&Dialer::default(), address, || {}).await
}

async fn reap(mut child: Child, patience: Duration) -> String {
    drop(child.stdin.take());
    if timeout(patience, child.wait()).await.is_err() {
        child.start_kill().ok();
    }
    child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_worker_that_ignores_the_order_to_stop_is_killed_and_reaped() {
        let child = Command::new("sleep").arg("1000").stdin(Stdio::piped()).spawn().unwrap();
        assert!(reap(child, Duration::from_millis(50)).await.contains("SIGKILL"));
    }
}
