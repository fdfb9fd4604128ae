//! The pool's gRPC service, for gateways and for workers that announce themselves.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use rouse_api::MAX_MESSAGE_BYTES;
use rouse_api::peers::{KEEP_ALIVE, Role};
use rouse_api::rpc::pool_server::{self, PoolServer};
use rouse_api::rpc::{
    AnnounceReply, Announcement, Asset, AssetRequest, Capture, CaptureReply, Catalogue, Demand, KeyUses, MeterReply,
    MeterReport, Savings, Spending, SpendingRequest,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::WatchStream;
use tonic::transport::server::Connected;
use tonic::{Request, Response, Status, Streaming};

use crate::Snapshot;
use crate::captures::Captures;
use crate::describe::Assets;
use crate::driver::Message;
use crate::machine::GatewayId;
use crate::tallies::Tallies;
use crate::usage::Books;

/// A worker whose announcement has been pushed out is found by its pod's status instead.
const MAX_ANNOUNCEMENTS: usize = 256;
const MAX_FIELD_BYTES: usize = 64;

/// The latest ones, oldest first.
pub type Announcements = watch::Sender<VecDeque<Announcement>>;

pub struct Service {
    pub inbox: mpsc::Sender<Message>,
    pub snapshots: watch::Receiver<Option<Arc<Snapshot>>>,
    pub assets: Arc<Assets>,
    pub announcements: Announcements,
    pub gateways_attached: AtomicU64,
    pub tallies: Tallies,
    pub books: Arc<Books>,
    pub captures: Captures,
}

impl Service {
    pub async fn serve<C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static>(
        self,
        connections: impl Stream<Item = std::io::Result<C>>,
    ) {
        let mut server = tonic::transport::Server::builder().http2_keepalive_interval(Some(KEEP_ALIVE));
        let service = PoolServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        if let Err(error) = server.add_service(service).serve_with_incoming(connections).await {
            tracing::error!(%error, "the pool has stopped taking gateways");
        }
    }
}

#[tonic::async_trait]
impl pool_server::Pool for Service {
    type AttachStream = BoxStream<'static, Result<Catalogue, Status>>;

    async fn attach(&self, request: Request<Streaming<Demand>>) -> Result<Response<Self::AttachStream>, Status> {
        Role::Gateway.require(&request)?;
        let gateway = GatewayId(self.gateways_attached.fetch_add(1, Ordering::Relaxed));
        let (mut demands, inbox) = (request.into_inner(), self.inbox.clone());
        // It ends with the gateway's stream.
        tokio::spawn(async move {
            while let Ok(Some(demand)) = demands.message().await {
                inbox.send(Message::Demand(gateway, Some(demand))).await.ok();
            }
            inbox.send(Message::Demand(gateway, None)).await.ok();
        });
        let catalogue = async |snapshot: Option<Arc<Snapshot>>| Some(Ok(snapshot?.catalogue.clone()));
        Ok(Response::new(WatchStream::new(self.snapshots.clone()).filter_map(catalogue).boxed()))
    }

    async fn get_asset(&self, request: Request<AssetRequest>) -> Result<Response<Asset>, Status> {
        Role::Gateway.require(&request)?;
        let content = self.assets.asset(&request.into_inner().hash);
        Ok(Response::new(Asset {
            content: content.ok_or_else(|| Status::not_found("the model's files have changed"))?,
        }))
    }

    async fn tally(&self, request: Request<KeyUses>) -> Result<Response<KeyUses>, Status> {
        Role::Gateway.require(&request)?;
        Ok(Response::new(self.tallies.exchange(request.into_inner(), Instant::now())))
    }

    async fn meter(&self, request: Request<MeterReport>) -> Result<Response<MeterReply>, Status> {
        Role::Gateway.require(&request)?;
        self.books.report(request.into_inner());
        Ok(Response::new(MeterReply {}))
    }

    async fn get_spending(&self, request: Request<SpendingRequest>) -> Result<Response<Spending>, Status> {
        Role::Gateway.require(&request)?;
        Ok(Response::new(self.books.spending()))
    }

    async fn get_savings(&self, request: Request<SpendingRequest>) -> Result<Response<Savings>, Status> {
        Role::Gateway.require(&request)?;
        Ok(Response::new(self.books.savings()))
    }

    async fn add_capture(&self, request: Request<Capture>) -> Result<Response<CaptureReply>, Status> {
        Role::Gateway.require(&request)?;
        self.captures.add(request.into_inner(), Instant::now());
        Ok(Response::new(CaptureReply {}))
    }

    async fn get_capture(&self, request: Request<Capture>) -> Result<Response<Capture>, Status> {
        Role::Gateway.require(&request)?;
        Ok(Response::new(self.captures.get(request.into_inner(), Instant::now())))
    }

    async fn announce(&self, request: Request<Announcement>) -> Result<Response<AnnounceReply>, Status> {
        Role::Worker.require(&request)?;
        let announcement = request.into_inner();
        if announcement.pod_uid.len().max(announcement.ip.len()) > MAX_FIELD_BYTES {
            return Err(Status::invalid_argument("that is no pod's UID and address"));
        }
        self.announcements.send_modify(|latest| {
            latest.drain(..latest.len().saturating_sub(MAX_ANNOUNCEMENTS - 1));
            latest.push_back(announcement);
        });
        Ok(Response::new(AnnounceReply {}))
    }
}
