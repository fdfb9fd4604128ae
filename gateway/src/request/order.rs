//! One request as all its choices share it, so that it is prepared once.

use std::sync::{Arc, PoisonError};
use std::task::Poll;

use bytes::Bytes;
use rouse_api::rpc::{Description, ModelEntry};
use serde_json::Value;

use super::routine::Routine;
use super::{Api, Body, Job, SHORT_BODY_BYTES};
use crate::admission::Pass;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::protocol::Protocol;
use crate::{State, blocking, detached};

/// For a model so described.
type Prepared = (Arc<Description>, Arc<Job>);

pub struct Order {
    api: Api,
    protocol: Protocol,
    pub pass: Arc<Pass>,
    /// It is read again after a wait, and if the model's files change before the first token.
    content: Bytes,
    /// Messages that follow those of `content`.
    sequel: Vec<Value>,
    slims_schemas: bool,
    parsed: std::sync::Mutex<Option<Body>>,
    prepared: tokio::sync::Mutex<Option<Prepared>>,
}

impl Order {
    /// `body` is what `content` was parsed to.
    pub fn new(api: Api, pass: Pass, content: Bytes, body: Body, model: &ModelEntry) -> Arc<Self> {
        let slims_schemas = model.handling.as_ref().is_some_and(|handling| handling.slims_schemas);
        let (protocol, parsed, prepared) = (body.protocol, Some(body).into(), None.into());
        Arc::new(Self {
            api,
            protocol,
            pass: pass.into(),
            content,
            sequel: Vec::new(),
            slims_schemas,
            parsed,
            prepared,
        })
    }

    /// The request that its client would send next, with these messages more.
    pub fn followed_by(&self, messages: Vec<Value>) -> Arc<Self> {
        let (pass, content, sequel) =
            (self.pass.clone(), self.content.clone(), [self.sequel.clone(), messages].concat());
        Arc::new(Self { pass, content, sequel, parsed: None.into(), prepared: None.into(), ..*self })
    }

    fn take_parsed(&self) -> Option<Body> {
        self.parsed.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// A request that has to wait holds only its text, since that is all that it has been admitted for.
    pub async fn meanwhile<T>(&self, wait: impl Future<Output = T>) -> T {
        let mut wait = std::pin::pin!(wait);
        if let Poll::Ready(outcome) = futures::poll!(&mut wait) {
            return outcome;
        }
        self.take_parsed();
        wait.await
    }

    /// Its body, parsed.
    pub fn body(&self) -> impl FnOnce() -> Result<Body, ApiError> + use<> {
        let (parsed, content) = (self.take_parsed(), self.content.clone());
        let (sequel, slims_schemas, protocol) = (self.sequel.clone(), self.slims_schemas, self.protocol);
        move || {
            let mut body = Body { slims_schemas, ..parsed.map_or_else(|| Body::parse(&content, protocol), Ok)? };
            if let Some(Value::Array(messages)) = body.fields.get_mut("messages") {
                messages.extend(sequel);
            }
            Ok(body)
        }
    }

    /// Waits for its turn, and then works on its body off the threads that do I/O.
    pub async fn with_body<T: Send + 'static>(
        &self,
        work: impl FnOnce(Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (turn, body) = (self.meanwhile(self.pass.turn(self.content.len())).await, self.body());
        blocking(move || {
            let _turn = turn;
            work(body()?)
        })
        .await
    }

    /// With only the tools that are `chosen`, if there has been a choice.
    pub async fn job(
        &self,
        state: &Arc<State>,
        model: Description,
        frontend: Arc<Frontend>,
        chosen: Option<Arc<[String]>>,
    ) -> Result<Arc<Job>, ApiError> {
        let mut prepared = self.prepared.lock().await;
        if let Some((_, job)) = prepared.as_ref().filter(|(earlier, _)| **earlier == model) {
            return Ok(job.clone());
        }
        let model = Arc::new(model);
        let job = Arc::new(self.prepare(state.clone(), model.clone(), frontend, chosen).await?);
        *prepared = Some((model, job.clone()));
        self.pass.spend(job.request.prompt.len());
        Ok(job)
    }

    async fn prepare(
        &self,
        state: Arc<State>,
        model: Arc<Description>,
        frontend: Arc<Frontend>,
        chosen: Option<Arc<[String]>>,
    ) -> Result<Job, ApiError> {
        let (api, tenant) = (self.api, self.pass.key.scope());
        let is_short = self.content.len() <= SHORT_BODY_BYTES && self.sequel.is_empty();
        if api != Api::Chat || !is_short || chosen.is_some() {
            let prepare = move |mut body: Body| {
                chosen.iter().for_each(|names| body.keep_tools(names));
                body.prepare(api, &model, frontend, &state.toolsets, tenant)
            };
            return self.with_body(prepare).await;
        }
        let (turn, body) = (self.meanwhile(self.pass.turn(self.content.len())).await, self.body());
        detached(async move {
            let (_turn, mut body) = (turn, body()?);
            if body.is_routine(&frontend, &state.toolsets, &tenant) {
                Routine::begin(body, &model, frontend, &state.toolsets, tenant)?.job(model).await
            } else {
                blocking(move || body.prepare(api, &model, frontend, &state.toolsets, tenant)).await
            }
        })
        .await
    }
}
