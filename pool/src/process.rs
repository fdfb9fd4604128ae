//! A worker as a child process.
//!
//! The child prints a line once it listens, and exits when its standard input closes. So nothing
//! polls for readiness, and a worker does not outlive its parent however that ends.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rouse_api::error_chain;
use rouse_api::rpc::worker_client::WorkerClient;
use rouse_api::rpc::{Orders, WatchRequest};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::driver::{EPOCH, Message};
use crate::machine::{Event, WorkerId};

/// A worker loads nothing before it listens, so this does not depend on any model.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A worker that has not exited this long after it was told to is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// How to start a worker. `--listen SOCKET` is added to the arguments.
pub struct Launcher {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    /// A private folder for the workers' sockets.
    pub sockets: PathBuf,
}

/// Dropping it stops the worker.
pub(crate) struct Process {
    pub pid: u32,
    pub address: String,
    /// Each outdates those before it, so only the latest need be sent.
    pub orders: watch::Sender<Orders>,
    pub stop: Option<oneshot::Sender<()>>,
}

impl Launcher {
    /// The worker's reports, and at last its exit, arrive in `inbox`.
    pub(crate) fn start(&self, id: WorkerId, inbox: mpsc::Sender<Message>) -> Process {
        let socket = self.sockets.join(format!("worker-{}", id.number));
        let address = format!("unix://{}", socket.display());
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).arg("--listen").arg(&socket).stdin(Stdio::piped()).stdout(Stdio::piped());
        // In a group of its own, it does not get the terminal's Ctrl-C while requests still drain.
        let child = command.process_group(0).kill_on_drop(true).spawn();

        let ((orders, queued), (stop, stopped)) = (watch::channel(Orders::default()), oneshot::channel());
        let pid = child.as_ref().ok().and_then(Child::id).unwrap_or_default();
        let process = Process { pid, address: address.clone(), orders, stop: Some(stop) };
        tokio::spawn(async move {
            let cause = match child {
                Ok(mut child) => {
                    tokio::select! {
                        outcome = converse(id, &mut child, address, queued, &inbox) => {
                            tracing::warn!(pid, cause = outcome.err().map(|error| error_chain(&*error)), "lost a worker");
                        }
                        _ = stopped => {}
                    }
                    reap(child).await
                }
                Err(error) => format!("it cannot be started: {error}"),
            };
            tracing::info!(pid, cause, "worker ended");
            tokio::fs::remove_file(socket).await.ok();
            inbox.send(Message::Event(Event::Exited(id, cause))).await.ok();
        });
        process
    }
}

/// Passes orders down and reports up, until the worker stops answering.
async fn converse(
    id: WorkerId,
    child: &mut Child,
    address: String,
    mut orders: watch::Receiver<Orders>,
    inbox: &mpsc::Sender<Message>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let mut output = BufReader::new(child.stdout.as_mut().ok_or("no standard output")?).lines();
    timeout(START_TIMEOUT, output.next_line()).await??.ok_or("it ended before it listened")?;
    let mut client = WorkerClient::connect(address).await?;
    let mut reports = client.watch(WatchRequest { epoch: EPOCH }).await?.into_inner();
    let report = async {
        while let Some(state) = reports.message().await? {
            inbox.send(Message::Event(Event::Report(id, state))).await.ok();
        }
        Ok(())
    };
    let command = async {
        while orders.changed().await.is_ok() {
            let latest = orders.borrow_and_update().clone();
            client.place(latest).await?;
        }
        std::future::pending().await
    };
    tokio::select! { outcome = report => outcome, outcome = command => outcome }
}

async fn reap(mut child: Child) -> String {
    drop(child.stdin.take());
    if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
        child.start_kill().ok();
    }
    child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string())
}
