//! The worker's gRPC service, whichever engine is behind it.

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, stream};
use rouse_api::MAX_MESSAGE_BYTES;
use rouse_api::peers::{KEEP_ALIVE, Role};
use rouse_api::rpc::worker_server::{self, WorkerServer};
use rouse_api::rpc::{DescribeRequest, DeviceReport, GenerateRequest, Orders, PlaceReply, WatchRequest, WorkerState};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::Connected;
use tonic::{Request, Response, Status};

use crate::board::{Assignment, Board};
use crate::sequence::Reply;

/// After a drain, the last tokens have this long to reach their gateways.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// A request that runs alone starts this long after its headers, so that they are out before it can end the worker.
pub const TRIAL_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// Of a worker that is told to end. Its requests are then handed back, to go on elsewhere.
    pub drain: Duration,
    /// Of one step of all its models.
    pub hang: Duration,
}

pub type Replies = BoxStream<'static, Reply>;

/// What holds a worker's models.
pub trait Hosting: Clone + Send + Sync + 'static {
    type Door: Send + Sync;

    fn board(&self) -> &Board<Self::Door>;
    fn report(&self) -> DeviceReport;
    /// It is cancelled once the worker takes no more connections.
    fn closing(&self) -> &CancellationToken;
    /// After each change of the orders, with the placements that are new.
    fn take(&self, assignments: Vec<Assignment>);
    fn generate(&self, request: GenerateRequest) -> impl Future<Output = Result<Replies, Status>> + Send;
    /// Looks after the engine, and ends with the cause if that is of no more use.
    fn tend(&self, hang: Duration) -> impl Future<Output = String>;
    /// What is left to do before the process ends.
    fn finish(&self) -> impl Future<Output = ()>;
}

pub struct Service<H> {
    host: H,
    handing_back: CancellationToken,
}

impl<H: Hosting> Service<H> {
    pub(crate) fn of(host: H) -> Self {
        Self { host, handing_back: CancellationToken::new() }
    }

    /// Serves until `stop` ends, or until `drain` has ended and its requests have too. A worker without its engine is of
    /// no use, so that is an error.
    pub async fn serve<C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static>(
        self,
        connections: impl Stream<Item = std::io::Result<C>>,
        timeouts: Timeouts,
        drain: impl Future<Output = ()>,
        stop: impl Future<Output = ()>,
    ) -> std::io::Result<()> {
        let (host, handing_back) = (self.host.clone(), self.handing_back.clone());
        let service = WorkerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        // A gateway's many hang-ups are not the attack that the default limits guard against.
        let mut server = tonic::transport::Server::builder()
            .max_concurrent_streams(None)
            .http2_keepalive_interval(Some(KEEP_ALIVE))
            .http2_max_pending_accept_reset_streams(Some(1 << 16));
        let serving = server.add_service(service).serve_with_incoming_shutdown(connections, host.closing().cancelled());
        let drained = async {
            drain.await;
            if timeout(timeouts.drain, host.board().end()).await.is_err() {
                tracing::warn!("requests are left after {:?}, and go on elsewhere", timeouts.drain);
                handing_back.cancel();
            }
            host.closing().cancel();
            sleep(FLUSH_TIMEOUT).await;
        };
        tokio::select! {
            outcome = serving => outcome.map_err(std::io::Error::other)?,
            cause = host.tend(timeouts.hang) => return Err(std::io::Error::other(cause)),
            () = drained => {}
            () = stop => {}
        }
        host.closing().cancel();
        host.finish().await;
        Ok(())
    }
}

#[tonic::async_trait]
impl<H: Hosting> worker_server::Worker for Service<H> {
    type WatchStream = BoxStream<'static, Result<WorkerState, Status>>;
    type GenerateStream = Replies;

    async fn describe(&self, request: Request<DescribeRequest>) -> Result<Response<DeviceReport>, Status> {
        Role::Operator.require(&request)?;
        Ok(Response::new(self.host.report()))
    }

    async fn place(&self, request: Request<Orders>) -> Result<Response<PlaceReply>, Status> {
        Role::Operator.require(&request)?;
        self.host.take(self.host.board().take(request.into_inner()));
        Ok(Response::new(PlaceReply {}))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        Role::Operator.require(&request)?;
        let states = self.host.board().watch(request.into_inner().epoch);
        Ok(Response::new(states.take_until(self.host.closing().clone().cancelled_owned()).map(Ok).boxed()))
    }

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        Role::Gateway.require(&request)?;
        let (request, handing_back) = (request.into_inner(), self.handing_back.clone());
        if request.runs_alone {
            tracing::warn!(tokens = request.prompt.len(), "running a request alone, since workers have ended under it");
        }
        let replies = self.host.generate(request).await?.take_until(handing_back.clone().cancelled_owned());
        let refusal =
            async move { handing_back.is_cancelled().then(|| Err(Status::unavailable("the worker is ending"))) };
        Ok(Response::new(replies.chain(stream::once(refusal).filter_map(std::future::ready)).boxed()))
    }
}
