//! The worker's gRPC service.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use rouse_api::MAX_MESSAGE_BYTES;
use rouse_api::rpc::worker_server::{self, WorkerServer};
use rouse_api::rpc::{DescribeRequest, DeviceReport, GenerateRequest, Orders, PlaceReply, WatchRequest, WorkerState};
use rouse_backend::Backend;
use rouse_checkpoint::Cache;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::transport::server::Connected;
use tonic::{Request, Response, Status};

use crate::board::Board;
use crate::engine::Engine;
use crate::pins::Pins;
use crate::sequence::Reply;
use crate::stay::{self, Host};

/// After a drain, the last tokens have this long to reach their gateways.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Bounds the weights, workspace and KV of all that a worker serves.
    pub device_bytes: u64,
    /// Bounds the pinned copies of weights, as far as the pool keeps the parked models within it.
    pub host_bytes: u64,
}

pub struct Worker<B: Backend> {
    host: Arc<Host<B>>,
    engine_ended: CancellationToken,
}

impl<B: Backend> Worker<B> {
    pub fn new(backend: Arc<B>, Memory { device_bytes, host_bytes }: Memory, cache: Cache) -> std::io::Result<Self> {
        let engine_ended = CancellationToken::new();
        let host = Host {
            engine: Engine::spawn(backend.clone(), device_bytes, engine_ended.clone())?,
            backend,
            device_bytes,
            board: Board::default(),
            cache,
            pins: Pins::new(host_bytes),
            writers: TaskTracker::new(),
            closing: CancellationToken::new(),
        };
        Ok(Self { host: Arc::new(host), engine_ended })
    }

    /// Serves until `stop` ends, or until `drain` has ended and its requests have too. Then it finishes
    /// its cache entries. A worker without its engine is of no use, so that is an error.
    pub async fn serve<C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static>(
        self,
        connections: impl Stream<Item = std::io::Result<C>>,
        drain: impl Future<Output = ()>,
        stop: impl Future<Output = ()>,
    ) -> std::io::Result<()> {
        let (host, engine_ended) = (self.host.clone(), self.engine_ended.clone());
        let service = WorkerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        // A gateway's many hang-ups are not the attack that the default limits guard against.
        let mut server = tonic::transport::Server::builder()
            .max_concurrent_streams(None)
            .http2_max_pending_accept_reset_streams(Some(1 << 16));
        let serving = server.add_service(service).serve_with_incoming_shutdown(connections, host.closing.cancelled());
        let drained = async {
            drain.await;
            host.board.end().await;
            host.closing.cancel();
            tokio::time::sleep(FLUSH_TIMEOUT).await;
        };
        tokio::select! {
            outcome = serving => outcome.map_err(std::io::Error::other)?,
            () = engine_ended.cancelled() => {
                let fault = host.backend.fault().map(|fault| format!(", since the device has failed: {fault}"));
                return Err(std::io::Error::other(format!("the engine has stopped{}", fault.unwrap_or_default())));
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
    type GenerateStream = ReceiverStream<Reply>;

    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<DeviceReport>, Status> {
        Ok(Response::new(self.host.backend.report()))
    }

    async fn place(&self, request: Request<Orders>) -> Result<Response<PlaceReply>, Status> {
        for assignment in self.host.board.take(request.into_inner()) {
            tokio::spawn(stay::run(self.host.clone(), assignment));
        }
        Ok(Response::new(PlaceReply {}))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let states = self.host.board.watch(request.into_inner().epoch);
        Ok(Response::new(states.take_until(self.host.closing.clone().cancelled_owned()).map(Ok).boxed()))
    }

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        let request = request.into_inner();
        let placement = request.placement;
        let door =
            self.host.board.door(placement).ok_or_else(|| Status::unavailable("the model is not serving here"))?;
        let (sequence, replies) = door.admit(request, self.host.engine.nudge(placement))?;
        self.host.engine.submit(placement, sequence);
        Ok(Response::new(ReceiverStream::new(replies)))
    }
}
