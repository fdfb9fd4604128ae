//! What a user asks of a model.

use std::num::NonZeroU32;
use std::time::Duration;

use crate::ModelName;

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub name: ModelName,
    /// `s3://bucket/prefix`, `hf://org/name[@rev]` or a folder.
    pub source: String,
    /// What clients may also put in `model`.
    pub aliases: Vec<String>,
    /// Left out, the checkpoint's own context.
    pub max_context: Option<NonZeroU32>,
    /// Requests that one replica runs at once.
    pub max_batch: NonZeroU32,
    /// Counts from the end of the last request.
    pub release_after: Duration,
    /// A request's deadline in the queue.
    pub max_wait: Duration,
}
