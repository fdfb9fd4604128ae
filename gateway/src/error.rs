//! Every way in which a request can fail.

use std::fmt::Display;

use hyper::StatusCode;

/// OpenAI's clients ignore a longer `Retry-After`.
const MAX_RETRY_SECONDS: u32 = 60;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub param: Option<String>,
    pub message: String,
    /// In seconds.
    pub retry_after: Option<u32>,
    pub allowed_method: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, param: None, message: message.into(), retry_after: None, allowed_method: None }
    }

    pub fn at(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn retry_after(self, seconds: f64) -> Self {
        Self { retry_after: Some((seconds.ceil() as u32).clamp(1, MAX_RETRY_SECONDS)), ..self }
    }

    pub fn bad_request(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// `complaint` continues a sentence that begins with the parameter's name.
    pub fn invalid(param: &str, complaint: impl Display) -> Self {
        Self::bad_request("invalid_value", format!("`{param}` {complaint}")).at(param)
    }

    pub fn unsupported(param: &str, remedy: &str) -> Self {
        Self::bad_request("unsupported_parameter", format!("`{param}` is not supported; {remedy}")).at(param)
    }

    pub fn wrong_method(path: &str, allowed: &'static str) -> Self {
        let error =
            Self::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", format!("use {allowed} for {path:.200}"));
        Self { allowed_method: Some(allowed), ..error }
    }

    pub fn unavailable(model: &str, cause: impl Display) -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "model_unavailable",
            format!("the model `{model}` cannot be served: {cause}"),
        )
    }

    pub fn queue_full(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
    }

    pub fn too_large(complaint: impl Display) -> Self {
        Self::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "body_too_large",
            format!("the body has {complaint}; shorten the request"),
        )
    }

    pub fn schemas_busy(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "schemas_busy", message).retry_after(5.0)
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "internal_error",
            format!("{cause}; try again, and see the server's log"),
        )
    }
}
