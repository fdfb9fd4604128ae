//! A worker that supervises vLLM. Each placement has a process of its own, and one at a time has the devices.

mod client;
mod command;
mod process;
mod relay;
mod stay;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rouse_api::Device;
use rouse_api::rpc::{DeviceReport, GenerateRequest};
use rouse_checkpoint::Cache;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;

use crate::board::{Assignment, Board};
use crate::service::{Hosting, Replies, Service};
use relay::Door;

/// A hang is seen over this many looks, so that time in which the whole process stood still counts for little.
const HANG_LOOKS: u32 = 4;

pub struct VllmSettings {
    pub program: PathBuf,
    pub device: Device,
    pub gpus: u32,
    /// Which ones, unless it may take any that it sees.
    pub ordinals: Vec<usize>,
    /// Of each GPU's memory, what the pool has given to this worker.
    pub share: f64,
    /// Whether there is host memory for a model that sleeps.
    pub may_park: bool,
    pub cache: Cache,
}

pub type VllmWorker = Service<Arc<Host>>;

/// How the requests that wait for vLLM are getting on.
#[derive(Default)]
struct Pulse {
    waiting: usize,
    last_answer: Option<Instant>,
}

pub struct Host {
    settings: VllmSettings,
    board: Board<Door>,
    /// The stay whose process is on the devices holds this.
    devices: Mutex<()>,
    /// And the one whose process sleeps, this. Even so it keeps some of each GPU, so there is room for no second.
    bed: Arc<Mutex<()>>,
    /// While a request that is to run alone holds it, no other starts. Those that have cannot be paused.
    trial: Arc<Mutex<()>>,
    pulse: watch::Sender<Pulse>,
    /// Why the worker must end.
    failure: watch::Sender<Option<String>>,
    stays: TaskTracker,
    closing: CancellationToken,
    stopping: CancellationToken,
}

impl Host {
    /// The worker ends, and gateways take its requests elsewhere as they do after any crash.
    async fn fail<T>(&self, cause: String) -> T {
        self.failure.send_modify(|first| _ = first.get_or_insert(cause));
        std::future::pending().await
    }
}

impl VllmWorker {
    pub fn supervising(settings: VllmSettings) -> Self {
        Self::of(Arc::new(Host {
            settings,
            board: Board::default(),
            devices: Mutex::default(),
            bed: Arc::default(),
            trial: Arc::default(),
            pulse: watch::Sender::default(),
            failure: watch::Sender::default(),
            stays: TaskTracker::new(),
            closing: CancellationToken::new(),
            stopping: CancellationToken::new(),
        }))
    }
}

impl Hosting for Arc<Host> {
    type Door = Door;

    fn board(&self) -> &Board<Door> {
        &self.board
    }

    fn report(&self) -> DeviceReport {
        DeviceReport { name: format!("{}: vLLM", self.settings.device.name()), warnings: Vec::new() }
    }

    fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    fn take(&self, assignments: Vec<Assignment>) {
        for assignment in assignments {
            self.stays.spawn(stay::run(self.clone(), assignment));
        }
    }

    async fn generate(&self, request: GenerateRequest) -> Result<Replies, Status> {
        relay::start(self.clone(), self.board.door(request.placement)?, request).await
    }

    async fn tend(&self, hang: Duration) -> String {
        let hangs = async {
            let (mut seen, mut looks) = (None, 0);
            while looks < HANG_LOOKS {
                sleep(hang / HANG_LOOKS).await;
                let Pulse { waiting, last_answer } = *self.pulse.borrow();
                looks =
                    if std::mem::replace(&mut seen, last_answer) == last_answer && waiting > 0 { looks + 1 } else { 0 };
            }
            format!("vLLM has given no token for {hang:?}; if it is merely slow, raise --hang-timeout")
        };
        let mut failure = self.failure.subscribe();
        tokio::select! {
            cause = hangs => cause,
            Ok(cause) = failure.wait_for(Option::is_some) => cause.clone().unwrap_or_default(),
        }
    }

    /// No process is left after this.
    async fn finish(&self) {
        self.stopping.cancel();
        self.stays.close();
        self.stays.wait().await;
    }
}
