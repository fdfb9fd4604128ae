//! The HTTP server: connections, and which handler takes which path.

mod complete;
mod info;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::GracefulShutdown;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::error::ApiError;
use crate::request::Api;
use crate::{State, new_id};

/// Also how long an idle connection is kept. It is above the 60 s of common load balancers, so that
/// they close first and never send a request into a closing connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// Accepting fails when descriptors run out, and only time mends that.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_REQUEST_ID_BYTES: usize = 128;

type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

pub async fn serve(state: Arc<State>, listener: TcpListener, stop: impl Future<Output = ()>) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let graceful = GracefulShutdown::new();
    tokio::pin!(stop);
    loop {
        let accepted = tokio::select! { accepted = listener.accept() => accepted, () = &mut stop => break };
        match accepted {
            Ok((stream, _)) => {
                stream.set_nodelay(true).ok();
                let state = state.clone();
                let service = service_fn(move |request| handle(state.clone(), request));
                tokio::spawn(graceful.watch(builder.serve_connection(TokioIo::new(stream), service).into_owned()));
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

async fn handle(state: Arc<State>, request: Request<Incoming>) -> Result<Response, Infallible> {
    let given = request.headers().get("x-request-id").and_then(|id| id.to_str().ok());
    let id =
        given.filter(|id| (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())).map_or_else(|| new_id(""), str::to_owned);
    let mut response = route(state, request, &id).await.unwrap_or_else(|error| error_response(&error));
    response.headers_mut().insert("x-request-id", id.try_into().expect("the id is hex digits, or came from a header"));
    Ok(response)
}

async fn route(state: Arc<State>, request: Request<Incoming>, id: &str) -> Result<Response, ApiError> {
    // Clients escape the slash in a name such as `org/model`.
    let full_path = request.uri().path().trim_end_matches('/').replace("%2F", "/").replace("%2f", "/");
    let (model, path) =
        match full_path.strip_prefix("/models/").and_then(|rest| Some(rest.split_at(rest.find("/v1/")?))) {
            Some((name, path)) => (Some(state.queues.find(name)?), path),
            None => (None, full_path.as_str()),
        };
    let api = match path {
        "/v1/chat/completions" => Some(Api::Chat),
        "/v1/completions" => Some(Api::Completion),
        _ => None,
    };
    let response = match (api, path) {
        (Some(api), _) if request.method() == Method::POST => {
            return complete::complete(state, api, model, request.into_body(), id).await;
        }
        (Some(_), _) => return Ok(wrong_method(path, "POST")),
        (_, "/health") => json_response(&json!({"status": "ok"})),
        (_, "/status") => json_response(&info::status(&state)),
        (_, "/metrics") => {
            let text = state.metrics.render(&state.queues).map_err(ApiError::internal)?;
            response("application/openmetrics-text; version=1.0.0; charset=utf-8", Full::from(text))
        }
        (_, "/v1/models") => json_response(&info::models(&state, model)),
        _ => match path.strip_prefix("/v1/models/") {
            Some(name) => json_response(&info::model(&state, &state.queues.find(name)?, name)),
            None => {
                let message = format!(
                    "there is no route {full_path:.200}; use /v1/chat/completions, /v1/completions or /v1/models"
                );
                return Err(ApiError::new(StatusCode::NOT_FOUND, "route_not_found", message));
            }
        },
    };
    Ok(if [Method::GET, Method::HEAD].contains(request.method()) { response } else { wrong_method(path, "GET") })
}

fn response(
    content_type: &'static str,
    body: impl hyper::body::Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn json_response(value: &Value) -> Response {
    response("application/json", Full::from(value.to_string()))
}

fn error_response(error: &ApiError) -> Response {
    let mut response = json_response(&error.body());
    *response.status_mut() = error.status;
    if let Some(seconds) = error.retry_after {
        response.headers_mut().insert(RETRY_AFTER, seconds.into());
    }
    response
}

fn wrong_method(path: &str, allowed: &'static str) -> Response {
    let mut response = error_response(&ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        format!("use {allowed} for {path}"),
    ));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
}
