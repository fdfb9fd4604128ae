//! A request's tokens, each exactly once. If a worker is lost, another goes on after the last one.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use futures::Stream;
use rouse_api::TRIAL_TOKENS;
use rouse_api::rpc::worker_client::WorkerClient;
use rouse_api::rpc::{Description, Finish, GenerateRequest, GeneratedToken};
use tonic::{Code, Status};

use crate::error::ApiError;
use crate::queue::{Queues, Ticket};
use crate::telemetry::Stage;

/// A request that has been on this many workers as they ended could be the cause, and runs alone.
const SUSPECT_AFTER: usize = 2;
/// It is failed once workers have ended this often while it did.
const FAILED_TRIALS: usize = 3;
/// Where workers keep ending for another cause, one of the suspects is alone whenever that happens. The others then give it
/// this head start, so that its next trial has a new worker's whole life.
const HEAD_START: Duration = Duration::from_millis(100);
/// After a worker has refused, the longest pause before the next try. A new catalogue ends it at once.
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Requests whose prompts begin with the same tokens, up to this many, prefer the same replica.
const AFFINITY_TOKENS: usize = 256;

pub enum Progress {
    /// With the placement that it is from.
    Token(GeneratedToken, u64),
    /// The model's files changed before the first token, so the request must be prepared for the new ones.
    Outdated(Ticket),
}

/// The ends of workers under a request, since it last got well on.
#[derive(Default)]
struct Suspicion {
    placements: BTreeSet<u64>,
    failed_trials: usize,
}

fn affinity(request: &GenerateRequest, adapter: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&request.tenant, adapter, &request.prompt[..request.prompt.len().min(AFFINITY_TOKENS)]).hash(&mut hasher);
    hasher.finish()
}

fn whole(GenerateRequest { tenant, prompt, grammar, .. }: &GenerateRequest, own: &GenerateRequest) -> GenerateRequest {
    GenerateRequest { tenant: tenant.clone(), prompt: prompt.clone(), grammar: grammar.clone(), ..own.clone() }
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
        Code::Internal | Code::PermissionDenied if is_from_worker(status) => Some(ApiError::internal(status.message())),
        Code::FailedPrecondition if is_from_worker(status) => {
            Some(ApiError::unavailable(&ticket.model, status.message()))
        }
        Code::DeadlineExceeded if is_from_worker(status) => Some(ticket.timed_out(status.message())),
        _ => None,
    }
}

/// `own` has the fields in which this attempt differs from `shared`: all but the tenant, the prompt and the grammar, of which
/// a request that waits thus holds no copy.
pub fn tokens(
    queues: Arc<Queues>,
    mut ticket: Ticket,
    revision: String,
    shared: Arc<GenerateRequest>,
    mut own: GenerateRequest,
) -> impl Stream<Item = Result<Progress, ApiError>> {
    try_stream! {
        let mut suspicion = Suspicion::default();
        own.adapter = Description::split_revision(&revision).1.to_owned();
        own.max_wait_ms = (ticket.max_wait.as_millis() as u64).max(1);
        while let Some(route) = ticket.route(&revision, affinity(&shared, &own.adapter)).await? {
            let (mut catalogue, had) = (queues.catalogue_changes(), own.generated.len());
            ticket.timing.enter(Stage::Prefill);
            (own.placement, own.waited_ms) = (route.placement, ticket.waited().as_millis() as u64);
            own.runs_alone = suspicion.placements.len() >= SUSPECT_AFTER;
            if own.runs_alone && suspicion.failed_trials == 0 {
                tokio::time::sleep(HEAD_START).await;
            }
            let mut worker = WorkerClient::new(queues.channel(&route.address)?);
            let response = Box::pin(worker.generate(whole(&shared, &own))).await.map(Box::new);
            let was_tried = own.runs_alone && response.is_ok();
            let status = match response {
                Ok(mut replies) => loop {
                    match replies.get_mut().message().await {
                        Ok(Some(token)) => {
                            if own.generated.len() == had {
                                ticket.timing.enter(Stage::Decode);
                            }
                            let is_last = token.finish() != Finish::None;
                            own.generated.push(token.token);
                            yield Progress::Token(token, route.placement);
                            if is_last {
                                return;
                            }
                        }
                        Ok(None) => break Status::from_error("the stream ended early".into()),
                        Err(status) => break status,
                    }
                },
                Err(status) => status,
            };
            ticket.timing.enter(Stage::Queue);
            verdict(&status, &ticket).map_or(Ok(()), Err)?;
            let is_cleared = own.generated.len() >= had + TRIAL_TOKENS;
            if is_cleared {
                suspicion = Suspicion::default();
            }
            if !is_from_worker(&status) {
                ticket.shun(route.placement);
                suspicion.placements.extend((!is_unreached(&status)).then_some(route.placement));
                suspicion.failed_trials += usize::from(was_tried && !is_cleared);
            }
            if suspicion.failed_trials >= FAILED_TRIALS {
                let message = "workers end under this request, even when it runs alone; change it, and see the server's log";
                Err(ApiError::new(hyper::StatusCode::UNPROCESSABLE_ENTITY, "request_ends_workers", message))?;
            }
            tracing::debug!(model = ticket.model, cause = status.message(), "queueing a request again");
            tokio::time::timeout(RETRY_PAUSE, catalogue.changed()).await.ok();
            if own.generated.len() > had {
                ticket.restart_deadline();
            }
        }
        if !own.generated.is_empty() {
            Err(ApiError::unavailable(&ticket.model, "its files changed while the reply was interrupted; try again"))?;
        }
        yield Progress::Outdated(ticket);
    }
}
