//! Takes connections, with or without TLS, and lets them finish when the server stops.

use std::sync::Arc;
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Certificate, Site};

/// Also how long an idle connection is kept. It is above the 60 s of common load balancers, so that
/// they close first and never send a request into a closing connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Accepting fails when descriptors run out, and only time mends that.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: 37\r\n\r\nThis port speaks TLS; use https://.\r\n";

pub async fn accept(
    site: Arc<Site>,
    listener: TcpListener,
    certificate: Option<watch::Receiver<Certificate>>,
    stop: impl Future<Output = ()>,
) {
    let graceful = GracefulShutdown::new();
    tokio::pin!(stop);
    loop {
        let accepted = tokio::select! { accepted = listener.accept() => accepted, () = &mut stop => break };
        match accepted {
            Ok((stream, _)) => {
                stream.set_nodelay(true).ok();
                let (site, watcher) = (site.clone(), graceful.watcher());
                match certificate.as_ref().map(|latest| latest.borrow().clone()) {
                    Some(certificate) => tokio::spawn(serve_tls(site, stream, certificate, watcher)),
                    None => tokio::spawn(serve(site, stream, watcher)),
                };
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    graceful.shutdown().await;
}

async fn serve_tls(site: Arc<Site>, mut stream: TcpStream, certificate: Certificate, watcher: Watcher) {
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
    if let Ok(Some(stream)) = timeout(HANDSHAKE_TIMEOUT, handshake).await {
        serve(site, stream, watcher).await;
    }
}

async fn serve(site: Arc<Site>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, watcher: Watcher) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let service = service_fn(move |request| site.clone().handle(request));
    watcher.watch(builder.serve_connection(TokioIo::new(stream), service)).await.ok();
}
