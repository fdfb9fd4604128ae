//! Chat and text completions over HTTP, as one JSON body or as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{BoxStream, select_all};
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, LengthLimitError, Limited, StreamBody};
use hyper::StatusCode;
use hyper::body::{Frame, Incoming};
use hyper::header::{CACHE_CONTROL, HeaderValue};
use rouse_api::rpc::ModelEntry;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Response, error_response, json_response, response};
use crate::error::ApiError;
use crate::generation::generate;
use crate::metrics::Record;
use crate::output::Delta;
use crate::reply::{Form, Reply};
use crate::request::{Api, Body, Order};
use crate::timing::Timing;
use crate::{State, blocking};

/// About two million tokens of text. Beyond it: 413.
const MAX_BODY_BYTES: usize = 8 << 20;
/// A body up to this size is parsed in less time than it takes to hand it to another thread and back.
const MAX_INLINE_BYTES: usize = 16 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// A stream that has been silent this long sends a comment, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Each with the index of its choice.
type Deltas = BoxStream<'static, Result<(usize, Delta), ApiError>>;

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// `endpoint` is the model that the path or the host names, if either does.
pub async fn complete(
    state: Arc<State>,
    api: Api,
    endpoint: Option<String>,
    tenant: String,
    incoming: Incoming,
    id: &str,
) -> Result<Response, ApiError> {
    let content = read(incoming).await?;
    let mut body = parse(content.clone()).await?;
    let conversation = body.conversation(&tenant);
    let (model, shown_name) = choose_model(&state, endpoint, body.take("model")?, &conversation)?;
    let streams = body.take("stream")? == Some(true);
    let with_usage =
        body.take::<StreamOptions>("stream_options")?.is_some_and(|options| options.include_usage == Some(true));

    let chat = if body.modernise()? { Form::Functions } else { Form::Chat };
    let (count, order) = (body.choices()?, Order::new(api, tenant, content, body));
    let reply = Reply::new(if api == Api::Chat { chat } else { Form::Completion }, id, shown_name, count);

    let mut record = Record::new(state.clone(), &model.name, model.tier());
    let tickets: Vec<_> = (0..count).map(|_| state.queues.ticket(&model)).collect();
    let timing = tickets[0].timing.clone();
    let choices =
        tickets.into_iter().zip(std::iter::repeat_n(order, count)).enumerate().map(|(index, (ticket, order))| {
            generate(state.clone(), ticket, order, index).map_ok(move |delta| (index, delta)).boxed()
        });
    let deltas = select_all(choices).inspect(move |item| record.observe(item.as_ref().map(|(_, delta)| delta))).boxed();
    let outcome =
        if streams { stream(deltas, reply, with_usage, timing.clone()).await } else { collect(deltas, reply).await };
    let mut response = outcome.unwrap_or_else(|error| error_response(&error));
    response.headers_mut().insert("x-rouse-model", model.name.as_str().try_into().expect("a name is plain text"));
    response.headers_mut().insert("x-rouse-tier", HeaderValue::from_static(model.tier().label()));
    response.headers_mut().insert("server-timing", timing.header().try_into().expect("it is letters and digits"));
    Ok(response)
}

pub async fn parse(content: Bytes) -> Result<Body, ApiError> {
    if content.len() <= MAX_INLINE_BYTES {
        Body::parse(&content)
    } else {
        blocking(move || Body::parse(&content)).await
    }
}

pub async fn read(incoming: Incoming) -> Result<Bytes, ApiError> {
    match timeout(BODY_TIMEOUT, Limited::new(incoming, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "body_too_large",
            format!("the body has more than {MAX_BODY_BYTES} bytes; shorten the request"),
        )),
        Ok(Err(error)) => {
            Err(ApiError::bad_request("invalid_json", format!("the body broke off: {error}; send it again")))
        }
        Err(_) => Err(ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            "body_timeout",
            format!("the body took more than {BODY_TIMEOUT:?} to arrive; send it again"),
        )),
    }
}

/// The model, and the name that the reply gives it. On a model's own endpoint the path decides, since
/// many clients must put something in `model`; only the name of another model is refused.
pub fn choose_model(
    state: &State,
    endpoint: Option<String>,
    named: Option<String>,
    conversation: &blake3::Hash,
) -> Result<(ModelEntry, String), ApiError> {
    let find = |name: &str| state.queues.find_for(name, conversation);
    let Some(endpoint) = endpoint else {
        let name = named
            .ok_or_else(|| ApiError::invalid("model", "is missing; name one of the models that /v1/models lists"))?;
        return Ok((find(&name)?, name));
    };
    let model = find(&endpoint)?;
    match named {
        Some(name) if name == model.name || model.aliases.iter().any(|alias| alias.name == name) => Ok((model, name)),
        Some(name) if find(&name).is_ok() => Err(ApiError::invalid(
            "model",
            format!("is `{name}`, but this is the endpoint of `{}`; leave it out, or use /v1", model.name),
        )),
        _ => Ok((model.clone(), model.name)),
    }
}

async fn collect(mut deltas: Deltas, mut reply: Reply) -> Result<Response, ApiError> {
    while let Some((index, delta)) = deltas.try_next().await? {
        reply.add(index, delta);
    }
    Ok(json_response(&reply.whole()))
}

fn event(value: &Value) -> Bytes {
    format!("data: {value}\n\n").into()
}

/// Headers wait for the first token, so that an early error still has its own status.
async fn stream(mut deltas: Deltas, mut reply: Reply, with_usage: bool, timing: Timing) -> Result<Response, ApiError> {
    let mut next = timeout(KEEP_ALIVE, deltas.try_next()).await;
    if let Ok(Err(error)) = next {
        return Err(error);
    }
    // Headers that leave before the first token cannot explain the wait, so a comment does.
    let mut untold = next.is_err().then_some(timing);
    let events = async_stream::stream! {
        // Tokens that are held back send nothing.
        let mut last_sent = Instant::now();
        loop {
            if let Some(timing) = untold.take_if(|_| next.is_ok()) {
                yield format!(": server-timing: {}\n\n", timing.header()).into();
            }
            match next {
                Ok(Ok(Some((index, delta)))) => {
                    reply.add(index, delta);
                    if let Some(chunk) = reply.chunk(index) {
                        last_sent = Instant::now();
                        yield event(&chunk);
                    }
                }
                Ok(Ok(None)) if with_usage => break yield event(&reply.usage_chunk()),
                Ok(Ok(None)) => break,
                Ok(Err(error)) => break yield event(&error.body()),
                Err(_) => {
                    last_sent = Instant::now();
                    yield Bytes::from_static(b": waiting\n\n");
                }
            }
            next = timeout_at(last_sent + KEEP_ALIVE, deltas.try_next()).await;
        }
        yield Bytes::from_static(b"data: [DONE]\n\n");
    };
    let mut response = response("text/event-stream", StreamBody::new(events.map(|bytes| Ok(Frame::data(bytes)))));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // Or nginx would hold the events back.
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(response)
}
