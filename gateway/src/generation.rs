//! One request's whole life as a stream: prepare, wait, generate. Dropping the stream frees the
//! request's place in the queue, and its KV in the worker.

use std::sync::Arc;
use std::time::Instant;

use async_stream::try_stream;
use futures::{Stream, StreamExt};
use rouse_api::rpc::{Description, Sampling};

use crate::State;
use crate::ahead::read_ahead;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::output::{Delta, Output, Step};
use crate::queue::Ticket;
use crate::relay::{self, Progress, RETRY_PAUSE};
use crate::request::Order;
use crate::timing::Stage;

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
        let (pass, mut order) = (order.pass.clone(), Some(order));
        'prepare: loop {
            let began = Instant::now();
            let order_now = order.as_ref().ok_or_else(|| ApiError::internal("the request has been lost"))?;
            let (description, frontend) = Box::pin(order_now.meanwhile(frontend_for(&state, &ticket))).await?;
            let (revision, context) = (description.revision.clone(), description.max_context);
            let job = Box::pin(order_now.job(&state, description, frontend)).await?;
            let (mut request, entry) = (job.choice(choice), state.queues.find(&ticket.model, &pass.key).unwrap_or_default());
            (request.speculates, request.max_prefill_chunk) = (entry.speculates, entry.max_prefill_chunk);
            drop(entry);
            ticket.timing.add(Stage::Prepare, began.elapsed());
            let (mut output, costs) = (Output::new(&job), state.metrics.grammar_costs(&ticket.model));
            // With room for a whole reply, a client that stops reading holds neither its place nor the connection that all
            // requests to a worker share.
            let (room, another_ticket) = (request.max_tokens.min(context) as usize + 1, ticket.issuer());
            let start = |ticket, request| {
                let pass = pass.clone();
                let tokens = relay::tokens(state.queues.clone(), ticket, revision.clone(), job.clone(), request);
                read_ahead(tokens.inspect(move |_| pass.spend(1)), room)
            };
            let mut tokens = start(ticket, request.clone());
            loop {
                let token = match tokens.next().await.ok_or_else(|| ApiError::internal("generating broke off"))?? {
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
                        request.generated.truncate(kept);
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
