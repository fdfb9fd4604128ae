//! A worker whose own engine computes, on one device.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use rouse_api::rpc::{DeviceReport, GenerateRequest, Tier};
use rouse_backend::Backend;
use rouse_checkpoint::Cache;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;

use crate::adapters::Adapter;
use crate::board::{Assignment, Board};
use crate::door::Door;
use crate::engine::Engine;
use crate::kv::Spill;
use crate::pins::Pins;
use crate::sequence::Reply;
use crate::service::{Hosting, Replies, Service, TRIAL_DELAY};
use crate::stay::{self, Host};

/// Spilled KV is freed at most this long after it has ceased to be awaited.
const LAPSE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Bounds the weights, workspace and KV of all that a worker serves.
    pub device_bytes: u64,
    /// Bounds the pinned copies of weights and the spilled KV, as far as the pool keeps the parked models within it.
    pub host_bytes: u64,
}

pub type Worker<B> = Service<Arc<Native<B>>>;

pub struct Native<B: Backend> {
    host: Arc<Host<B>>,
    engine_ended: CancellationToken,
    /// The request that runs alone holds it.
    trial: Arc<Mutex<()>>,
}

fn submit<B: Backend>(
    host: &Host<B>,
    request: GenerateRequest,
    adapter: Option<Adapter>,
    trial: Option<OwnedMutexGuard<()>>,
) -> Result<ReceiverStream<Reply>, Status> {
    let (placement, door) = (request.placement, host.board.door(request.placement)?);
    let (mut sequence, replies) = door.admit(request, adapter, host.engine.nudge(placement))?;
    trial.into_iter().for_each(|trial| sequence.begin_trial(trial));
    host.engine.submit(placement, sequence);
    Ok(ReceiverStream::new(replies))
}

impl<B: Backend> Worker<B> {
    pub fn new(backend: Arc<B>, Memory { device_bytes, host_bytes }: Memory, cache: Cache) -> std::io::Result<Self> {
        let engine_ended = CancellationToken::new();
        let host = Host {
            engine: Engine::spawn(backend.clone(), device_bytes, engine_ended.clone())?,
            backend,
            device_bytes,
            host_bytes,
            spill: Spill::default(),
            board: Board::default(),
            cache,
            pins: Pins::new(host_bytes),
            writers: TaskTracker::new(),
            closing: CancellationToken::new(),
        };
        Ok(Self::of(Arc::new(Native { host: Arc::new(host), engine_ended, trial: Arc::default() })))
    }
}

impl<B: Backend> Hosting for Arc<Native<B>> {
    type Door = Door;

    fn board(&self) -> &Board<Door> {
        &self.host.board
    }

    fn report(&self) -> DeviceReport {
        self.host.backend.report()
    }

    fn closing(&self) -> &CancellationToken {
        &self.host.closing
    }

    fn take(&self, assignments: Vec<Assignment>) {
        for assignment in assignments {
            tokio::spawn(stay::run(self.host.clone(), assignment));
        }
        // A model that serves on a GPU may have kept its pinned copy.
        let in_host: &[Tier] = if B::COPIES_WEIGHTS { &[Tier::Parked, Tier::Serving] } else { &[Tier::Parked] };
        self.host.spill.set_room(self.host.host_bytes.saturating_sub(self.host.board.host_bytes(in_host)));
    }

    async fn generate(&self, request: GenerateRequest) -> Result<Replies, Status> {
        let (host, placement) = (self.host.clone(), request.placement);
        let adapter = match request.adapter.as_str() {
            "" => None,
            id => Some(Box::pin(host.board.door(placement)?.adapters.get(&host, placement, id)).await?),
        };
        if !request.runs_alone {
            return Ok(submit(&host, request, adapter, None)?.boxed());
        }
        let trial = self.trial.clone().lock_owned().await;
        let start = async move {
            sleep(TRIAL_DELAY).await;
            submit(&host, request, adapter, Some(trial))
        };
        Ok(stream::once(start).try_flatten().boxed())
    }

    async fn tend(&self, hang: Duration) -> String {
        let lapse = async {
            loop {
                sleep(LAPSE_PERIOD).await;
                self.host.spill.lapse(Instant::now());
            }
        };
        tokio::select! {
            never = lapse => never,
            () = self.engine_ended.cancelled() => {
                let fault = self.host.backend.fault().map(|fault| format!(", since the device has failed: {fault}"));
                format!("the engine has stopped{}", fault.unwrap_or_default())
            }
            () = self.host.engine.hangs_for(hang) => {
                format!("a step has taken more than {hang:?}; if the device is merely slow, raise --hang-timeout")
            }
        }
    }

    /// Its cache entries.
    async fn finish(&self) {
        self.host.writers.close();
        self.host.writers.wait().await;
    }
}
