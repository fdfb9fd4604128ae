//! The operator's probe. It is answered on the task that does the work, so it fails if that hangs.

use std::convert::Infallible;
use std::time::Duration;

use http_body_util::Full;
use hyper::Response;
use hyper::body::Bytes;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Never ends.
pub async fn serve(listener: TcpListener) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(TIMEOUT / 50).await;
            continue;
        };
        let answer = service_fn(async |_| Ok::<_, Infallible>(Response::new(Full::<Bytes>::from("ok\n"))));
        tokio::spawn(tokio::time::timeout(TIMEOUT, Builder::new().serve_connection(TokioIo::new(stream), answer)));
    }
}
