//! Which requests a serving placement takes, and how many.

use std::sync::Arc;

use rouse_api::rpc::{Allowance, GenerateRequest, Pooling};
use rouse_backend::MAX_ALTERNATIVES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

pub struct Admission {
    /// A permit for each request that the engine may hold.
    places: Arc<Semaphore>,
    permits: u32,
    vocab_size: usize,
    pub max_context: usize,
    embeds: bool,
}

impl Admission {
    pub fn new(allowance: &Allowance, vocab_size: usize, embeds: bool) -> Self {
        // Twice the batch: a gateway refills a place before the engine has noticed that it is free.
        let (permits, max_context) = (2 * allowance.max_batch, allowance.max_context as usize);
        Self { places: Arc::new(Semaphore::new(permits as usize)), permits, vocab_size, max_context, embeds }
    }

    pub fn admit(&self, request: &GenerateRequest) -> Result<OwnedSemaphorePermit, Status> {
        let place = self.places.clone().try_acquire_owned().map_err(|_| Status::unavailable("the worker is full"))?;
        self.check(request).map(|()| place)
    }

    /// Waits until every request that it admitted has ended. It then never admits another.
    pub async fn drain(&self) {
        if let Ok(every_permit) = self.places.acquire_many(self.permits).await {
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
