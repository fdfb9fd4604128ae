//! `/tokenize`, as vLLM has it: the tokens of a prompt, or of messages with their tools. The other APIs have
//! routes that only count them. None wakes anything.

use std::sync::Arc;

use rouse_api::rpc::Pooling;
use serde_json::json;
use tokio::sync::Semaphore;

use super::arrival::Arrival;
use super::{Response, json_response};
use crate::error::ApiError;
use crate::generation::frontend_for;
use crate::protocol::Protocol;
use crate::request::{Api, MAX_INPUT_BYTES, Order};
use crate::{State, blocking};

/// Clients count tokens to learn how much to cut, so this may be well past the context.
const MIN_TOKENS: usize = 1 << 18;
/// Encoding that many takes hundreds of megabytes.
static TURNS: Semaphore = Semaphore::const_new(2);

pub async fn tokenize(state: Arc<State>, arrival: Box<Arrival>) -> Result<Response, ApiError> {
    let Arrival { pass, content, body, model, .. } = *arrival;
    let api = if body.has("messages") { Api::Chat } else { Api::Completion };
    let (bytes, protocol, order) = (content.len(), body.protocol, Order::new(api, pass, content, body, &model));
    let (description, frontend) =
        order.meanwhile(frontend_for(&state, &state.queues.ticket(&model, &order.pass.key))).await?;
    if description.pooling() != Pooling::None && bytes > MAX_INPUT_BYTES {
        return Err(ApiError::too_large(format_args!("more than the {MAX_INPUT_BYTES} bytes of a text to embed")));
    }
    let (turn, limit) = (order.meanwhile(TURNS.acquire()).await, MIN_TOKENS.max(description.max_context as usize));
    let (body, tenant) = (order.body(), order.pass.key.scope());
    let (tokens, ..) = blocking(move || {
        let _turn = turn;
        body()?.read(api, &frontend, &state.toolsets, limit, &tenant)
    })
    .await?;
    if tokens.len() > limit {
        let message = format!("the text has more than {limit} tokens; count it in parts");
        return Err(ApiError::bad_request("context_length_exceeded", message));
    }
    Ok(json_response(&match protocol {
        Protocol::OpenAi => json!({"count": tokens.len(), "max_model_len": description.max_context, "tokens": tokens}),
        Protocol::Responses => json!({"object": "response.input_tokens", "input_tokens": tokens.len()}),
        Protocol::Anthropic => json!({"input_tokens": tokens.len()}),
    }))
}
