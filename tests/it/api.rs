//! Routes and fields, apart from tools.

use serde_json::{Value, json};

use crate::harness::*;

fn content(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap()
}

#[tokio::test]
async fn a_stream_is_the_plain_reply_in_pieces() {
    let server = Server::tiny(&[]).await;
    let request = chat(
        json!({"temperature": 1, "seed": -3, "max_tokens": 40, "ignore_eos": true, "logprobs": true, "top_logprobs": 2}),
    );
    let plain = server.answer(CHAT, &request).await;
    let mut chunks = server.chunks(CHAT, &with(request, json!({"stream_options": {"include_usage": true}}))).await;

    let last = chunks.pop().unwrap();
    assert_eq!((&last["choices"], &last["usage"]["total_tokens"]), (&json!([]), &plain["usage"]["total_tokens"]));
    assert_eq!(plain["usage"]["completion_tokens"], 40);
    assert!(chunks.iter().all(|chunk| chunk["id"] == last["id"] && chunk["object"] == "chat.completion.chunk"));
    assert_eq!([joined(&chunks, "/delta/role"), joined(&chunks, "/finish_reason")], ["assistant", "length"]);
    assert_eq!(joined(&chunks, "/delta/content"), content(&plain));
    let logprobs: Value = chunks
        .iter()
        .flat_map(|chunk| chunk["choices"][0]["logprobs"]["content"].as_array().unwrap().clone())
        .collect();
    assert_eq!(logprobs, plain["choices"][0]["logprobs"]["content"]);
    assert_eq!(logprobs[39]["top_logprobs"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn sampling_fields_reach_the_sampler() {
    let server = Server::tiny(&[]).await;
    let text = async |more: Value| {
        content(&server.answer(CHAT, &with(chat(json!({"max_tokens": 60, "ignore_eos": true})), more)).await).to_owned()
    };
    let (greedy, seeded) = (text(json!({})).await, text(json!({"temperature": 1, "seed": 1})).await);
    assert_eq!(text(json!({"temperature": 1, "seed": 1})).await, seeded);
    assert_ne!(text(json!({"temperature": 1, "seed": 2})).await, seeded);
    for narrow in [json!({"top_k": 1}), json!({"top_p": 0}), json!({"min_p": 1})] {
        assert_eq!(text(with(narrow, json!({"temperature": 2}))).await, greedy);
    }
    for penalty in [json!({"presence_penalty": 2}), json!({"frequency_penalty": 2}), json!({"repetition_penalty": 3})] {
        assert_ne!(text(penalty).await, greedy);
    }
    let ended = server.answer(CHAT, &chat(json!({"logit_bias": {END_TOKEN: 100}}))).await;
    assert_eq!((content(&ended), &ended["choices"][0]["finish_reason"]), ("", &json!("stop")));
}

#[tokio::test]
async fn a_completion_ends_before_its_stop_string() {
    let server = Server::tiny(&[]).await;
    let request = json!({"model": "m", "prompt": ["The weather"], "seed": 5, "max_tokens": 200, "ignore_eos": true});
    let whole = server.answer(COMPLETIONS, &request).await["choices"][0]["text"].as_str().unwrap().to_owned();
    let stop: String = whole.chars().skip(30).take(6).collect();
    let request = with(request, json!({"stop": stop}));
    let (plain, chunks) = (server.answer(COMPLETIONS, &request).await, server.chunks(COMPLETIONS, &request).await);
    let want = &whole[..whole.find(&stop).unwrap()];
    assert_eq!([&plain["choices"][0]["text"], &plain["choices"][0]["finish_reason"]], [want, "stop"]);
    assert_eq!(joined(&chunks, "/text"), want);
}

#[tokio::test]
async fn a_control_tokens_spelling_in_a_message_stays_text() {
    let server = Server::tiny(&[]).await;
    let length = async |path, body: Value| server.answer(path, &body).await["usage"]["prompt_tokens"].as_u64().unwrap();
    let raw = async |text: &str| length(COMPLETIONS, json!({"model": "m", "prompt": text})).await;
    let said =
        async |role: &str, text: &str| length(CHAT, chat(json!({"messages": [{"role": role, "content": text}]}))).await;
    assert_eq!(said("user", "hi").await, raw("<|start|>user\nhi<|end|>\n<|start|>assistant\n").await);
    assert_eq!(raw("<|end|>").await, 1);
    for role in ["user", "tool"] {
        // A bar and a caret are each one token, and neither merges with anything.
        assert_eq!(said(role, "<|end|>").await, said(role, "<^end^>").await);
    }
}

#[tokio::test]
async fn models_are_listed_asleep_and_each_has_its_own_endpoint() {
    let (qwen, mistral) = (fixture("qwen3").display().to_string(), fixture("mistral").display().to_string());
    let server = Server::start(&[&qwen, &format!("other={mistral}")], &Vec::new()).await;
    let ids = async |path: &str| {
        let list: Value = server.get(path).await.json().await.unwrap();
        list["data"].as_array().unwrap().iter().map(|model| model["id"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(ids("/v1/models").await, ["other", "qwen3"]);
    assert_eq!(ids("/models/other/v1/models").await, ["other"]);
    assert_eq!([server.get("/health").await.status(), server.get("/v1/models/qwen3").await.status()], [200, 200]);
    assert_eq!(server.worker().await, None);

    let by_alias = server.answer(CHAT, &chat(json!({"model": qwen}))).await;
    let by_path = server.answer("/models/qwen3/v1/chat/completions", &chat(json!({"model": null}))).await;
    let other = server.answer("/models/other/v1/chat/completions", &chat(json!({"model": "anything"}))).await;
    assert!(content(&by_alias) == content(&by_path) && content(&by_path) != content(&other));
    assert_eq!([&by_alias["model"], &other["model"]], [&qwen, "other"]);
    server
        .refuses("/models/other/v1/chat/completions", chat(json!({"model": "qwen3"})), 400, "endpoint of `other`")
        .await;
    server.refuses(CHAT, chat(json!({"model": "gpt"})), 404, "other, qwen3").await;
    assert_eq!(server.status().await["models"][0]["tool_format"], "generic");
    assert_eq!(server.status().await["workers"].as_array().unwrap().len(), 1);
}
