//! Generated replies over HTTP, as one JSON body or as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{BoxStream, select_all};
use futures::{StreamExt, TryStreamExt};
use http_body_util::{Full, StreamBody};
use hyper::body::Frame;
use hyper::header::{CACHE_CONTROL, HeaderValue};
use serde::Deserialize;
use tokio::time::{Instant, timeout, timeout_at};

use super::arrival::Arrival;
use super::{Response, explained, response};
use crate::State;
use crate::agent::Turn;
use crate::error::ApiError;
use crate::output::Delta;
use crate::protocol::Protocol;
use crate::reply::{self, Form, Reply};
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
    let (protocol, echo) = (body.protocol, std::mem::take(&mut body.echo));
    if !echo.is_empty() {
        pass.hold_body(echo.len())?;
    }

    let mut record = record.take().ok_or_else(|| ApiError::internal("the request has been lost"))?;
    let (timing, tier, is_single) = (record.timing.clone(), model.tier(), api == Api::Chat && count == 1);
    let turn = Turn::begin(state, &record.id, pass.key.clone(), &model, &body, is_single, timing.clone());
    record.begin(api, turn.clone(), tier);
    let reply: Box<dyn Reply> = match protocol {
        Protocol::OpenAi => Box::new(reply::Chat::new(form, turn.clone(), shown_name, count, with_usage)),
        Protocol::Responses => Box::new(reply::Response::new(turn.clone(), shown_name, echo)),
        Protocol::Anthropic => Box::new(reply::Message::new(turn.clone(), shown_name)),
    };
    let order = Order::new(api, pass, content, body, &model);
    let answer = |(index, order)| turn.answer(&model, order, index).map_ok(move |delta| (index, delta));
    let choices: Vec<_> = std::iter::repeat_n(order, count).enumerate().map(answer).collect();
    drop(model);
    let deltas = select_all(choices).inspect(move |item| record.observe(item.as_ref().map(|(_, delta)| delta))).boxed();
    let outcome = if streams { stream(deltas, reply, timing.clone()).await } else { collect(deltas, reply).await };
    Ok(explained(outcome, protocol, &turn, tier, timing.header(!streams)))
}

async fn collect(mut deltas: Deltas, mut reply: Box<dyn Reply>) -> Result<Response, ApiError> {
    while let Some((index, delta)) = deltas.try_next().await? {
        reply.add(index, delta);
    }
    Ok(response("application/json", Full::from(reply.whole())))
}

/// Headers wait for the first token, so that an early error still has its own status.
async fn stream(mut deltas: Deltas, mut reply: Box<dyn Reply>, timing: Timing) -> Result<Response, ApiError> {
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
                    let events = reply.stream(index, delta);
                    if !events.is_empty() {
                        last_sent = Instant::now();
                        yield Bytes::from(events);
                    }
                }
                Ok(end) => break yield reply.close(end.as_ref().err()).into(),
                Err(_) => {
                    last_sent = Instant::now();
                    yield Bytes::from_static(b": waiting\n\n");
                }
            }
            next = timeout_at(last_sent + KEEP_ALIVE, deltas.try_next()).await;
        }
    };
    let mut response = response("text/event-stream", StreamBody::new(events.map(|bytes| Ok(Frame::data(bytes)))));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // Or nginx would hold the events back.
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(response)
}
