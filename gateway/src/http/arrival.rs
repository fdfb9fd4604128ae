//! Taking in a request that has a body: it is admitted, read and parsed, and its model is found.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Incoming;
use rouse_api::keys::Key;
use rouse_api::rpc::ModelEntry;
use tokio::time::timeout;

use crate::admission::Pass;
use crate::error::ApiError;
use crate::protocol::Protocol;
use crate::request::{Body, SHORT_BODY_BYTES};
use crate::{State, blocking};

/// About two million tokens of text. Beyond it: 413.
const MAX_BODY_BYTES: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Arrival {
    pub pass: Pass,
    pub content: Bytes,
    pub body: Body,
    pub model: ModelEntry,
    /// What the reply calls the model.
    pub shown_name: String,
}

/// `endpoint` is the model that the path or the host names, if either does.
pub async fn receive(
    state: &State,
    key: Arc<Key>,
    endpoint: Option<String>,
    protocol: Protocol,
    incoming: Incoming,
) -> Result<Box<Arrival>, ApiError> {
    let late = |_| {
        let message = format!("the body took more than {BODY_TIMEOUT:?} to arrive; send it again");
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message)
    };
    let (pass, content) = timeout(BODY_TIMEOUT, read(state.admission.admit(key), incoming)).await.map_err(late)??;
    let mut body = if content.len() <= SHORT_BODY_BYTES {
        Body::parse(&content, protocol)?
    } else {
        let (turn, content) = (pass.turn(content.len()).await, content.clone());
        blocking(move || Body::parse(&content, protocol).inspect(|_| drop(turn))).await?
    };
    let conversation = body.conversation(&pass.key.scope());
    let find = |name: &str| state.queues.find_for(name, &pass.key, &conversation);
    let (model, shown_name) = choose_model(find, endpoint, body.take("model")?)?;
    Ok(Box::new(Arrival { pass, content, body, model, shown_name }))
}

/// The body of a request that is refused is read too, and dropped, so that its client hears the answer.
async fn read(pass: Result<Pass, ApiError>, mut incoming: Incoming) -> Result<(Pass, Bytes), ApiError> {
    let broken = |error| ApiError::bad_request("invalid_json", format!("the body broke off: {error}; send it again"));
    let (mut taken, mut length) = (pass.map(|pass| (pass, Vec::new())), 0);
    while let Some(frame) = incoming.frame().await {
        let part = frame.map_err(broken)?.into_data().unwrap_or_default();
        length += part.len();
        if length > MAX_BODY_BYTES {
            return Err(ApiError::too_large(format_args!("more than {MAX_BODY_BYTES} bytes")));
        }
        taken = taken.and_then(|(pass, mut content)| {
            content.extend_from_slice(&part);
            pass.hold_body(part.len()).map(|()| (pass, content))
        });
    }
    taken.map(|(pass, content)| (pass, content.into_boxed_slice().into()))
}

/// The model, and the name that the reply gives it. On a model's own endpoint the path decides, since
/// many clients must put something in `model`; only the name of another model is refused.
fn choose_model(
    find: impl Fn(&str) -> Result<ModelEntry, ApiError>,
    endpoint: Option<String>,
    named: Option<String>,
) -> Result<(ModelEntry, String), ApiError> {
    let Some(endpoint) = endpoint else {
        let name = named
            .ok_or_else(|| ApiError::invalid("model", "is missing; name one of the models that /v1/models lists"))?;
        return Ok((find(&name)?, name));
    };
    let model = find(&endpoint)?;
    match named {
        Some(name) if name == model.name || model.aliases.iter().any(|alias| alias.name == name) => Ok((model, name)),
        Some(name) if find(&name).is_ok() => Err(ApiError::invalid(
            "model",
            format!("is `{name}`, but this is the endpoint of `{}`; leave it out, or use /v1", model.name),
        )),
        _ => Ok((model.clone(), model.name)),
    }
}
