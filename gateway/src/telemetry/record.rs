//! One request, told exactly once as it is dropped: to the metrics, the access log and the traces.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::HeaderMap;
use opentelemetry::Context;
use rouse_api::keys::Key;
use rouse_api::rpc::Tier;

use super::Timing;
use super::metrics::model_label;
use super::timing::Phases;
use crate::State;
use crate::agent::Turn;
use crate::error::ApiError;
use crate::output::{Delta, End};
use crate::request::Api;

pub struct Record {
    state: Arc<State>,
    pub id: String,
    pub timing: Timing,
    arrived: Instant,
    /// Present if there are traces.
    parent: Option<Box<Context>>,
    /// Each is absent if the request was refused before that was known.
    pub key: Option<Arc<Key>>,
    pub(super) asked: Option<(Api, Arc<Turn>, Tier)>,
    has_token: bool,
    /// Of the choices that have ended. The prompt counts once.
    pub(super) totals: End,
    pub(super) finish_reasons: Vec<&'static str>,
    /// `ok`, `cancelled` or an error's code.
    pub outcome: &'static str,
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

impl Record {
    pub fn new(state: Arc<State>, id: &str, headers: &HeaderMap) -> Box<Self> {
        Box::new(Self {
            parent: state.traces.as_ref().map(|traces| traces.parent(headers).into()),
            state,
            id: id.to_owned(),
            timing: Timing::default(),
            arrived: Instant::now(),
            key: None,
            asked: None,
            has_token: false,
            totals: End::default(),
            finish_reasons: Vec::new(),
            outcome: "cancelled",
        })
    }

    /// `tier` is where it found its model.
    pub fn begin(&mut self, api: Api, turn: Arc<Turn>, tier: Tier) {
        self.asked = Some((api, turn, tier));
    }

    fn labels(&self, more: Option<(&'static str, &str)>) -> Vec<(&'static str, String)> {
        let mut labels = model_label(self.asked.as_ref().map_or("", |(_, turn, _)| &turn.model));
        labels.extend(more.map(|(name, value)| (name, value.to_owned())));
        labels
    }

    pub fn observe(&mut self, item: Result<&Delta, &ApiError>) {
        let (metrics, seconds) = (&self.state.metrics, self.arrived.elapsed().as_secs_f64());
        let count = |valid| metrics.structured_outputs.get_or_create(&self.labels(Some(("valid", valid)))).inc();
        let delta = match item {
            Ok(delta) => delta,
            Err(error) => {
                if error.code == "invalid_model_output" {
                    count("never");
                }
                return self.outcome = error.code;
            }
        };
        for is_first in &delta.validated {
            count(if *is_first { "first" } else { "later" });
        }
        if let (false, Some((.., tier))) = (std::mem::replace(&mut self.has_token, true), &self.asked) {
            metrics.first_token.get_or_create(&self.labels(Some(("tier", tier.label())))).observe(seconds);
        }
        if let Some(end) = delta.end {
            let model = self.labels(None);
            metrics.duration.get_or_create(&model).observe(seconds);
            metrics.prompt_tokens.get_or_create(&model).inc_by(end.prompt_tokens as u64);
            metrics.cached_tokens.get_or_create(&model).inc_by(end.cached_tokens as u64);
            metrics.completion_tokens.get_or_create(&model).inc_by(end.completion_tokens as u64);
            metrics.drafted_tokens.get_or_create(&model).inc_by(end.drafted_tokens as u64);
            metrics.accepted_tokens.get_or_create(&model).inc_by(end.accepted_tokens as u64);
            self.totals = End { completion_tokens: self.totals.completion_tokens + end.completion_tokens, ..end };
            self.finish_reasons.push(end.finish_reason);
            self.outcome = "ok";
        }
    }

    /// The end of a request for embeddings, with its tokens.
    pub fn observe_embeddings(&mut self, outcome: Result<usize, &ApiError>) {
        self.outcome = outcome.map_or_else(|error| error.code, |_| "ok");
        if let Ok(tokens) = outcome {
            let (metrics, model) = (&self.state.metrics, self.labels(None));
            metrics.duration.get_or_create(&model).observe(self.arrived.elapsed().as_secs_f64());
            metrics.prompt_tokens.get_or_create(&model).inc_by(tokens as u64);
            self.totals.prompt_tokens = tokens;
        }
    }

    fn count(&self, turn: &Turn, phases: &Phases) {
        let metrics = &self.state.metrics;
        let passed = phases.iter().copied().filter(|(_, time)| !time.is_zero());
        for (phase, time) in passed.chain(turn.tool_time().map(|time| ("tool", time))) {
            metrics.phases.get_or_create(&self.labels(Some(("phase", phase)))).observe(time.as_secs_f64());
        }
        let applied = turn.applied();
        let answered = applied.cascade.as_ref().map(|verdict| verdict.answered);
        let routed = applied.routing.as_ref().map(|choice| choice.error.is_none());
        for (what, count) in [
            ("routed_tools", (routed == Some(true)).into()),
            ("routing_failed", (routed == Some(false)).into()),
            ("slimmed_schemas", applied.has_slimmed_schemas.into()),
            ("cascade_answered", (answered == Some(true)).into()),
            ("cascade_passed_on", (answered == Some(false)).into()),
            ("remembered_calls", applied.remembered_calls.len() as u64),
        ] {
            if count > 0 {
                metrics.applied.get_or_create(&self.labels(Some(("what", what)))).inc_by(count);
            }
        }
        metrics.requests.get_or_create(&self.labels(Some(("outcome", self.outcome)))).inc();
    }

    fn log(&self, phases: &Phases, total: Duration) {
        let turn = self.asked.as_ref().map(|(_, turn, _)| turn);
        let [prepare_ms, router_ms, queue_ms, wake_ms, prefill_ms, decode_ms] =
            phases.map(|(_, time)| milliseconds(time));
        let End { prompt_tokens, cached_tokens, completion_tokens, finish_reason, .. } = self.totals;
        tracing::info!(
            target: "rouse::access",
            id = self.id.as_str(),
            key = self.key.as_ref().map(|key| key.name.as_str()).filter(|name| !name.is_empty()),
            model = turn.map(|turn| turn.model.as_str()),
            tier = self.asked.as_ref().map(|(.., tier)| tier.label()),
            outcome = self.outcome,
            finish_reason = Some(finish_reason).filter(|reason| !reason.is_empty()),
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            total_ms = milliseconds(total),
            prepare_ms,
            router_ms,
            queue_ms,
            wake_ms,
            prefill_ms,
            decode_ms,
            tool_ms = turn.and_then(|turn| turn.tool_time()).map(milliseconds),
            "request"
        );
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let phases = self.timing.phases();
        let total = phases.iter().map(|(_, time)| *time).sum();
        self.asked.iter().for_each(|(_, turn, _)| self.count(turn, &phases));
        if self.state.has_access_log {
            self.log(&phases, total);
        }
        if let Some((traces, parent)) = self.state.traces.as_ref().zip(self.parent.as_ref()) {
            traces.add(self, parent, SystemTime::now() - total, &phases);
        }
    }
}
