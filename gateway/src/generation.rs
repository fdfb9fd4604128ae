//! One request's whole life as a stream: prepare, wait, generate. Dropping the stream frees the
//! request's place in the queue, and its KV in the worker.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_stream::try_stream;
use futures::{Stream, StreamExt};
use rouse_api::rpc::worker_client::WorkerClient;
use rouse_api::rpc::{Description, Finish, GenerateRequest, GeneratedToken, Sampling};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::{Code, Status};

use crate::State;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::output::{Delta, Output, Step};
use crate::queue::{Queues, Ticket};
use crate::request::Order;
use crate::timing::Stage;

/// Workers that may be lost under one request. It could be the request that brings them down.
const MAX_LOST_WORKERS: usize = 3;
/// After a worker has refused, the longest pause before the next try. A new catalogue ends it at once.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Requests whose prompts begin with the same tokens, up to this many, prefer the same replica.
const AFFINITY_TOKENS: usize = 256;

/// Waits until the pool has read the model's files, and has supplied its tokenizer.
pub async fn frontend_for(state: &State, ticket: &Ticket) -> Result<(Description, Arc<Frontend>), ApiError> {
    loop {
        let description = ticket.description().await?;
        match state.frontends.get(&ticket.model, &description).await? {
            Some(frontend) => return Ok((description, frontend)),
            None => ticket.await_pool(RETRY_PAUSE).await?,
        }
    }
}

/// Ends after the delta that has an `end`, or after an error.
pub fn generate(
    state: Arc<State>,
    mut ticket: Ticket,
    order: Arc<Order>,
    choice: usize,
) -> impl Stream<Item = Result<Delta, ApiError>> {
    try_stream! {
        // Only until the first token can the model's files change under it.
        let mut order = Some(order);
        'prepare: loop {
            let began = Instant::now();
            let (description, frontend) = frontend_for(&state, &ticket).await?;
            let (revision, context) = (description.revision.clone(), description.max_context);
            let order_now = order.as_ref().ok_or_else(|| ApiError::internal("the request has been lost"))?;
            let mut job = order_now.job(&state, description, frontend, choice).await?;
            let entry = state.queues.find(&ticket.model).unwrap_or_default();
            (job.request.speculates, job.request.max_prefill_chunk) = (entry.speculates, entry.max_prefill_chunk);
            ticket.timing.add(Stage::Prepare, began.elapsed());
            let (mut output, costs) = (Output::new(&job), state.metrics.grammar_costs(&ticket.model));
            let room = job.request.max_tokens.min(context) as usize + 1;
            let (another_ticket, mut request) = (ticket.issuer(), job.request);
            let start = |ticket, request| read_ahead(tokens(state.queues.clone(), ticket, revision.clone(), request), room);
            let (mut reader, mut tokens) = start(ticket, request.clone());
            loop {
                let token = match tokens.recv().await.ok_or_else(|| ApiError::internal("generating broke off"))?? {
                    Progress::Token(token) => token,
                    Progress::Outdated(returned) => {
                        ticket = returned;
                        continue 'prepare;
                    }
                };
                order = None;
                token.grammar_cost.into_iter().for_each(&costs);
                request.generated.push(token.token);
                let delta = match output.push(&token)? {
                    Step::Delta(delta) => delta,
                    Step::Again { kept, attempt } => {
                        drop(reader);
                        request.generated.truncate(kept);
                        request.sampling.iter_mut().for_each(|sampling| vary(sampling, attempt));
                        (reader, tokens) = start(another_ticket(), request.clone());
                        continue;
                    }
                };
                if delta.end.is_some() {
                    // After a stop string, the worker must not go on until the client has read the end.
                    drop(reader);
                    yield delta;
                    return;
                }
                yield delta;
            }
        }
    }
}

/// Other draws, from a wider choice each time. A greedy request would otherwise only repeat itself.
fn vary(sampling: &mut Sampling, attempt: u32) {
    sampling.seed = sampling.seed.rotate_left(17) ^ u64::from(attempt) << 40;
    sampling.temperature = sampling.temperature.max(0.35 * attempt as f32);
    (sampling.top_k, sampling.top_p, sampling.min_p) = (0, 1.0, 0.0);
}

enum Progress {
    Token(GeneratedToken),
    /// The model's files changed before the first token, so the request must be prepared for the new ones.
    Outdated(Ticket),
}

fn affinity(request: &GenerateRequest) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&request.tenant, &request.prompt[..request.prompt.len().min(AFFINITY_TOKENS)]).hash(&mut hasher);
    hasher.finish()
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

/// A request that never came to a worker cannot have brought it down.
fn is_unreached(status: &Status) -> bool {
    let mut causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    causes.any(|cause| cause.is::<tonic::ConnectError>())
}

/// The errors that another try would only repeat.
fn verdict(status: &Status, ticket: &Ticket) -> Option<ApiError> {
    match status.code() {
        Code::InvalidArgument => Some(ApiError::bad_request("invalid_value", status.message())),
        Code::ResourceExhausted if is_from_worker(status) => Some(ApiError::schemas_busy(status.message())),
        Code::Internal if is_from_worker(status) => Some(ApiError::internal(status.message())),
        Code::DeadlineExceeded if is_from_worker(status) => Some(ticket.timed_out(status.message())),
        _ => None,
    }
}

/// The request's tokens, each exactly once. If a worker is lost, another goes on after the last one.
fn tokens(
    queues: Arc<Queues>,
    mut ticket: Ticket,
    revision: String,
    mut request: GenerateRequest,
) -> impl Stream<Item = Result<Progress, ApiError>> {
    try_stream! {
        let mut lost = BTreeSet::new();
        request.max_wait_ms = (ticket.max_wait.as_millis() as u64).max(1);
        while let Some(route) = ticket.route(&revision, affinity(&request)).await? {
            let (mut catalogue, sent, had) = (queues.catalogue_changes(), Instant::now(), request.generated.len());
            (request.placement, request.waited_ms) = (route.placement, ticket.waited().as_millis() as u64);
            let status = match WorkerClient::new(queues.channel(&route.address)?).generate(request.clone()).await {
                Ok(response) => {
                    let mut replies = response.into_inner();
                    loop {
                        match replies.message().await {
                            Ok(Some(token)) => {
                                if request.generated.is_empty() {
                                    ticket.timing.add(Stage::Prefill, sent.elapsed());
                                }
                                let is_last = token.finish() != Finish::None;
                                request.generated.push(token.token);
                                yield Progress::Token(token);
                                if is_last {
                                    return;
                                }
                            }
                            Ok(None) => break Status::from_error("the stream ended early".into()),
                            Err(status) => break status,
                        }
                    }
                }
                Err(status) => status,
            };
            verdict(&status, &ticket).map_or(Ok(()), Err)?;
            if !is_from_worker(&status) {
                ticket.shun(route.placement);
                lost.extend((!is_unreached(&status)).then_some(route.placement));
            }
            if lost.len() >= MAX_LOST_WORKERS {
                Err(ApiError::unavailable(&ticket.model, format!("{MAX_LOST_WORKERS} workers ended under this request; see the server's log")))?;
            }
            tracing::debug!(model = ticket.model, cause = status.message(), "queueing a request again");
            tokio::time::timeout(RETRY_PAUSE, catalogue.changed()).await.ok();
            if request.generated.len() > had {
                ticket.restart_deadline();
            } else if had == 0 {
                ticket.timing.add(Stage::Queue, sent.elapsed());
            }
        }
        if !request.generated.is_empty() {
            Err(ApiError::unavailable(&ticket.model, "its files changed while the reply was interrupted; try again"))?;
        }
        yield Progress::Outdated(ticket);
    }
}
