//! A model's chat template, as the gateway holds it: as text, which a runner is given with each conversation.

use std::sync::Arc;

use rouse_api::ToolFormat;
use serde::Serialize;
use serde_json::{Map, Value};

use super::renderer::{Recipe, Refusal};
use super::runner::{Answer, Labelled, Question};
use crate::dialect::{Dialect, Reasoning};
use crate::error::ApiError;

/// The longest that is published has some tens of kilobytes.
const MAX_SOURCE_BYTES: usize = 1 << 20;

pub trait Runners: Send + Sync {
    fn ask(&self, question: &Question<'_>) -> Result<Answer, ApiError>;
}

pub struct Template {
    runners: Arc<dyn Runners>,
    recipe: Result<Labelled, Refusal>,
    format: ToolFormat,
    pub reasoning: Option<&'static Reasoning>,
}

/// What a template is to show, with users' strings marked.
pub struct Conversation<'a> {
    pub messages: Vec<Value>,
    pub tools: &'a Labelled,
    /// What the client passes to the template.
    pub extra: Map<String, Value>,
}

fn text(value: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&value).expect("it is JSON")
}

impl Template {
    /// A missing or broken one leaves completions working.
    pub fn new(recipe: Recipe, runners: Arc<dyn Runners>) -> Self {
        let sources = || recipe.chat.iter().chain(&recipe.tool);
        let (format, reasoning) = (recipe.format, sources().find_map(|it| Reasoning::taught_by(it)));
        let parts = sources().chain(recipe.special_tokens.iter().flat_map(|(name, spelling)| [name, spelling]));
        let recipe = if parts.map(String::len).sum::<usize>() > MAX_SOURCE_BYTES {
            Err(Refusal::Unreadable(format!("it has more than {MAX_SOURCE_BYTES} bytes")))
        } else {
            Ok(Labelled::new(&recipe))
        };
        Self { runners, recipe, format, reasoning }
    }

    pub fn dialect(&self) -> &'static Dialect {
        Dialect::of(self.format)
    }

    /// The prompt, and if `explains`, the JSON of all that the template was given for it.
    pub fn prompt(&self, conversation: Conversation<'_>, explains: bool) -> Result<(String, String), ApiError> {
        let recipe = self.recipe.as_ref().map_err(|refusal| explain(refusal.clone()))?;
        let (messages, extra) = (text(conversation.messages), text(conversation.extra));
        let question = Question::new(recipe, conversation.tools, &messages, &extra, explains);
        self.runners.ask(&question)?.map_err(explain)
    }
}

fn explain(refusal: Refusal) -> ApiError {
    let unusable = |cause: &str| {
        let message = format!("{cause}; use /v1/completions, or give its Model a `chatTemplate`");
        ApiError::bad_request("no_chat_template", message)
    };
    match refusal {
        Refusal::Missing => unusable("the model has no chat template"),
        Refusal::Unreadable(cause) => unusable(&format!("the model's chat template cannot be read ({cause})")),
        Refusal::Objection(cause) => {
            let complaint = format!("were refused by the model's chat template: {cause}; change them to suit it");
            ApiError::invalid("messages", complaint)
        }
        Refusal::Excess(what) => {
            let message = format!(
                "the model's chat template went past its limit of {what}; shorten the request, or give its Model another `chatTemplate`"
            );
            ApiError::bad_request("template_limit_exceeded", message)
        }
    }
}
