//! The HTTP server: who may ask, and which handler takes which path.

mod arrival;
mod complete;
mod connections;
mod control;
mod embed;
mod info;
mod page;
mod routes;
mod shards;
mod tls;
mod tokenize;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{
    ALLOW, AUTHORIZATION, CONNECTION, CONTENT_TYPE, HOST, HeaderValue, ORIGIN, RETRY_AFTER, WWW_AUTHENTICATE,
};
use hyper::{Method, Request, StatusCode, Version};
use rouse_api::keys::{Key, Keys};
use rouse_api::rpc::Tier;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::agent::Turn;
use crate::error::ApiError;
use crate::protocol::Protocol;
use crate::request::Api;
use crate::telemetry::Record;
use crate::{State, new_id};
use routes::{OPENAPI, Route, split_endpoint};
pub use shards::Shards;
pub use tls::{Certificate, CertificateError};

const MAX_REQUEST_ID_BYTES: usize = 128;

type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

/// How clients reach the API.
#[derive(Default)]
pub struct Front {
    pub certificate: Option<watch::Receiver<Certificate>>,
    pub keys: Option<watch::Receiver<Keys>>,
    /// `NAME.DOMAIN` is then the endpoint of that model. In lower case.
    pub domain: Option<String>,
    /// After the signal to stop, connections are taken for this long, while load balancers hear of it.
    pub linger: Duration,
}

/// What one port serves.
struct Site {
    state: Arc<State>,
    keys: Option<watch::Receiver<Keys>>,
    domain: Option<String>,
    has_api: bool,
    has_admin: bool,
    is_stopping: watch::Receiver<bool>,
}

pub async fn serve(
    state: Arc<State>,
    listener: TcpListener,
    admin: Option<TcpListener>,
    front: Front,
    shards: &Shards,
    stop: impl Future<Output = ()>,
) {
    let (Front { certificate, keys, domain, linger }, (stopping, is_stopping)) = (front, watch::channel(false));
    let site = Site { state, keys, domain, has_api: true, has_admin: admin.is_none(), is_stopping };
    let mut tasks = JoinSet::new();
    if let Some(admin) = admin {
        let (state, keys, is_stopping) = (site.state.clone(), site.keys.clone(), site.is_stopping.clone());
        let site = Site { state, keys, domain: None, has_api: false, has_admin: true, is_stopping };
        // It keeps off the shards, so that probes are answered however busy those are.
        tasks.spawn(async {
            connections::accept(Arc::new(site), admin, None, &Shards::default(), std::future::pending()).await
        });
    }
    tokio::pin!(stop);
    tokio::select! { () = site.state.queues.first_catalogue() => {}, () = &mut stop => return }
    let lingered = async {
        stop.await;
        stopping.send_replace(true);
        tokio::time::sleep(linger).await;
    };
    connections::accept(Arc::new(site), listener, certificate, shards, lingered).await;
}

impl Site {
    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response {
        let given = request.headers().get("x-request-id").and_then(|id| id.to_str().ok());
        let id =
            given.filter(|id| (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())).map_or_else(|| new_id(""), str::to_owned);
        let version = request.version();
        // Clients escape the slash in a name such as `org/model`.
        let path = request.uri().path().trim_end_matches('/').replace("%2F", "/").replace("%2f", "/");
        let found = Route::find(split_endpoint(&path).1).filter(|(route, _)| self.serves(*route));
        let protocol = found.map(|(route, _)| route.protocol()).unwrap_or_default();
        // A completion takes it along, to its last token.
        let is_recorded = request.method() == Method::POST;
        let mut record = is_recorded.then(|| Record::new(self.state.clone(), &id, request.headers()));
        let outcome = self.route(request, &path, found, &mut record).await;
        record.into_iter().for_each(|mut it| it.outcome = outcome.as_ref().map_or_else(|error| error.code, |_| "ok"));
        let mut response = outcome.unwrap_or_else(|error| error_response(&error, protocol));
        let headers = response.headers_mut();
        let id = HeaderValue::try_from(id).expect("the id is hex digits, or came from a header");
        if protocol == Protocol::Anthropic {
            headers.insert("request-id", id.clone());
        }
        headers.insert("x-request-id", id);
        // A client that learns of it here cannot send its next request just as the connection is closed.
        if *self.is_stopping.borrow() && version < Version::HTTP_2 {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    fn serves(&self, route: Route) -> bool {
        (self.has_api || !route.is_api()) && (self.has_admin || !route.is_admin())
    }

    /// Without keys, all share the default one.
    fn key(&self, request: &Request<Incoming>) -> Result<Arc<Key>, ApiError> {
        let Some(keys) = &self.keys else { return refuse_forms(request).map(|()| Arc::default()) };
        let header = |name: &str| request.headers().get(name)?.to_str().ok();
        let bearer = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let key = bearer.or_else(|| header("x-api-key")).map(str::trim);
        key.and_then(|key| keys.borrow().find(key).cloned()).ok_or_else(|| {
            let message = match key {
                Some(_) => "the API key is not known here; check it, or have one made with `rouse keys create`",
                None => "the request has no API key; send one in the header `Authorization: Bearer KEY` or `x-api-key`",
            };
            ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
        })
    }

    /// The name of the model whose own host the request is for.
    fn host_model(&self, request: &Request<Incoming>, key: &Key) -> Result<Option<String>, ApiError> {
        let host = request.uri().host().or_else(|| request.headers().get(HOST)?.to_str().ok()?.split(':').next());
        let host = host.unwrap_or_default().trim_end_matches('.').to_ascii_lowercase();
        let label = self.domain.as_ref().and_then(|domain| host.strip_suffix(domain)?.strip_suffix('.'));
        label.map(|label| self.state.queues.name_at_host(label, key)).transpose()
    }

    /// `found` is the route of `path`, if this port has it.
    async fn route(
        &self,
        request: Request<Incoming>,
        path: &str,
        found: Option<(Route, &str)>,
        record: &mut Option<Box<Record>>,
    ) -> Result<Response, ApiError> {
        let state = &self.state;
        // Anybody who reaches the admin port may read there.
        let is_open = match found {
            Some((route, _)) => route.is_public() || !self.has_api && route.method() == Method::GET,
            None => !self.has_api,
        };
        let key = if is_open { Arc::default() } else { self.key(&request)? };
        record.iter_mut().for_each(|record| record.key = Some(key.clone()));
        let endpoint = match split_endpoint(path).0 {
            Some(name) => Some(name.to_owned()),
            None if is_open => None,
            None => self.host_model(&request, &key)?,
        };
        let (route, name) = found.ok_or_else(|| {
            let usual = if self.has_api { "/v1/chat/completions" } else { "/ui, /status or /metrics" };
            let message = format!("there is no route {path:.200}; use {usual}, or see /openapi.json");
            ApiError::new(StatusCode::NOT_FOUND, "route_not_found", message)
        })?;
        if route.is_admin() && key.models.is_some() {
            let message = format!("{path:.200} is for those who run all models; use a key without `models`");
            return Err(ApiError::new(StatusCode::FORBIDDEN, "permission_denied", message));
        }
        match (route.method(), request.method()) {
            (Method::GET, &Method::GET | &Method::HEAD) | (Method::POST, &Method::POST) => {}
            (Method::GET, _) => return Err(ApiError::wrong_method(path, "GET")),
            _ => return Err(ApiError::wrong_method(path, "POST")),
        }
        let reply = match route {
            Route::Answer(_, protocol) | Route::Count(protocol) => {
                let arrival = Box::pin(arrival::receive(state, key, endpoint, protocol, request.into_body())).await?;
                return match route {
                    Route::Answer(Api::Embedding, _) => Box::pin(embed::embed(state.clone(), arrival, record)).await,
                    Route::Answer(api, _) => complete::complete(state.clone(), api, arrival, record).await,
                    _ => Box::pin(tokenize::tokenize(state.clone(), arrival)).await,
                };
            }
            Route::Ready if *self.is_stopping.borrow() || !state.queues.has_catalogue() => {
                let message = "this gateway is stopping, or has not reached the pool yet; use another";
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", message));
            }
            Route::Health | Route::Ready => json!({"status": "ok"}),
            Route::Description => return Ok(response("application/json", Full::from(OPENAPI))),
            Route::Page => return Ok(page::page()),
            Route::Metrics => {
                let spending = Box::pin(state.meter.spending()).await;
                let text = state.metrics.render(&state.queues, state.admission.bytes(), &spending);
                let text = text.map_err(ApiError::internal)?;
                return Ok(response("application/openmetrics-text; version=1.0.0; charset=utf-8", Full::from(text)));
            }
            Route::Status => info::status(state),
            Route::Savings => Box::pin(info::savings(state)).await?,
            Route::Wake => Box::pin(control::wake(state, key, name)).await?,
            Route::Park => Box::pin(control::park(state, key, name)).await?,
            Route::Models => {
                let only = endpoint.map(|name| state.queues.find(&name, &key)).transpose()?;
                info::models(state, &only.map_or_else(|| state.queues.all(&key), |it| vec![it]))
            }
            Route::Model => info::model(state, &state.queues.find(name, &key)?, name),
            Route::Capture => Box::pin(state.captures.show(&key, name)).await?,
        };
        Ok(json_response(&reply))
    }
}

/// Any web page can have a browser send a form to loopback. To send JSON it would need our consent.
fn refuse_forms(request: &Request<Incoming>) -> Result<(), ApiError> {
    let headers = request.headers();
    let is_json = headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/json"));
    if request.method() == Method::POST && headers.contains_key(ORIGIN) && !is_json {
        let message = "a server without keys takes no forms from web pages; send `Content-Type: application/json`";
        return Err(ApiError::new(StatusCode::FORBIDDEN, "permission_denied", message));
    }
    Ok(())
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

/// With the headers that say who has answered, from which tier, and where the time went.
fn explained(
    outcome: Result<Response, ApiError>,
    protocol: Protocol,
    turn: &Turn,
    tier: Tier,
    timing: String,
) -> Response {
    let mut response = outcome.unwrap_or_else(|error| error_response(&error, protocol));
    let headers = response.headers_mut();
    headers.insert("x-rouse-model", turn.author().try_into().expect("a name is plain text"));
    headers.insert("x-rouse-tier", HeaderValue::from_static(tier.label()));
    headers.insert("server-timing", timing.try_into().expect("it is letters and digits"));
    response
}

fn error_response(error: &ApiError, protocol: Protocol) -> Response {
    let mut response = json_response(&protocol.error(error));
    *response.status_mut() = error.status;
    if error.status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if let Some(method) = error.allowed_method {
        response.headers_mut().insert(ALLOW, HeaderValue::from_static(method));
    }
    if let Some(seconds) = error.retry_after {
        response.headers_mut().insert(RETRY_AFTER, seconds.into());
    }
    response
}
