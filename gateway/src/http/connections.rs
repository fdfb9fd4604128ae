//! Takes connections, with or without TLS, and lets them finish when the server stops.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Body;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rouse_api::peers::ACCEPT_PAUSE;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::{Certificate, Response, Shards, Site};
use crate::ahead::read_ahead;

/// For a request's headers, and the least that an idle connection is kept. It is above the 60 s of common load balancers,
/// so that they close first and never send a request into a closing connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Of one port. Further ones wait to be accepted.
const MAX_CONNECTIONS: u64 = 32_768;
/// Of the files that the process may open, clients leave it these, to reach the pool and templates, and workers from each shard.
const OWN_FILES: u64 = 2048;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// The parts of a streamed reply that are made before its client has taken them.
const FRAMES_AHEAD: usize = 16;
const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: 37\r\n\r\nThis port speaks TLS; use https://.\r\n";

pub async fn accept(
    site: Arc<Site>,
    listener: TcpListener,
    certificate: Option<watch::Receiver<Certificate>>,
    shards: &Shards,
    stop: impl Future<Output = ()>,
) {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let most = MAX_CONNECTIONS.min(files - OWN_FILES.min(files / 2));
    let (places, closing) = (Arc::new(Semaphore::new(most as usize)), watch::Sender::new(false));
    tokio::pin!(stop);
    loop {
        // A socket wakes the runtime that it is registered with, so it travels without one.
        let accept = async { listener.accept().await?.0.into_std() };
        let next = async { (places.clone().acquire_owned().await, accept.await) };
        match tokio::select! { next = next => next, () = &mut stop => break } {
            (place, Ok(stream)) => {
                let certificate = certificate.as_ref().map(|latest| latest.borrow().clone());
                shards.spawn(take(site.clone(), stream, certificate, closing.subscribe()).map(|()| drop(place)));
            }
            (_, Err(error)) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    closing.send_replace(true);
    closing.closed().await;
}

async fn take(
    site: Arc<Site>,
    stream: std::net::TcpStream,
    certificate: Option<Certificate>,
    closing: watch::Receiver<bool>,
) {
    stream.set_nodelay(true).ok();
    // Boxed, a plain connection takes no room for TLS.
    let connection = match (TcpStream::from_std(stream), certificate) {
        (Ok(stream), Some(certificate)) => serve_tls(site, stream, certificate, closing).boxed(),
        (Ok(stream), None) => serve(site, stream, closing).boxed(),
        (Err(error), _) => return tracing::warn!(%error, "cannot accept a connection"),
    };
    connection.await;
}

async fn serve_tls(site: Arc<Site>, mut stream: TcpStream, certificate: Certificate, closing: watch::Receiver<bool>) {
    let handshake = async {
        let mut first = [0];
        stream.peek(&mut first).await.ok()?;
        if first[0].is_ascii_uppercase() {
            stream.write_all(NOT_TLS).await.ok()?;
            stream.shutdown().await.ok()?;
            // Closing with the request unread would reset the connection, and lose the answer.
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok();
            return None;
        }
        certificate.0.accept(stream).await.inspect_err(|error| tracing::debug!(%error, "a handshake failed")).ok()
    };
    if let Ok(Some(stream)) = Box::pin(timeout(HANDSHAKE_TIMEOUT, handshake)).await {
        serve(site, stream, closing).await;
    }
}

/// Whether a connection has had a request of late. Each that is in flight holds a reference.
type Activity = Arc<AtomicBool>;

/// Ends after one to two [`IDLE_TIMEOUT`]s without a request.
async fn idle(activity: &Activity) {
    loop {
        sleep(IDLE_TIMEOUT).await;
        let is_busy = Arc::strong_count(activity) > 1;
        if !activity.swap(is_busy, Ordering::Relaxed) && !is_busy {
            return;
        }
    }
}

/// A streamed reply is in flight until it has ended, or its client has stopped reading.
fn in_flight(response: Response, activity: Option<Activity>) -> Response {
    if response.body().size_hint().exact().is_some() {
        return response;
    }
    response.map(|body| {
        let frames = BodyStream::new(body).inspect(move |_| {
            let _activity = &activity;
        });
        StreamBody::new(read_ahead(frames, FRAMES_AHEAD)).boxed_unsync()
    })
}

async fn serve(
    site: Arc<Site>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    mut closing: watch::Receiver<bool>,
) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
    builder.http2().max_header_list_size(MAX_HEADER_BYTES as u32);
    let activity = Activity::default();
    let weak = Arc::downgrade(&activity);
    let service = service_fn(move |request| {
        let (site, activity) = (site.clone(), weak.upgrade().inspect(|it| it.store(true, Ordering::Relaxed)));
        async move { Ok::<_, Infallible>(in_flight(site.handle(request).await, activity)) }
    });
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! { _ = &mut connection => return, _ = closing.changed() => {}, () = idle(&activity) => {} }
    connection.as_mut().graceful_shutdown();
    tokio::select! { _ = connection => {}, () = idle(&activity) => {} }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_idle_only_some_time_after_its_last_request_has_ended() {
        let activity = Activity::default();
        let request = activity.clone();
        assert!(timeout(10 * IDLE_TIMEOUT + HANDSHAKE_TIMEOUT, idle(&activity)).await.is_err());
        drop(request);
        assert!(timeout(IDLE_TIMEOUT + HANDSHAKE_TIMEOUT, idle(&activity)).await.is_err());
        assert!(timeout(IDLE_TIMEOUT + HANDSHAKE_TIMEOUT, idle(&activity)).await.is_ok());
    }
}
