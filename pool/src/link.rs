//! The pool's conversation with one worker, however that was started.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use futures::future::BoxFuture;
use rouse_api::peers::{Dialer, Role};
use rouse_api::rpc::worker_client::WorkerClient;
use rouse_api::rpc::{DescribeRequest, Orders, WatchRequest};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::driver::Message;
use crate::machine::{Event, WorkerId};

/// A worker that listens answers at once.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts workers, as child processes or as pods.
pub trait Launcher: Send {
    fn start(&mut self, link: Link) -> Start;
}

pub struct Start {
    /// One of the two says which worker this is. The first is 0 until it has a process.
    pub pid: Arc<AtomicU32>,
    pub pod: String,
    /// Lasts until the worker has ended, and gives the cause.
    pub life: BoxFuture<'static, String>,
}

#[derive(Clone)]
pub struct Link {
    pub group: String,
    /// Never used twice within a group.
    pub number: u64,
    /// Whether an earlier pool started it.
    pub is_found: bool,
    /// The pods whose disks have held the models that it is started for.
    pub near: Vec<String>,
    pub(crate) key: (usize, WorkerId),
    pub(crate) epoch: u64,
    pub(crate) inbox: mpsc::Sender<Message>,
    /// Each outdates those before it, so only the latest need be sent.
    pub(crate) orders: watch::Receiver<Orders>,
    pub(crate) stop: watch::Receiver<bool>,
}

impl Link {
    /// Gives true once the worker is to stop, or false once the pool itself is ending.
    pub async fn dismissed(&self) -> bool {
        self.stop.clone().wait_for(|stop| *stop).await.is_ok()
    }

    /// Passes orders down and reports up, until the worker stops answering. `on_greeting` is called
    /// if it does answer.
    pub async fn converse(
        &self,
        dialer: &Dialer,
        address: &str,
        on_greeting: impl FnOnce(),
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let mut client = WorkerClient::new(dialer.channel(address, Role::Worker)?);
        let mut reports =
            timeout(GREETING_TIMEOUT, client.watch(WatchRequest { epoch: self.epoch })).await??.into_inner();
        let device = timeout(GREETING_TIMEOUT, client.describe(DescribeRequest {})).await??.into_inner();
        on_greeting();
        self.inbox.send(Message::Listening(self.key, address.to_owned(), device)).await.ok();
        let ((group, id), mut orders) = (self.key, self.orders.clone());
        let report = async {
            while let Some(state) = reports.message().await? {
                self.inbox.send(Message::Event(group, Event::Report(id, state))).await.ok();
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
}
