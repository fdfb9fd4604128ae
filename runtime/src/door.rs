//! What admits requests to a serving placement.

use std::sync::Arc;

use rouse_api::rpc::{Allowance, GenerateRequest, Pooling, Revision};
use rouse_backend::MAX_ALTERNATIVES;
use tokio::sync::{Semaphore, mpsc};
use tonic::Status;

use crate::adapters::{Adapter, Shelf};
use crate::grammars::Grammars;
use crate::guide::{Guide, Nudge};
use crate::load::Packed;
use crate::sequel::{Sequel, Spellings};
use crate::sequence::{Reply, Sequence};

pub struct Door {
    pub adapters: Shelf,
    /// A permit for each request that the engine may hold.
    admissions: Arc<Semaphore>,
    permits: u32,
    grammars: Arc<Grammars>,
    spellings: Arc<Spellings>,
    vocab_size: usize,
    max_context: usize,
    embeds: bool,
}

impl Door {
    pub fn new(allowance: &Allowance, revision: Revision, model: &Packed, grammars: Arc<Grammars>) -> Self {
        // Twice the batch: a gateway refills a place before the engine has noticed that it is free.
        let permits = 2 * allowance.max_batch;
        let admissions = Arc::new(Semaphore::new(permits as usize));
        let (spellings, vocab_size) = (Spellings::new(model.notes.clone()), model.configs.target.vocab_size);
        let (max_context, embeds) = (allowance.max_context as usize, model.configs.target.is_encoder());
        let adapters = Shelf::new(revision, model.configs.target.clone());
        Self { adapters, admissions, permits, grammars, spellings, vocab_size, max_context, embeds }
    }

    pub fn admit(
        &self,
        mut request: GenerateRequest,
        adapter: Option<Adapter>,
        nudge: Nudge,
    ) -> Result<(Sequence, mpsc::Receiver<Reply>), Status> {
        let admission =
            self.admissions.clone().try_acquire_owned().map_err(|_| Status::unavailable("the worker is full"))?;
        self.check(&request)?;
        let grammar = request.grammar.take().map(|text| self.grammars.get(text)).transpose()?;
        let guide = grammar.map(|grammar| Guide::new(grammar, request.generated.clone(), nudge));
        let sequel = request.sequel.take().map(|terms| Sequel { terms, spellings: self.spellings.clone() });
        Ok(Sequence::new(request, adapter, self.max_context, guide, sequel, admission))
    }

    /// Waits until every request that it admitted has ended. It then never admits another.
    pub async fn drain(&self) {
        if let Ok(every_permit) = self.admissions.acquire_many(self.permits).await {
            every_permit.forget();
        }
    }

    /// Refuses whatever would break the engine. The gateway has better words for each of these.
    fn check(&self, request: &GenerateRequest) -> Result<(), Status> {
        let biased = request.sampling.iter().flat_map(|sampling| sampling.logit_bias.keys());
        let cause = if request.prompt.is_empty() || request.generated.len() >= request.max_tokens as usize {
            "the request has no prompt, or nothing left to generate"
        } else if self.embeds != (request.pooling() != Pooling::None) || self.embeds && request.grammar.is_some() {
            "a model either embeds or generates, and this one is asked for the other"
        } else if request.prompt.len() + request.generated.len() + usize::from(!self.embeds) > self.max_context {
            "the prompt fills the model's context"
        } else if request
            .prompt
            .iter()
            .chain(&request.generated)
            .chain(biased)
            .any(|token| *token as usize >= self.vocab_size)
        {
            "a token lies outside the model's vocabulary"
        } else if request.logprobs.is_some_and(|count| count as usize > MAX_ALTERNATIVES) {
            "the request asks for too many alternatives"
        } else {
            return Ok(());
        };
        Err(Status::invalid_argument(cause))
    }
}
