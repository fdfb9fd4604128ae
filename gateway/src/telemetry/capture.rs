//! What a model that opts in was shown and wrote, for the key that asked. The pool holds it, so any gateway can show it.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use rouse_api::keys::Key;
use rouse_api::rpc::pool_client::PoolClient;
use rouse_api::rpc::{Capture, Generation};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::Channel;

use crate::agent::Turn;
use crate::blocking;
use crate::error::ApiError;
use crate::request::Job;

/// Of a longer text, the start and the end are kept.
const MAX_TOKENS: usize = 65_536;
const MAX_DISCARDED: usize = 4;
/// While this many are on their way to the pool, further ones are dropped.
const MAX_SENDING: usize = 64;
const POOL_TIMEOUT: Duration = Duration::from_secs(2);

/// A new key may have an old one's name.
fn owner(key: &Key) -> String {
    format!("{} {}", key.name, key.sha256)
}

pub struct Captures {
    pool: PoolClient<Channel>,
    sending: watch::Sender<usize>,
}

impl Captures {
    pub fn new(pool: PoolClient<Channel>) -> Self {
        Self { pool, sending: watch::Sender::default() }
    }

    pub async fn show(&self, key: &Key, request_id: &str) -> Result<Value, ApiError> {
        // The request may have ended a moment ago.
        timeout(POOL_TIMEOUT, self.sending.subscribe().wait_for(|count| *count == 0)).await.ok();
        let asked = Capture { key: owner(key), request_id: request_id.into(), generations: Vec::new() };
        let answer = timeout(POOL_TIMEOUT, self.pool.clone().get_capture(asked)).await.ok().and_then(Result::ok);
        let away = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", "the pool is away; try again");
        let Capture { generations, .. } = answer.ok_or_else(away)?.into_inner();
        if generations.is_empty() {
            let message =
                "this key has no capture with that id; send the request again, to a Model that has `capture: true`";
            return Err(ApiError::new(StatusCode::NOT_FOUND, "capture_not_found", message));
        }
        let show = |Generation { model, prompt, output, discarded, is_cut }| json!({"model": model, "prompt": prompt, "output": output, "discarded": discarded, "truncated": is_cut});
        Ok(json!({"request_id": request_id, "generations": generations.into_iter().map(show).collect::<Value>()}))
    }
}

/// One generation, which is sent as it is dropped, finished or not.
pub struct Capturing {
    turn: Arc<Turn>,
    model: String,
    job: Arc<Job>,
    output: Vec<u32>,
    discarded: Vec<Vec<u32>>,
}

impl Capturing {
    pub fn new(turn: &Arc<Turn>, model: &str, job: &Arc<Job>) -> Box<Self> {
        Box::new(Self {
            turn: turn.clone(),
            model: model.into(),
            job: job.clone(),
            output: Vec::new(),
            discarded: Vec::new(),
        })
    }

    pub fn push(&mut self, token: u32) {
        self.output.push(token);
    }

    /// All but the first `kept` tokens are sampled anew.
    pub fn go_back(&mut self, kept: usize) {
        let rest = self.output.split_off(kept);
        self.discarded.extend((self.discarded.len() < MAX_DISCARDED).then_some(rest));
    }
}

fn spell(model: String, job: &Job, output: &[u32], discarded: &[Vec<u32>]) -> Generation {
    let (tokenizer, mut is_cut) = (&job.frontend.tokenizer, false);
    let mut text = |tokens: &[u32]| {
        if tokens.len() <= MAX_TOKENS {
            return tokenizer.decode(tokens);
        }
        is_cut = true;
        [&tokens[..MAX_TOKENS / 2], &tokens[tokens.len() - MAX_TOKENS / 2..]]
            .map(|part| tokenizer.decode(part))
            .join("…")
    };
    let (prompt, output) = (text(&job.request.prompt), text(output));
    let discarded = discarded.iter().map(|tokens| text(tokens)).collect();
    Generation { model, prompt, output, discarded, is_cut }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        let (state, Ok(runtime)) = (self.turn.state.clone(), Handle::try_current()) else { return };
        if !state.captures.sending.send_if_modified(|count| (*count < MAX_SENDING).then(|| *count += 1).is_some()) {
            return;
        }
        let (key, request_id) = (owner(&self.turn.key), self.turn.id.clone());
        let (model, job) = (self.model.clone(), self.job.clone());
        let (output, discarded) = (std::mem::take(&mut self.output), std::mem::take(&mut self.discarded));
        runtime.spawn(async move {
            let generations = Vec::from_iter(blocking(move || Ok(spell(model, &job, &output, &discarded))).await);
            let mut pool = state.captures.pool.clone();
            timeout(POOL_TIMEOUT, pool.add_capture(Capture { key, request_id, generations })).await.ok();
            state.captures.sending.send_modify(|count| *count -= 1);
        });
    }
}
