//! One request as all its choices share it, so that it is prepared once.

use std::sync::Arc;

use bytes::Bytes;
use rouse_api::rpc::Description;
use tokio::sync::Mutex;

use super::{Api, Body, Job};
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::{State, blocking};

enum Stage {
    Parsed(Body),
    /// For a model so described.
    Prepared(Box<(Description, Job)>),
    Unread,
}

pub struct Order {
    api: Api,
    tenant: String,
    /// It is read again if the model's files change before the first token.
    content: Bytes,
    stage: Mutex<Stage>,
}

impl Order {
    /// `body` is what `content` was parsed to.
    pub fn new(api: Api, tenant: String, content: Bytes, body: Body) -> Arc<Self> {
        Arc::new(Self { api, tenant, content, stage: Mutex::new(Stage::Parsed(body)) })
    }

    /// The job of one choice. Seeds count up, so that the choices differ.
    pub async fn job(
        &self,
        state: &Arc<State>,
        model: Description,
        frontend: Arc<Frontend>,
        choice: usize,
    ) -> Result<Job, ApiError> {
        let mut stage = self.stage.lock().await;
        let prepared = match std::mem::replace(&mut *stage, Stage::Unread) {
            Stage::Prepared(prepared) if prepared.0 == model => prepared,
            earlier => {
                let (api, tenant, content, state) =
                    (self.api, self.tenant.clone(), self.content.clone(), state.clone());
                let prepare = move || {
                    let body = if let Stage::Parsed(body) = earlier { body } else { Body::parse(&content)? };
                    body.prepare(api, &model, frontend, &state.toolsets, tenant).map(|job| Box::new((model, job)))
                };
                blocking(prepare).await?
            }
        };
        let mut job = prepared.1.clone();
        *stage = Stage::Prepared(prepared);
        job.request.sampling.iter_mut().for_each(|sampling| sampling.seed = sampling.seed.wrapping_add(choice as u64));
        Ok(job)
    }
}
