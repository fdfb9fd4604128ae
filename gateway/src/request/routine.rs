//! An agent's usual turn is short, brings tools that are known, and adds a few words. Handing it to another thread and back
//! takes longer than what is left to do, so it stays on its own, and awaits the template's process. Whatever then proves
//! to be more work still goes elsewhere.

use std::sync::Arc;

use rouse_api::rpc::Description;

use super::toolset::Toolset;
use super::{Api, Body, Job, Toolsets};
use crate::blocking;
use crate::dialect::Syntax;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::prompt::{Asked, Conversation};

/// Of a prompt's text that has not been tokenized before. It takes about as long as a hand-over.
const MAX_NEW_BYTES: usize = 512;

impl Body {
    /// Whether it has no schema to be checked.
    pub(super) fn is_routine(&mut self, frontend: &Frontend, known: &Toolsets, tenant: &str) -> bool {
        if self.has("functions") || self.may_shape_answer() {
            return false;
        }
        let Some(text) = &self.tools else { return true };
        self.known_tools = known.find(text, frontend, tenant, self.slims_schemas);
        self.known_tools.is_some()
    }
}

/// A chat that lacks only its prompt.
pub struct Routine {
    body: Body,
    frontend: Arc<Frontend>,
    tenant: String,
    offered: Arc<Toolset>,
    syntax: Syntax,
    conversation: Conversation,
}

impl Routine {
    /// `body` is short, and routine.
    pub fn begin(
        mut body: Body,
        model: &Description,
        frontend: Arc<Frontend>,
        known: &Toolsets,
        tenant: String,
    ) -> Result<Self, ApiError> {
        body.check_kind(model)?;
        let (offered, rules) = body.checked_rules(Api::Chat, &frontend, known, &tenant)?;
        let syntax = Syntax { dialect: frontend.template.dialect(), thinking: None, rules };
        Ok(Self { conversation: body.marked(&frontend)?, body, frontend, tenant, offered, syntax })
    }

    /// If it is dropped on the way, it may end a template's process.
    pub async fn job(mut self, model: Arc<Description>) -> Result<Job, ApiError> {
        let mut asked = self.frontend.template.ask_ahead(&self.conversation, &self.offered.shown);
        let has_answer = if let Some(asked) = &mut asked { asked.has_answer_soon().await } else { false };
        if !has_answer {
            return blocking(move || self.render(asked).and_then(|text| self.encode(&text, &model))).await;
        }
        let (text, context) = (self.render(asked)?, model.max_context as usize);
        let encode = || self.frontend.tokenizer.encode_if_short(&text, context, &self.tenant, MAX_NEW_BYTES);
        match self.offered.has_grammar(&self.syntax).then(encode).flatten() {
            Some(prompt) => self.finish(prompt.map_err(ApiError::internal)?, &model),
            None => blocking(move || self.encode(&text, &model)).await,
        }
    }

    fn render(&mut self, asked: Option<Asked>) -> Result<String, ApiError> {
        let text = self.frontend.template.prompt(&self.conversation, &self.offered.shown, asked)?;
        self.syntax.thinking = self.frontend.thinking_after(&text);
        Ok(text)
    }

    fn encode(self, text: &str, model: &Description) -> Result<Job, ApiError> {
        let prompt = self.frontend.tokenizer.encode_rendered(text, model.max_context as usize, &self.tenant);
        self.finish(prompt.map_err(ApiError::internal)?, model)
    }

    fn finish(self, prompt: Vec<u32>, model: &Description) -> Result<Job, ApiError> {
        self.body.job(Api::Chat, model, self.frontend, self.tenant, (prompt, self.syntax, self.offered))
    }
}
