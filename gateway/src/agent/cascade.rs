//! A small model is asked first, unseen by the client. Its reply is taken if that is nothing but calls of which it is sure.

use std::sync::Arc;
use std::time::Instant;

use async_stream::try_stream;
use futures::StreamExt;
use rouse_api::keys::Key;
use rouse_api::milliseconds;
use rouse_api::rpc::{Cascade, ModelEntry};
use serde::Serialize;

use super::{Deltas, Turn};
use crate::dialect::Piece;
use crate::output::Delta;
use crate::request::Order;

/// While the large model serves, a request waits no longer for the small one.
const MAX_DETOUR_MS: u64 = 5000;

#[derive(Serialize)]
pub struct Verdict {
    pub model: String,
    pub answered: bool,
    /// The probability of its least likely token, if it has written calls.
    confidence: Option<f32>,
    /// The code of its error, if it has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'static str>,
}

/// The reply and its confidence, or `None` as soon as it is seen to be no mere calls.
async fn calls_of(mut deltas: Deltas) -> Result<Option<(Vec<Delta>, f32)>, &'static str> {
    let mut held = Vec::new();
    while let Some(delta) = deltas.next().await.transpose().map_err(|error| error.code)? {
        if delta.pieces.iter().any(|piece| matches!(piece, Piece::Text(text) if !text.trim().is_empty())) {
            break;
        }
        let end = delta.end;
        held.push(delta);
        if let Some(end) = end.filter(|end| end.has_calls()) {
            return Ok(Some((held, end.least_logprob.exp())));
        }
    }
    Ok(None)
}

async fn ask_first(turn: &Arc<Turn>, order: &Arc<Order>, max_wait_ms: u64) -> Option<Vec<Delta>> {
    let Cascade { model, min_confidence } = turn.handling.cascade.as_ref()?;
    // The key's right to the model that it asked for covers this one.
    let small = turn.state.queues.find(model, &Key::default());
    let impatient = |small: ModelEntry| ModelEntry { max_wait_ms: small.max_wait_ms.min(max_wait_ms), ..small };
    let deltas = small.map(|small| turn.ask(&impatient(small), order.clone(), 0));
    let outcome = async { calls_of(deltas.map_err(|error| error.code)?).await }.await;
    let (error, (held, confidence)) = (outcome.as_ref().err().copied(), outcome.unwrap_or_default().unzip());
    let answered = confidence.is_some_and(|confidence| confidence >= *min_confidence);
    turn.applied().cascade = Some(Verdict { model: model.clone(), answered, confidence, error });
    held.filter(|_| answered)
}

/// Without a cascade, it is the answer of the model that was asked for.
pub fn answer(turn: Arc<Turn>, order: Arc<Order>) -> Deltas {
    let deltas = try_stream! {
        let (mut large, began) = (Box::new(turn.state.queues.find(&turn.model, &turn.key)?), Instant::now());
        // The wait for the small model begins only after this.
        turn.chosen_tools(&order).await;
        let share_ms = (large.max_wait_ms / 2).min(if large.routes.is_empty() { u64::MAX } else { MAX_DETOUR_MS });
        let mut deltas = match ask_first(&turn, &order, share_ms).await {
            Some(held) => futures::stream::iter(held).map(Ok).boxed(),
            None => {
                large.max_wait_ms -= milliseconds(began.elapsed()).min(large.max_wait_ms / 2);
                turn.ask(&large, order, 0)
            }
        };
        while let Some(delta) = deltas.next().await {
            yield delta?;
        }
    };
    deltas.boxed()
}
