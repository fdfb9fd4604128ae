//! The prompts that a gateway would make, without a gateway.

use rouse_api::ToolFormat;
use rouse_checkpoint::Settings;
use serde_json::Value;

use crate::frontend::Frontend;
use crate::prompt::{Template, unmark};
use crate::request::{Api, Body};
use crate::schema::Schemas;

pub struct Preview {
    frontend: Frontend,
    schemas: Schemas,
}

impl Preview {
    pub fn new(tokenizer: &[u8], vocab_size: usize, settings: Settings, format: ToolFormat) -> Result<Self, String> {
        let template = Template::new(settings.chat_template, settings.tool_template, settings.special_tokens, format);
        Ok(Self { frontend: Frontend::new(tokenizer, vocab_size, template)?, schemas: Schemas::new() })
    }

    /// A chat request's prompt, and all that the template was given for it.
    pub fn prompt(&self, request: &[u8]) -> Result<(String, Value), String> {
        let render = || {
            let mut body = Body::parse(request)?;
            body.modernise()?;
            let (tools, _) = body.rules(Api::Chat, &self.schemas)?;
            body.render(&self.frontend, tools)
        };
        let (prompt, variables) = render().map_err(|error| error.message)?;
        let variables =
            serde_json::from_str(&unmark(&Value::Object(variables).to_string())).map_err(|error| error.to_string())?;
        Ok((unmark(&prompt), variables))
    }
}
