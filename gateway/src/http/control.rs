//! Waking and parking a model by hand. Both answer once it has happened.

use std::sync::Arc;
use std::time::Instant;

use rouse_api::keys::Key;
use rouse_api::rpc::{ModelEntry, Tier};
use serde_json::{Value, json};

use crate::State;
use crate::error::ApiError;

fn outcome(before: &ModelEntry, tier: Tier, began: Instant) -> Value {
    let seconds = began.elapsed().as_micros() as f64 / 1e6;
    json!({"name": before.name, "from": before.tier().label(), "tier": tier.label(), "seconds": seconds})
}

/// It waits as a request does, and so counts as one for `parkAfter`. An adapter stands for its base.
pub async fn wake(state: &State, key: Arc<Key>, name: &str) -> Result<Value, ApiError> {
    let (_pass, began) = (state.admission.admit(key.clone())?, Instant::now());
    let model = state.queues.find(name, &key)?;
    let model = model.base.as_ref().map_or_else(|| Ok(model.clone()), |base| state.queues.find(base, &key))?;
    let mut ticket = state.queues.ticket(&model, &key);
    loop {
        let revision = ticket.description().await?.revision;
        if ticket.route(&revision, 0).await?.is_some() {
            return Ok(outcome(&model, Tier::Serving, began));
        }
    }
}

pub async fn park(state: &State, key: Arc<Key>, name: &str) -> Result<Value, ApiError> {
    let (_pass, began) = (state.admission.admit(key.clone())?, Instant::now());
    let model = state.queues.find(name, &key)?;
    Ok(outcome(&model, state.queues.park(&model).await?, began))
}
