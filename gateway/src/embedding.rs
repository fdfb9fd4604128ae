//! Texts through an embedding model. Each is a request of its own to a worker, which batches them.

use std::pin::pin;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use rouse_api::rpc::{Description, GenerateRequest, Pooling};

use crate::State;
use crate::admission::Pass;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::generation::frontend_for;
use crate::queue::Ticket;
use crate::relay::{self, Progress};
use crate::telemetry::Stage;

/// Of one request's texts. Each takes a place in the queue and in a batch.
const AT_ONCE: usize = 16;

/// A model whose files have been read.
pub struct Embedder {
    pub description: Description,
    pub frontend: Arc<Frontend>,
    ticket: Ticket,
}

impl Embedder {
    /// This wakes nothing.
    pub async fn new(state: &State, ticket: Ticket) -> Result<Self, ApiError> {
        let (description, frontend) = frontend_for(state, &ticket).await?;
        if description.pooling() == Pooling::None {
            let message = format!("`{}` makes text, and no embeddings; name an embedding model", ticket.model);
            return Err(ApiError::bad_request("wrong_kind_of_model", message).at("model"));
        }
        Ok(Self { description, frontend, ticket })
    }

    /// Gives `sink` each text's embedding in turn. It is `false` if the model's files changed before the last.
    pub async fn run(
        self,
        state: &State,
        pass: &Pass,
        texts: Vec<Vec<u32>>,
        mut sink: impl FnMut(Vec<f32>) -> Result<(), ApiError> + Send,
    ) -> Result<bool, ApiError> {
        let Self { description: Description { revision, pooling, .. }, ticket, .. } = self;
        let (mut texts, another_ticket, timing) = (texts.into_iter(), ticket.issuer(), ticket.timing.clone());
        let Some(first) = texts.next() else { return Ok(true) };
        let mut tab = state.meter.open(&ticket.model, &pass.key, true);
        let embed = |ticket: Ticket, prompt: Vec<u32>| {
            let (length, own) =
                (prompt.len(), GenerateRequest { max_tokens: 1, pooling, ..GenerateRequest::default() });
            let shared = Arc::new(GenerateRequest { tenant: pass.key.scope(), prompt, ..GenerateRequest::default() });
            let replies = relay::tokens(state.queues.clone(), ticket, revision.clone(), shared, own);
            async move { Ok::<_, ApiError>((length, Box::pin(replies).try_next().await?)) }
        };
        let untimed = |prompt| {
            let mut ticket = another_ticket();
            ticket.timing = Default::default();
            embed(ticket, prompt)
        };
        // The first goes alone, so that a model wakes for one request, and a full queue refuses it as one.
        let mut all =
            pin!(stream::once(embed(ticket, first)).chain(stream::iter(texts).map(untimed).buffered(AT_ONCE)));
        while let Some((length, reply)) = all.try_next().await? {
            let Some(Progress::Token(reply, _)) = reply else { return Ok(false) };
            timing.enter(Stage::Prefill);
            tab.totals.prompt_tokens += length;
            pass.spend(length);
            sink(reply.embedding)?;
        }
        Ok(true)
    }
}
