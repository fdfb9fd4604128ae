//! The APIs in which a request may come. Inside the gateway each is one of OpenAI's chats, so this also puts an error
//! back into its client's words.

use hyper::StatusCode;
use serde_json::{Value, json};

use crate::error::ApiError;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    /// Chats, completions and embeddings.
    #[default]
    OpenAi,
    Responses,
    Anthropic,
}

impl Protocol {
    /// Parts of a chat's parameters, and what it calls them. The first that is found applies.
    fn names(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::OpenAi => &[],
            Self::Responses => &[
                ("messages", "input"),
                ("max_tokens", "max_output_tokens"),
                (".function.", "."),
                ("response_format.json_schema", "text.format"),
                ("response_format", "text.format"),
            ],
            Self::Anthropic => &[
                (".function.parameters", ".input_schema"),
                (".function.", "."),
                ("stop_token_ids", "stop_token_ids"),
                ("include_stop_str", "include_stop_str"),
                ("stop", "stop_sequences"),
                ("response_format.json_schema", "output_config.format"),
                ("response_format", "output_config.format"),
            ],
        }
    }

    fn rename(self, param: &str) -> String {
        let found = self.names().iter().find(|(inner, _)| param.contains(inner));
        found.map_or_else(|| param.to_owned(), |(inner, own)| param.replacen(inner, own, 1))
    }

    pub fn error(self, error: &ApiError) -> Value {
        let (param, code) = (error.param.as_deref().map(|param| self.rename(param)), error.code);
        let mut message = error.message.clone();
        for inner in error.param.as_deref().into_iter().chain(["response_format"]) {
            message = message.replace(&format!("`{inner}`"), &format!("`{}`", self.rename(inner)));
        }
        let kind = match (self == Self::Anthropic, error.status) {
            (_, StatusCode::TOO_MANY_REQUESTS) => "rate_limit_error",
            (true, StatusCode::UNAUTHORIZED) => "authentication_error",
            (true, StatusCode::FORBIDDEN) => "permission_error",
            (true, StatusCode::NOT_FOUND) => "not_found_error",
            (true, StatusCode::PAYLOAD_TOO_LARGE) => "request_too_large",
            (_, status) if status.is_client_error() => "invalid_request_error",
            (true, _) => "api_error",
            (false, _) => "server_error",
        };
        let error = json!({"message": message, "type": kind, "param": param, "code": code});
        if self == Self::Anthropic { json!({"type": "error", "error": error}) } else { json!({"error": error}) }
    }
}
