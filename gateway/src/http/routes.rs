//! Which path is which route. `openapi.json` describes each.

use hyper::Method;

use crate::protocol::Protocol;
use crate::request::Api;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Health,
    Ready,
    Description,
    Answer(Api, Protocol),
    Count(Protocol),
    Models,
    Model,
    Capture,
    Page,
    Status,
    Savings,
    Metrics,
    Wake,
    Park,
}

pub const OPENAPI: &str = include_str!("openapi.json");

const ROUTES: [(&str, Route); 20] = [
    ("/v1/chat/completions", Route::Answer(Api::Chat, Protocol::OpenAi)),
    ("/v1/completions", Route::Answer(Api::Completion, Protocol::OpenAi)),
    ("/v1/embeddings", Route::Answer(Api::Embedding, Protocol::OpenAi)),
    ("/v1/responses", Route::Answer(Api::Chat, Protocol::Responses)),
    ("/v1/messages", Route::Answer(Api::Chat, Protocol::Anthropic)),
    ("/tokenize", Route::Count(Protocol::OpenAi)),
    ("/v1/responses/input_tokens", Route::Count(Protocol::Responses)),
    ("/v1/messages/count_tokens", Route::Count(Protocol::Anthropic)),
    ("/v1/models", Route::Models),
    ("/v1/models/{name}", Route::Model),
    ("/v1/captures/{id}", Route::Capture),
    ("/health", Route::Health),
    ("/ready", Route::Ready),
    ("/openapi.json", Route::Description),
    ("/ui", Route::Page),
    ("/status", Route::Status),
    ("/savings", Route::Savings),
    ("/metrics", Route::Metrics),
    ("/models/{name}/wake", Route::Wake),
    ("/models/{name}/park", Route::Park),
];

/// The model whose own endpoint a path is on, and the rest of the path.
pub fn split_endpoint(path: &str) -> (Option<&str>, &str) {
    let rest = path.strip_prefix("/models/");
    let split = rest.and_then(|rest| Some(rest.split_at(rest.find("/v1/").or(rest.rfind("/tokenize"))?)));
    split.map_or((None, path), |(name, path)| (Some(name), path))
}

impl Route {
    /// With what stands for its pattern's variable.
    pub fn find(path: &str) -> Option<(Self, &str)> {
        ROUTES.iter().find_map(|(pattern, route)| match pattern.split_once('{') {
            Some((before, rest)) => Some((*route, path.strip_prefix(before)?.strip_suffix(rest.split_once('}')?.1)?)),
            None => (path == *pattern).then_some((*route, "")),
        })
    }

    pub fn method(self) -> Method {
        match self {
            Self::Answer(..) | Self::Count(_) | Self::Wake | Self::Park => Method::POST,
            _ => Method::GET,
        }
    }

    pub fn protocol(self) -> Protocol {
        match self {
            Self::Answer(_, protocol) | Self::Count(protocol) => protocol,
            _ => Protocol::OpenAi,
        }
    }

    pub fn is_admin(self) -> bool {
        matches!(self, Self::Page | Self::Status | Self::Savings | Self::Metrics | Self::Wake | Self::Park)
    }

    pub fn is_api(self) -> bool {
        matches!(self, Self::Answer(..) | Self::Count(_) | Self::Models | Self::Model | Self::Capture)
    }

    /// Whether it tells of no model and changes nothing, and so needs no key.
    pub fn is_public(self) -> bool {
        matches!(self, Self::Health | Self::Ready | Self::Description | Self::Page)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_description_has_exactly_these_routes_and_knows_which_need_no_key() {
        let description: Value = serde_json::from_str(OPENAPI).unwrap();
        let described = description["paths"].as_object().unwrap().iter().flat_map(|(path, methods)| {
            let methods = methods.as_object().unwrap().iter();
            methods.map(move |(method, it)| (path.as_str(), method.to_uppercase(), it["security"] == json!([])))
        });
        let served = ROUTES.map(|(path, route)| (path, route.method().to_string(), route.is_public()));
        assert_eq!(BTreeSet::from_iter(described), served.into());
        assert_eq!(description["info"]["version"], env!("CARGO_PKG_VERSION"));
    }
}
