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

#[cfg(test)]
mod tests {
    use rouse_api::ToolFormat;
    use serde_json::{Value, json};

    use super::*;
    use crate::prompt::runner::{Answer, Question};
    use crate::prompt::{Recipe, Runners, Template};

    struct Unasked;

    impl Runners for Unasked {
        fn ask(&self, _: &Question<'_>) -> Result<Answer, ApiError> {
            unreachable!("no prompt is rendered")
        }
    }

    fn frontend() -> Frontend {
        let recipe = Recipe { chat: None, tool: None, special_tokens: [].into(), format: ToolFormat::Hermes };
        let tokenizer = include_bytes!("../../../tests/fixtures/granite/tokenizer.json");
        Frontend::new(tokenizer, None, Template::new(recipe, Arc::new(Unasked))).unwrap()
    }

    fn body(fields: &Value) -> Body {
        Body::parse(fields.to_string().as_bytes(), Default::default()).unwrap()
    }

    #[test]
    fn a_chat_is_routine_only_if_no_schema_of_it_is_new_to_its_tenant() {
        let (frontend, known, tools) = (frontend(), Toolsets::new(), json!({"tools": [{"function": {"name": "now"}}]}));
        let is_routine = |fields: &Value, tenant| body(fields).is_routine(&frontend, &known, tenant);
        assert!(is_routine(&json!({"response_format": null}), "a") && !is_routine(&tools, "a"));
        body(&tools).rules(Api::Chat, &frontend, &known, "a").unwrap();
        assert!(is_routine(&tools, "a") && !is_routine(&tools, "b"));
        for name in ["functions", "response_format", "structured_outputs", "guided_json", "guided_regex"] {
            assert!(!is_routine(&json!({name: {}}), "a"), "{name}");
        }
    }

    #[test]
    fn a_grammar_is_at_hand_only_for_the_first_choice_of_some_tools() {
        let (frontend, known) = (frontend(), Toolsets::new());
        let was_at_hand = |choice| {
            let mut body = body(&json!({"tools": [{"function": {"name": "now"}}], "tool_choice": choice}));
            let (offered, rules) = body.rules(Api::Chat, &frontend, &known, "").unwrap();
            let syntax = Syntax { dialect: frontend.template.dialect(), thinking: None, rules };
            (offered.has_grammar(&syntax), offered.grammar(&syntax)).0
        };
        let found = ["none", "auto", "auto", "required", "required"].map(was_at_hand);
        assert_eq!(found, [true, false, true, false, false]);
    }
}
