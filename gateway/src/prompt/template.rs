//! A model's chat template, as the gateway holds it: as text, which a runner is given with each conversation.

use std::sync::Arc;

use rouse_api::ToolFormat;
use serde::Serialize;
use serde_json::{Map, Value};

use super::renderer::{Recipe, Refusal};
use super::runner::{Answer, Labelled, Question};
use super::sandbox::Asked;
use crate::dialect::{Dialect, Reasoning};
use crate::error::ApiError;

/// The longest that is published has some tens of kilobytes.
const MAX_SOURCE_BYTES: usize = 1 << 20;

pub trait Runners: Send + Sync {
    fn ask(&self, question: &Question<'_>) -> Result<Answer, ApiError>;

    /// Gives the question to a runner that is idle, and does not block.
    fn ask_ahead(&self, _: &Question<'_>) -> Option<Asked> {
        None
    }
}

pub struct Template {
    runners: Arc<dyn Runners>,
    recipe: Result<Labelled, Refusal>,
    format: ToolFormat,
    pub reasoning: Option<&'static Reasoning>,
}

/// What a template is to show besides the tools, as JSON.
pub struct Conversation {
    messages: Vec<u8>,
    extra: Vec<u8>,
}

fn text(value: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&value).expect("it is JSON")
}

impl Conversation {
    /// Users' strings are marked. `extra` is what the client passes to the template.
    pub fn new(messages: &[Value], extra: &Map<String, Value>) -> Self {
        Self { messages: text(messages), extra: text(extra) }
    }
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

    fn question<'a>(
        &'a self,
        Conversation { messages, extra }: &'a Conversation,
        tools: &'a Labelled,
        explains: bool,
    ) -> Result<Question<'a>, ApiError> {
        let recipe = self.recipe.as_ref().map_err(|refusal| refused(refusal.clone()))?;
        Ok(Question::new(recipe, tools, messages, extra, explains))
    }

    /// Has a runner begin on the prompt, if that takes no wait.
    pub fn ask_ahead(&self, conversation: &Conversation, tools: &Labelled) -> Option<Asked> {
        self.runners.ask_ahead(&self.question(conversation, tools, false).ok()?)
    }

    /// `asked` is what [`Self::ask_ahead`] gave for the same. It blocks unless that has its answer.
    pub fn prompt(
        &self,
        conversation: &Conversation,
        tools: &Labelled,
        asked: Option<Asked>,
    ) -> Result<String, ApiError> {
        let question = self.question(conversation, tools, false)?;
        let answer = asked.map_or_else(|| self.runners.ask(&question), |asked| asked.answer(&question))?;
        answer.map(|(prompt, _)| prompt).map_err(refused)
    }

    /// The prompt, and the JSON of all that the template was given for it.
    pub fn explain(&self, conversation: &Conversation, tools: &Labelled) -> Result<(String, String), ApiError> {
        self.runners.ask(&self.question(conversation, tools, true)?)?.map_err(refused)
    }
}

fn refused(refusal: Refusal) -> ApiError {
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
