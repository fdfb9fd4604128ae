//! One request's whole life as a stream: prepare, wait, generate. Dropping the stream frees the
//! request's place in the queue, and its KV in the worker.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use futures::{Stream, StreamExt};
use rouse_api::rpc::worker_client::WorkerClient;
use rouse_api::rpc::{Finish, GenerateRequest, GeneratedToken};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::{Code, Status};

use crate::error::ApiError;
use crate::output::{Delta, Output};
use crate::queue::{Queues, Ticket};
use crate::request::{Api, Body};
use crate::{State, blocking};

/// Workers that may be lost under one request. It could be the request that brings them down.
const MAX_LOST_WORKERS: usize = 3;
/// After a worker has refused, the longest pause before the next try. A new catalogue ends it at once.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Ends after the delta that has an `end`, or after an error.
pub fn generate(
    state: Arc<State>,
    ticket: Ticket,
    api: Api,
    body: Body,
) -> impl Stream<Item = Result<Delta, ApiError>> {
    try_stream! {
        let description = ticket.description().await?;
        let frontend = state.frontends.get(&ticket.model, &description).await?;
        let (revision, context, shared) = (description.revision.clone(), description.max_context, state.clone());
        let job = blocking(move || body.prepare(api, &description, frontend, &shared.schemas)).await?;
        let mut output = Output::new(&job);
        let room = job.request.max_tokens.min(context) as usize + 1;
        let (reader, mut tokens) = read_ahead(tokens(state.queues.clone(), ticket, revision, job.request), room);
        loop {
            let token = tokens.recv().await.ok_or_else(|| ApiError::internal("generating broke off"))?;
            let delta = output.push(&token?)?;
            if delta.end.is_some() {
                // After a stop string, the worker must not go on until the client has read the end.
                drop(reader);
                yield delta;
                break;
            }
            yield delta;
        }
    }
}

/// Reads a stream in a task that ends when it is dropped. With `room` for a whole reply, a client that
/// stops reading holds neither its place nor the connection that all requests to a worker share.
fn read_ahead<T: Send + 'static>(
    stream: impl Stream<Item = T> + Send + 'static,
    room: usize,
) -> (JoinSet<()>, mpsc::Receiver<T>) {
    let (mut reader, (sender, receiver)) = (JoinSet::new(), mpsc::channel(room));
    reader.spawn(async move {
        let mut stream = std::pin::pin!(stream);
        while let Some(item) = stream.next().await {
            sender.send(item).await.ok();
        }
    });
    (reader, receiver)
}

/// A status that stands for a broken connection has that fault as its source.
fn is_from_worker(status: &Status) -> bool {
    std::error::Error::source(status).is_none()
}

/// The errors that another try would only repeat.
fn verdict(status: &Status) -> Option<ApiError> {
    match status.code() {
        Code::InvalidArgument => Some(ApiError::bad_request("invalid_value", status.message())),
        Code::Internal if is_from_worker(status) => Some(ApiError::internal(status.message())),
        _ => None,
    }
}

/// The request's tokens, each exactly once. If a worker is lost, another goes on after the last one.
fn tokens(
    queues: Arc<Queues>,
    mut ticket: Ticket,
    revision: String,
    mut request: GenerateRequest,
) -> impl Stream<Item = Result<GeneratedToken, ApiError>> {
    try_stream! {
        let mut lost = BTreeSet::new();
        loop {
            let route = ticket.route(&revision).await?;
            let mut catalogue = queues.catalogue_changes();
            request.placement = route.placement;
            let status = match WorkerClient::new(queues.channel(&route.address)?).generate(request.clone()).await {
                Ok(response) => {
                    let mut replies = response.into_inner();
                    let status = loop {
                        match replies.message().await {
                            Ok(Some(token)) => {
                                let is_last = token.finish() != Finish::None;
                                request.generated.push(token.token);
                                yield token;
                                if is_last {
                                    return;
                                }
                            }
                            Ok(None) => break Status::unavailable("the stream ended early"),
                            Err(status) => break status,
                        }
                    };
                    lost.insert(route.placement);
                    ticket.restart_deadline();
                    status
                }
                Err(status) => status,
            };
            verdict(&status).map_or(Ok(()), Err)?;
            // A worker can also end before it answers, while it compiles the grammar.
            lost.extend((!is_from_worker(&status)).then_some(route.placement));
            if lost.len() >= MAX_LOST_WORKERS {
                Err(ApiError::unavailable(&ticket.model, format!("{MAX_LOST_WORKERS} workers ended under this request; see the server's log")))?;
            }
            tracing::debug!(model = ticket.model, cause = status.message(), "queueing a request again");
            tokio::time::timeout(RETRY_PAUSE, catalogue.changed()).await.ok();
        }
    }
}
