//! The OpenAPI description, beside what the server takes and gives.

use serde_json::{Value, json};

use crate::harness::*;
use crate::protocols::{MESSAGES, RESPONSES, message, response};
use crate::tools::with_tools;

#[tokio::test]
async fn requests_and_replies_fit_their_descriptions() {
    let server = Server::start(
        &[("m", "granite"), ("e", "bert")]
            .map(|(name, it)| format!("{name}={}", fixture(it).display()))
            .each_ref()
            .map(String::as_str),
        &Vec::new(),
    )
    .await;
    let description: Value = server.get("/openapi.json").await.json().await.unwrap();
    let check = |content: &Value, value: &Value| {
        let schema = with(
            content["content"]["application/json"]["schema"].clone(),
            json!({"components": description["components"]}),
        );
        jsonschema::validate(&schema, value).unwrap_or_else(|error| panic!("{error} at {}", error.instance_path()));
        assert!(!jsonschema::is_valid(&schema, &json!({})), "{content} says nothing");
    };
    let (chat, responses) =
        (with_tools(json!({"tool_choice": "required"})), response(json!({"tool_choice": "required"})));
    let anthropic = message(json!({"tool_choice": {"type": "any"}}));
    for (pattern, body) in [
        (CHAT, chat.clone()),
        (COMPLETIONS, json!({"model": "m", "prompt": "Hi", "logprobs": 1})),
        ("/v1/embeddings", json!({"model": "e", "input": ["Hi"]})),
        (RESPONSES, responses.clone()),
        (MESSAGES, anthropic.clone()),
        ("/tokenize", chat),
        ("/v1/responses/input_tokens", responses),
        ("/v1/messages/count_tokens", anthropic),
        ("/models/{name}/park", json!({})),
        ("/models/{name}/wake", json!({})),
    ] {
        let operation = &description["paths"][pattern]["post"];
        operation.get("requestBody").into_iter().for_each(|described| check(described, &body));
        check(&operation["responses"]["200"], &server.answer(&pattern.replace("{name}", "m"), &body).await);
    }
    for pattern in ["/v1/models", "/v1/models/{name}", "/health", "/ready", "/status", "/savings"] {
        let reply = server.get(&pattern.replace("{name}", "m")).await.json().await.unwrap();
        check(&description["paths"][pattern]["get"]["responses"]["200"], &reply);
    }
    for path in [CHAT, MESSAGES] {
        check(&description["components"]["responses"]["Error"], &server.post(path, "").await.json().await.unwrap());
    }
}
