//! `/v1/embeddings`.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http_body_util::Full;
use serde::Serialize;
use serde_json::json;

use super::arrival::Arrival;
use super::{Response, explained, response};
use crate::State;
use crate::admission::Pass;
use crate::agent::Turn;
use crate::embedding::Embedder;
use crate::error::ApiError;
use crate::protocol::Protocol;
use crate::request::{Api, Order};
use crate::telemetry::Record;

/// Its numbers have no more digits than an F32 has.
#[derive(Serialize)]
#[serde(untagged)]
enum Embedding {
    Numbers(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Embedding,
}

/// It counts as its request's until the client has taken it.
struct Unsent {
    text: String,
    _pass: Arc<Pass>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

fn item(index: usize, values: Vec<f32>, is_base64: bool) -> Item {
    let embedding = match is_base64 {
        true => Embedding::Base64(STANDARD.encode(values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>())),
        false => Embedding::Numbers(values),
    };
    Item { object: "embedding", index, embedding }
}

/// The items, and their tokens. All are of one revision of the model.
async fn items(turn: &Turn, order: &Order, record: &Record) -> Result<(Vec<Item>, usize), ApiError> {
    let state = &turn.state;
    loop {
        let mut ticket = state.queues.ticket(&state.queues.find(&turn.model, &turn.key)?, &turn.key);
        ticket.timing = record.timing.clone();
        let embedder = order.meanwhile(Embedder::new(state, ticket)).await?;
        let (frontend, model) = (embedder.frontend.clone(), embedder.description.clone());
        let (texts, is_base64) = order
            .with_body(move |mut body| body.inputs().and_then(|it| Ok((it.encode(&frontend, &model)?, it.is_base64))))
            .await?;
        let (tokens, mut items) = (texts.iter().map(Vec::len).sum(), Vec::new());
        let add = |values: Vec<f32>| {
            // A reply may be far larger than its request, so it counts against the same memory.
            order.pass.hold_body(size_of_val(&*values))?;
            items.push(item(items.len(), values, is_base64));
            Ok(())
        };
        if embedder.run(state, &order.pass, texts, add).await? {
            return Ok((items, tokens));
        }
    }
}

/// Takes `record` once the request is under way.
pub async fn embed(
    state: Arc<State>,
    arrival: Box<Arrival>,
    record: &mut Option<Box<Record>>,
) -> Result<Response, ApiError> {
    let Arrival { pass, content, body, model, shown_name } = *arrival;
    let mut record = record.take().ok_or_else(|| ApiError::internal("the request has been lost"))?;
    let turn = Turn::begin(state, &record.id, pass.key.clone(), &model, &body, false, record.timing.clone());
    record.begin(Api::Embedding, turn.clone(), model.tier());
    let order = Order::new(Api::Embedding, pass, content, body, &model);
    let outcome = items(&turn, &order, &record).await;
    record.observe_embeddings(outcome.as_ref().map(|(_, tokens)| *tokens));
    let reply = async {
        let (items, tokens) = outcome?;
        let data = crate::blocking(move || serde_json::to_string(&items).map_err(ApiError::internal)).await?;
        let (name, usage) = (json!(shown_name), json!({"prompt_tokens": tokens, "total_tokens": tokens}));
        let text = format!(r#"{{"object":"list","model":{name},"usage":{usage},"data":{data}}}"#);
        Ok(response("application/json", Full::new(Bytes::from_owner(Unsent { text, _pass: order.pass.clone() }))))
    };
    Ok(explained(reply.await, Protocol::OpenAi, &turn, model.tier(), record.timing.header(true)))
}
