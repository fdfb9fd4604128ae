//! The prompts that a gateway would make, without a gateway.

use rouse_api::ToolFormat;
use rouse_checkpoint::Settings;
use serde_json::Value;

use crate::frontend::Frontend;
use crate::prompt::{Recipe, Sandbox, Template, unmark};
use crate::protocol::Protocol;
use crate::request::{Api, Body, Toolsets};

pub struct Preview {
    frontend: Frontend,
    toolsets: Toolsets,
}

impl Preview {
    pub fn new(tokenizer: &[u8], vocab_size: usize, settings: Settings, format: ToolFormat) -> Result<Self, String> {
        let Settings { chat_template: chat, tool_template: tool, special_tokens, .. } = settings;
        let template = Template::new(Recipe { chat, tool, special_tokens, format }, Sandbox::new());
        Ok(Self { frontend: Frontend::new(tokenizer, Some(vocab_size), template)?, toolsets: Toolsets::new() })
    }

    /// A chat request's prompt, and all that the template was given for it.
    pub fn prompt(&self, request: &[u8]) -> Result<(String, Value), String> {
        let render = || {
            let mut body = Body::parse(request, Protocol::OpenAi)?;
            body.modernise()?;
            let (tools, _) = body.rules(Api::Chat, &self.frontend, &self.toolsets, "")?;
            self.frontend.template.explain(&body.marked(&self.frontend)?, &tools.shown)
        };
        let (prompt, variables) = render().map_err(|error| error.message)?;
        let variables = serde_json::from_str(&unmark(&variables));
        Ok((unmark(&prompt), variables.map_err(|error| error.to_string())?))
    }
}
