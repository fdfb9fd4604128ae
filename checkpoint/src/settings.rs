//! The publisher's settings, which are spread over several optional files: chat templates, end
//! tokens and sampling defaults.

use std::collections::BTreeMap;

use rouse_api::ToolFormat;
use rouse_api::rpc::Sampling;
use serde_json::Value;

use crate::checkpoint::CONFIG;
use crate::error::parse_json;
use crate::{Checkpoint, Error, Vocabulary, tool_format};

pub struct Settings {
    pub chat_template: Option<String>,
    /// Some checkpoints have a second template for requests with tools.
    pub tool_template: Option<String>,
    /// Template variables such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub sampling: Sampling,
    end_ids: Vec<u32>,
    /// InternLM2's template is silent on tools, and only its tokens tell.
    has_action_tokens: bool,
}

impl Settings {
    pub async fn read(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let json = async |path: &str| match checkpoint.read_optional(path).await? {
            Some(bytes) => parse_json::<Value>(path, &bytes),
            None => Ok(Value::Null),
        };
        // Jinja reads every line ending as a newline.
        let template = async |path: &str| match checkpoint.read_optional(path).await? {
            Some(bytes) => match str::from_utf8(&bytes) {
                Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))),
                Err(cause) => Err(Error::damaged(path, cause)),
            },
            None => Ok(None),
        };
        let (config, generation, tokenizer, token_map, processor, chat_template, tool_template) = tokio::try_join!(
            json(CONFIG),
            json("generation_config.json"),
            json("tokenizer_config.json"),
            json("special_tokens_map.json"),
            json("chat_template.json"),
            template("chat_template.jinja"),
            template("additional_chat_templates/tool_use.jinja"),
        )?;

        let embedded = |name: &str| {
            [&tokenizer, &processor].into_iter().find_map(|file| match &file["chat_template"] {
                Value::String(text) if name == "default" => Some(text.clone()),
                Value::Array(named) => {
                    named.iter().find(|t| t["name"] == name)?["template"].as_str().map(str::to_owned)
                }
                _ => None,
            })
        };
        let special_tokens = ["bos_token", "eos_token", "pad_token", "unk_token"].into_iter().filter_map(|name| {
            let spelling =
                [&tokenizer[name], &token_map[name]].into_iter().find_map(|v| v.as_str().or(v["content"].as_str()));
            Some((name.to_owned(), spelling?.to_owned()))
        });
        let end_ids = [&generation, &config].into_iter().flat_map(|file| match &file["eos_token_id"] {
            Value::Array(ids) => ids.as_slice(),
            id => std::slice::from_ref(id),
        });
        let number = |name: &str, neutral: f32| generation[name].as_f64().map_or(neutral, |value| value as f32);
        Ok(Self {
            chat_template: chat_template.or_else(|| embedded("default")),
            tool_template: tool_template.or_else(|| embedded("tool_use")),
            special_tokens: special_tokens.collect(),
            sampling: Sampling {
                temperature: number("temperature", 1.0),
                top_k: number("top_k", 0.0) as u32,
                top_p: number("top_p", 1.0),
                min_p: number("min_p", 0.0),
                repetition_penalty: number("repetition_penalty", 1.0),
                ..Sampling::neutral()
            },
            has_action_tokens: tokenizer["additional_special_tokens"]
                .as_array()
                .is_some_and(|all| all.iter().any(|it| it == "<|action_start|>")),
            end_ids: end_ids.filter_map(|id| id.as_u64()?.try_into().ok()).collect(),
        })
    }

    /// Puts a user's template in place of the checkpoint's.
    pub fn with_template(self, template: Option<String>) -> Self {
        match template {
            Some(_) => Self { chat_template: template, tool_template: None, ..self },
            None => self,
        }
    }

    /// Of a template that comes without a checkpoint.
    pub fn format_taught_by(template: &str) -> ToolFormat {
        tool_format::taught_by(template).unwrap_or(ToolFormat::Generic)
    }

    pub fn tool_format(&self) -> ToolFormat {
        let taught =
            self.tool_template.as_ref().or(self.chat_template.as_ref()).and_then(|it| tool_format::taught_by(it));
        taught.unwrap_or(if self.has_action_tokens { ToolFormat::Internlm2 } else { ToolFormat::Generic })
    }

    /// Every token that any of the files says ends a reply.
    pub fn end_tokens(&self, vocabulary: &Vocabulary) -> Vec<u32> {
        let named = self.special_tokens.get("eos_token").and_then(|spelling| vocabulary.added_token(spelling));
        let mut ids: Vec<u32> = self.end_ids.iter().copied().chain(named).collect();
        ids.retain(|id| (*id as usize) < vocabulary.tokens().len());
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}
