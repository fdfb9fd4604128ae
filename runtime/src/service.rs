//! The worker's gRPC service.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use rouse_api::MAX_MESSAGE_BYTES;
use rouse_api::peers::{KEEP_ALIVE, Role};
use rouse_api::rpc::worker_server::{self, WorkerServer};
use rouse_api::rpc::{
    DescribeRequest, DeviceReport, GenerateRequest, Orders, PlaceReply, Tier, WatchRequest, WorkerState,
};
use rouse_backend::Backend;
use rouse_checkpoint::Cache;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::transport::server::Connected;
use tonic::{Request, Response, Status};

use crate::adapters::Adapter;
use crate::board::Board;
use crate::door::Door;
use crate::engine::Engine;
use crate::kv::Spill;
use crate::pins::Pins;
use crate::sequence::Reply;
use crate::stay::{self, Host};

/// After a drain, the last tokens have this long to reach their gateways.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// A request that runs alone starts this long after its headers, so that they are out before it can end the worker.
const TRIAL_DELAY: Duration = Duration::from_millis(10);
/// Spilled KV is freed at most this long after it has ceased to be awaited.
const LAPSE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Bounds the weights, workspace and KV of all that a worker serves.
    pub device_bytes: u64,
    /// Bounds the pinned copies of weights and the spilled KV, as far as the pool keeps the parked models within it.
    pub host_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// Of a worker that is told to end. Its requests are then handed back, to go on elsewhere.
    pub drain: Duration,
    /// Of one step of all its models.
    pub hang: Duration,
}

pub struct Worker<B: Backend> {
    host: Arc<Host<B>>,
    engine_ended: CancellationToken,
    handing_back: CancellationToken,
    /// The request that runs alone holds it.
    trial: Arc<Mutex<()>>,
}

fn door<B: Backend>(host: &Host<B>, placement: u64) -> Result<Arc<Door>, Status> {
    host.board.door(placement).ok_or_else(|| Status::unavailable("the model is not serving here"))
}

fn submit<B: Backend>(
    host: &Host<B>,
    request: GenerateRequest,
    adapter: Option<Adapter>,
    trial: Option<OwnedMutexGuard<()>>,
) -> Result<ReceiverStream<Reply>, Status> {
    let (placement, door) = (request.placement, door(host, request.placement)?);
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
        Ok(Self { host: Arc::new(host), engine_ended, handing_back: CancellationToken::new(), trial: Arc::default() })
    }

    /// Serves until `stop` ends, or until `drain` has ended and its requests have too. Then it finishes
    /// its cache entries. A worker without its engine is of no use, so that is an error.
    pub async fn serve<C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static>(
        self,
        connections: impl Stream<Item = std::io::Result<C>>,
        timeouts: Timeouts,
        drain: impl Future<Output = ()>,
        stop: impl Future<Output = ()>,
    ) -> std::io::Result<()> {
        let (host, engine_ended, handing_back) =
            (self.host.clone(), self.engine_ended.clone(), self.handing_back.clone());
        let service = WorkerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        // A gateway's many hang-ups are not the attack that the default limits guard against.
        let mut server = tonic::transport::Server::builder()
            .max_concurrent_streams(None)
            .http2_keepalive_interval(Some(KEEP_ALIVE))
            .http2_max_pending_accept_reset_streams(Some(1 << 16));
        let serving = server.add_service(service).serve_with_incoming_shutdown(connections, host.closing.cancelled());
        let drained = async {
            drain.await;
            if timeout(timeouts.drain, host.board.end()).await.is_err() {
                tracing::warn!("requests are left after {:?}, and go on elsewhere", timeouts.drain);
                handing_back.cancel();
            }
            host.closing.cancel();
            sleep(FLUSH_TIMEOUT).await;
        };
        let lapse = async {
            loop {
                sleep(LAPSE_PERIOD).await;
                host.spill.lapse(Instant::now());
            }
        };
        tokio::select! {
            () = lapse => {}
            outcome = serving => outcome.map_err(std::io::Error::other)?,
            () = engine_ended.cancelled() => {
                let fault = host.backend.fault().map(|fault| format!(", since the device has failed: {fault}"));
                return Err(std::io::Error::other(format!("the engine has stopped{}", fault.unwrap_or_default())));
            }
            () = host.engine.hangs_for(timeouts.hang) => {
                let remedy = "if the device is merely slow, raise --hang-timeout";
                return Err(std::io::Error::other(format!("a step has taken more than {:?}; {remedy}", timeouts.hang)));
            }
            () = drained => {}
            () = stop => {}
        }
        host.closing.cancel();
        host.writers.close();
        host.writers.wait().await;
        Ok(())
    }
}

#[tonic::async_trait]
impl<B: Backend> worker_server::Worker for Worker<B> {
    type WatchStream = BoxStream<'static, Result<WorkerState, Status>>;
    type GenerateStream = BoxStream<'static, Reply>;

    async fn describe(&self, request: Request<DescribeRequest>) -> Result<Response<DeviceReport>, Status> {
        Role::Operator.require(&request)?;
        Ok(Response::new(self.host.backend.report()))
    }

    async fn place(&self, request: Request<Orders>) -> Result<Response<PlaceReply>, Status> {
        Role::Operator.require(&request)?;
        for assignment in self.host.board.take(request.into_inner()) {
            tokio::spawn(stay::run(self.host.clone(), assignment));
        }
        // A model that serves on a GPU may have kept its pinned copy.
        let in_host: &[Tier] = if B::COPIES_WEIGHTS { &[Tier::Parked, Tier::Serving] } else { &[Tier::Parked] };
        self.host.spill.set_room(self.host.host_bytes.saturating_sub(self.host.board.host_bytes(in_host)));
        Ok(Response::new(PlaceReply {}))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        Role::Operator.require(&request)?;
        let states = self.host.board.watch(request.into_inner().epoch);
        Ok(Response::new(states.take_until(self.host.closing.clone().cancelled_owned()).map(Ok).boxed()))
    }

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        Role::Gateway.require(&request)?;
        let (request, host) = (request.into_inner(), self.host.clone());
        let adapter = match request.adapter.as_str() {
            "" => None,
            id => Some(Box::pin(door(&host, request.placement)?.adapters.get(&host, request.placement, id)).await?),
        };
        let replies = if request.runs_alone {
            let trial = self.trial.clone().lock_owned().await;
            tracing::warn!(tokens = request.prompt.len(), "running a request alone, since workers have ended under it");
            let start = async move {
                sleep(TRIAL_DELAY).await;
                submit(&host, request, adapter, Some(trial))
            };
            stream::once(start).try_flatten().boxed()
        } else {
            submit(&host, request, adapter, None)?.boxed()
        };
        let handing_back = self.handing_back.clone();
        let replies = replies.take_until(handing_back.clone().cancelled_owned());
        let refusal =
            async move { handing_back.is_cancelled().then(|| Err(Status::unavailable("the worker is ending"))) };
        Ok(Response::new(replies.chain(stream::once(refusal).filter_map(std::future::ready)).boxed()))
    }
}
