//! One request's whole life as a stream: prepare, wait, generate. Dropping the stream frees the
//! request's place in the queue, and its KV in the worker.

use std::sync::Arc;

use async_stream::try_stream;
use futures::{Stream, StreamExt};
use rouse_api::keys::Key;
use rouse_api::rpc::{Description, Sampling, Sequel};

use crate::State;
use crate::agent::Turn;
use crate::ahead::read_ahead;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::output::{Delta, Output, Step};
use crate::queue::Ticket;
use crate::relay::{self, Progress, RETRY_PAUSE};
use crate::request::{Job, Order};
use crate::telemetry::{Capturing, Stage};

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

/// What tells a worker that a reply holds calls, so that it keeps the KV for their results.
fn sequel(job: &Job, within_ms: u64) -> Option<Sequel> {
    let signs = job.syntax.dialect.triggers.iter().map(|trigger| (*trigger).to_owned());
    (within_ms > 0 && !job.syntax.rules.tools.is_empty()).then(|| Sequel { signs: signs.collect(), within_ms })
}

/// Ends after the delta that has an `end`, or after an error.
pub fn generate(
    turn: Arc<Turn>,
    mut ticket: Ticket,
    order: Arc<Order>,
    choice: usize,
) -> impl Stream<Item = Result<Delta, ApiError>> {
    try_stream! {
        // Only until the first token can the model's files change under it.
        let (state, pass, mut order) = (&turn.state, order.pass.clone(), Some(order));
        'prepare: loop {
            ticket.timing.enter(Stage::Prepare);
            let order_now = order.as_ref().ok_or_else(|| ApiError::internal("the request has been lost"))?;
            let chosen = turn.chosen_tools(order_now).await;
            let (description, frontend) = Box::pin(order_now.meanwhile(frontend_for(state, &ticket))).await?;
            let (revision, context) = (description.revision.clone(), description.max_context);
            let job = Box::pin(order_now.job(state, description, frontend, chosen)).await?;
            let (mut request, entry) = (job.choice(choice), state.queues.find(&ticket.model, &Key::default()).unwrap_or_default());
            (request.speculates, request.max_prefill_chunk) = (entry.speculates, entry.max_prefill_chunk);
            drop(entry);
            request.sequel = sequel(&job, turn.handling.tool_wait_ms);
            // The first model of a cascade must say how sure it is.
            request.logprobs = request.logprobs.or((ticket.model != turn.model).then_some(0));
            turn.applied().has_slimmed_schemas |= job.has_slimmed_schemas;
            let mut tab = state.meter.open(&ticket.model, &pass.key, choice == 0);
            let mut capturing = turn.handling.captures.then(|| Capturing::new(&turn, &ticket.model, &job));
            let (mut output, costs) = (Box::new(Output::new(&job)), state.metrics.grammar_costs(&ticket.model));
            // With room for a whole reply, a client that stops reading holds neither its place nor the connection that all
            // requests to a worker share.
            let (room, another_ticket) = (request.max_tokens.min(context) as usize + 1, ticket.issuer());
            let start = |ticket, request| {
                let pass = pass.clone();
                let tokens = relay::tokens(state.queues.clone(), ticket, revision.clone(), job.request.clone(), request);
                read_ahead(tokens.inspect(move |_| pass.spend(1)), room)
            };
            let mut tokens = start(ticket, request.clone());
            loop {
                let (token, placement) = match tokens.next().await.ok_or_else(|| ApiError::internal("generating broke off"))?? {
                    Progress::Token(token, placement) => (token, placement),
                    Progress::Outdated(returned) => {
                        ticket = returned;
                        continue 'prepare;
                    }
                };
                order = None;
                token.grammar_cost.into_iter().for_each(&costs);
                request.generated.push(token.token);
                capturing.iter_mut().for_each(|it| it.push(token.token));
                let step;
                (step, output) = output.advance(token, placement).await?;
                tab.totals = output.totals();
                let delta = match step? {
                    Step::Delta(delta) => delta,
                    Step::Again { kept, attempt } => {
                        request.generated.truncate(kept);
                        capturing.iter_mut().for_each(|it| it.go_back(kept));
                        request.sampling.iter_mut().for_each(|sampling| vary(sampling, attempt));
                        tokens = start(another_ticket(), request.clone());
                        continue;
                    }
                };
                if delta.end.is_some() {
                    // After a stop string, the worker must not go on until the client has read the end.
                    drop(tokens);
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
