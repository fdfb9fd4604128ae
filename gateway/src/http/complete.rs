//! Chat and text completions over HTTP, as one JSON body or as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{BoxStream, select_all};
use futures::{StreamExt, TryStreamExt};
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::header::{CACHE_CONTROL, HeaderValue};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use super::arrival::Arrival;
use super::{Response, explained, json_response, response};
use crate::State;
use crate::agent::Turn;
use crate::error::ApiError;
use crate::output::Delta;
use crate::reply::{Form, Reply};
use crate::request::{Api, Order};
use crate::telemetry::{Record, Timing};

/// A stream that has been silent this long sends a comment, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Each with the index of its choice.
type Deltas = BoxStream<'static, Result<(usize, Delta), ApiError>>;

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// Takes `record` once the request is under way.
pub async fn complete(
    state: Arc<State>,
    api: Api,
    arrival: Box<Arrival>,
    record: &mut Option<Box<Record>>,
) -> Result<Response, ApiError> {
    let Arrival { pass, content, mut body, model, shown_name } = *arrival;
    let streams = body.take("stream")? == Some(true);
    let with_usage =
        body.take::<StreamOptions>("stream_options")?.is_some_and(|options| options.include_usage == Some(true));

    let chat = if body.modernise()? { Form::Functions } else { Form::Chat };
    let (form, count) = (if api == Api::Chat { chat } else { Form::Completion }, body.choices()?);

    let mut record = record.take().ok_or_else(|| ApiError::internal("the request has been lost"))?;
    let (timing, tier, is_single) = (record.timing.clone(), model.tier(), api == Api::Chat && count == 1);
    let turn = Turn::begin(state, &record.id, pass.key.clone(), &model, &body, is_single, timing.clone());
    record.begin(api, turn.clone(), tier);
    let (reply, order) =
        (Reply::new(form, turn.clone(), shown_name, count), Order::new(api, pass, content, body, &model));
    let answer = |(index, order)| turn.answer(&model, order, index).map_ok(move |delta| (index, delta));
    let choices: Vec<_> = std::iter::repeat_n(order, count).enumerate().map(answer).collect();
    drop(model);
    let deltas = select_all(choices).inspect(move |item| record.observe(item.as_ref().map(|(_, delta)| delta))).boxed();
    let outcome =
        if streams { stream(deltas, reply, with_usage, timing.clone()).await } else { collect(deltas, reply).await };
    Ok(explained(outcome, &turn, tier, timing.header(!streams)))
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
                yield format!(": server-timing: {}\n\n", timing.header(false)).into();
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
