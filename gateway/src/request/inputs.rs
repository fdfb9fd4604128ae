//! The body of a request for embeddings.

use rouse_api::rpc::Description;
use serde::Deserialize;

use super::Body;
use crate::error::ApiError;
use crate::frontend::Frontend;

/// As in OpenAI's API.
const MAX_INPUTS: usize = 2048;
/// White space has no tokens, and a word of any length may have one. So the context alone does not bound the work.
pub const MAX_INPUT_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Text {
    Plain(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a text, a list of token ids, or a list of either")]
enum Input {
    Several(Vec<Text>),
    One(Text),
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

pub struct Inputs {
    pub texts: Vec<Text>,
    /// Longer texts lose their ends. Without it, they are refused.
    pub cut_at: Option<usize>,
    pub is_base64: bool,
}

impl Body {
    pub fn inputs(&mut self) -> Result<Inputs, ApiError> {
        if self.has("dimensions") {
            return Err(ApiError::unsupported("dimensions", "leave it out"));
        }
        let texts = match self.take("input")? {
            Some(Input::One(text)) => vec![text],
            Some(Input::Several(texts)) if (1..=MAX_INPUTS).contains(&texts.len()) => texts,
            _ => return Err(ApiError::invalid("input", format!("must be a text, or a list of 1 to {MAX_INPUTS}"))),
        };
        let cut_at = match self.take::<i64>("truncate_prompt_tokens")? {
            None => None,
            Some(-1) => Some(usize::MAX),
            Some(count @ 1..) => Some(count as usize),
            Some(_) => {
                return Err(ApiError::invalid("truncate_prompt_tokens", "must be 1 or more, or -1 for the context"));
            }
        };
        Ok(Inputs { texts, cut_at, is_base64: self.take("encoding_format")? == Some(Encoding::Base64) })
    }
}

fn too_long(param: String, size: String) -> ApiError {
    let message = format!("`{param}` has {size}; shorten it, or send `truncate_prompt_tokens: -1`");
    ApiError::bad_request("context_length_exceeded", message).at(param)
}

impl Inputs {
    /// Each text's tokens. It blocks.
    pub fn encode(&self, frontend: &Frontend, model: &Description) -> Result<Vec<Vec<u32>>, ApiError> {
        let context = model.max_context as usize;
        let encode = |(index, text): (usize, &Text)| {
            let param = format!("input[{index}]");
            let mut tokens = match text {
                Text::Plain(text) if text.len() > MAX_INPUT_BYTES && self.cut_at.is_none() => {
                    return Err(too_long(param, format!("more than {MAX_INPUT_BYTES} bytes")));
                }
                Text::Plain(text) => {
                    let start = &text[..text.floor_char_boundary(MAX_INPUT_BYTES)];
                    frontend.tokenizer.encode_plain(start, context).map_err(ApiError::internal)?
                }
                Text::Tokens(tokens) => tokens.clone(),
            };
            if let Some(kept) = self.cut_at.map(|count| count.min(context)).filter(|kept| *kept < tokens.len()) {
                // The tokenizer's last token marks the end.
                let marks = usize::from(matches!(text, Text::Plain(_)));
                tokens.drain(kept - marks..tokens.len() - marks);
                tokens.shrink_to_fit();
            }
            if tokens.len() > context {
                let limit = format!("this model's maximum context length is {context} tokens");
                return Err(too_long(param, format!("at least {} tokens, but {limit}", tokens.len())));
            }
            super::check_tokens(&param, &tokens, model.vocab_size).map(|()| tokens)
        };
        self.texts.iter().enumerate().map(encode).collect()
    }
}
