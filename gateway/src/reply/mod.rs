//! Replies in the shapes of each API. A plain reply is made of the same deltas as a stream, so the two cannot differ.

mod anthropic;
mod blocks;
mod chat;
mod choice;
mod logprobs;
mod responses;

use crate::error::ApiError;
use crate::output::Delta;
pub use anthropic::Message;
pub use chat::{Chat, Form};
pub use responses::Response;

/// Either deltas are added and the whole is taken, or they are streamed and the stream is closed.
pub trait Reply: Send {
    fn add(&mut self, choice: usize, delta: Delta);

    /// JSON.
    fn whole(&mut self) -> String;

    /// Server-sent events, which may be none.
    fn stream(&mut self, choice: usize, delta: Delta) -> String;

    /// The last events.
    fn close(&mut self, error: Option<&ApiError>) -> String;
}
