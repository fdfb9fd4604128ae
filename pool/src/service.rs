//! The pool's gRPC service for gateways.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::StreamExt;
use futures::stream::BoxStream;
use rouse_api::rpc::pool_server::{self, PoolServer};
use rouse_api::rpc::{Asset, AssetRequest, Catalogue, Demand};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::{Request, Response, Status, Streaming};

use crate::driver::Message;
use crate::machine::{Event, GatewayId};

struct Service {
    inbox: mpsc::Sender<Message>,
    catalogue: watch::Receiver<Arc<Catalogue>>,
    gateways_attached: AtomicU64,
}

pub async fn serve(listener: UnixListener, inbox: mpsc::Sender<Message>, catalogue: watch::Receiver<Arc<Catalogue>>) {
    let service = PoolServer::new(Service { inbox, catalogue, gateways_attached: AtomicU64::new(0) });
    let server = tonic::transport::Server::builder().add_service(service);
    if let Err(error) = server.serve_with_incoming(UnixListenerStream::new(listener)).await {
        tracing::error!(%error, "the pool has stopped taking gateways");
    }
}

#[tonic::async_trait]
impl pool_server::Pool for Service {
    type AttachStream = BoxStream<'static, Result<Catalogue, Status>>;

    async fn attach(&self, request: Request<Streaming<Demand>>) -> Result<Response<Self::AttachStream>, Status> {
        let gateway = GatewayId(self.gateways_attached.fetch_add(1, Ordering::Relaxed));
        let (mut demands, inbox) = (request.into_inner(), self.inbox.clone());
        // It ends with the gateway's stream.
        tokio::spawn(async move {
            while let Ok(Some(demand)) = demands.message().await {
                inbox.send(Message::Demand(gateway, demand)).await.ok();
            }
            inbox.send(Message::Event(Event::GatewayGone(gateway))).await.ok();
        });
        Ok(Response::new(WatchStream::new(self.catalogue.clone()).map(|catalogue| Ok((*catalogue).clone())).boxed()))
    }

    async fn get_asset(&self, request: Request<AssetRequest>) -> Result<Response<Asset>, Status> {
        let (reply, answer) = oneshot::channel();
        self.inbox.send(Message::Asset(request.into_inner().hash, reply)).await.ok();
        let content = answer.await.ok().flatten().ok_or_else(|| Status::not_found("the model's files have changed"))?;
        Ok(Response::new(Asset { content }))
    }
}
