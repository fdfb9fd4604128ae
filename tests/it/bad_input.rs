//! Bad requests and bad checkpoints get a clear error, and the server goes on.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

fn tool(parameters: Value) -> Value {
    chat(json!({"tools": [{"type": "function", "function": {"name": "weigh", "parameters": parameters}}]}))
}

#[tokio::test]
async fn a_bad_request_is_refused_without_waking_anything() {
    let server = Server::tiny(&["--max-context", "100"]).await;
    let property =
        |schema: Value| tool(json!({"type": "object", "properties": {"grams": schema}, "required": ["grams"]}));
    let said = |messages: Value| chat(json!({"messages": messages}));
    for (body, mention) in [
        (json!([]), "not a JSON object"),
        (chat(json!({"model": null})), "`model` is missing"),
        (said(json!([])), "at least one message"),
        (said(json!([{"role": "robot"}])), "`messages[0].role`"),
        (said(json!([{"role": "user", "content": [{"type": "image_url"}]}])), "images"),
        (said(json!([{"role": "user", "content": "z".repeat(100)}])), "maximum context length is 100"),
        (chat(json!({"temperature": 2.5})), "from 0 to 2"),
        (chat(json!({"temperature": "hot"})), "`temperature`"),
        (chat(json!({"max_tokens": 0})), "`max_tokens`"),
        (chat(json!({"logit_bias": {"341": 1}})), "below 341"),
        (chat(json!({"logprobs": true, "top_logprobs": 21})), "0 to 20"),
        (chat(json!({"stop": vec!["x"; 17]})), "at most 16"),
        (chat(json!({"n": 17})), "from 1 to 16"),
        (chat(json!({"best_of": 2})), "`best_of` is not supported"),
        (chat(json!({"guided_json": "{"})), "must be a JSON Schema"),
        (chat(json!({"guided_regex": "(a"})), "`guided_regex` cannot be used"),
        (chat(json!({"guided_grammar": "start: a"})), "GBNF"),
        (chat(json!({"guided_choice": []})), "at least one string"),
        (chat(json!({"guided_choice": ["a"], "response_format": {"type": "json_object"}})), "leave one out"),
        (chat(json!({"structured_outputs": {"structural_tag": "{}"}})), "structural_tag` is not supported"),
        (with(tool(Value::Null), json!({"functions": [{"name": "f"}]})), "together with `tools`"),
        (chat(json!({"tool_choice": "required"})), "offers no such tool"),
        (with(tool(Value::Null), json!({"tool_choice": {"function": {"name": "other"}}})), "offers no such tool"),
        (chat(json!({"tools": vec![json!({"function": {"name": "f"}}); 2]})), "two tools named `f`"),
        (chat(json!({"tools": vec![json!({}); 513]})), "at most 512"),
        (chat(json!({"response_format": {"type": "json_schema"}})), "json_schema.schema"),
        (tool(json!({"type": "string"})), "must describe an object"),
        (property(json!({"type": "wholenumber"})), "the tool `weigh` cannot be used: at /properties/grams/type"),
        (property(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (property(json!({"$ref": "#/$defs/absent"})), "absent"),
        (property(json!({"description": "z".repeat(256 << 10)})), "past the limit"),
    ] {
        server.refuses(CHAT, &body, 400, mention).await;
    }
    server.refuses(CHAT, "{\"model\": ", 400, "line 1").await;
    server.refuses(CHAT, "[".repeat(100_000), 400, "not a JSON object").await;
    server.refuses(CHAT, " ".repeat((8 << 20) + 1), 413, "shorten").await;
    server.refuses(CHAT, chat(json!({"stream": true, "top_p": 7})), 400, "`top_p`").await;
    for (prompt, mention) in [
        (json!(vec![1; 100]), "100 tokens"),
        (json!([341]), "below 341"),
        (json!(""), "empty"),
        (json!(["a", "b"]), "one text"),
    ] {
        server.refuses(COMPLETIONS, json!({"model": "m", "prompt": prompt}), 400, mention).await;
    }
    server.refuses("/v1/images", "{}", 404, "/v1/chat/completions").await;
    server.refuses("/v1/models", "{}", 405, "use GET").await;
    assert!(!server.log().contains("worker started"));

    let longest = server
        .answer(
            COMPLETIONS,
            &json!({"model": "m", "prompt": vec![1; 99], "n": 1, "stop": vec!["x"; 16], "user": "unknown"}),
        )
        .await;
    assert_eq!(longest["usage"]["total_tokens"], 100);
}

#[tokio::test]
async fn the_longest_chain_of_references_is_served_and_a_longer_one_refused() {
    let server = Server::tiny(&[]).await;
    // Each link is a reference at depth 3, and the root has one at depth 1.
    let chain = |links: usize| {
        let link = |index: usize| (index.to_string(), json!({"$ref": format!("#/$defs/{}", index + 1)}));
        let definitions: Value = (0..links).map(link).chain([(links.to_string(), json!({"type": "null"}))]).collect();
        let schema = json!({"$ref": "#/$defs/0", "$defs": definitions});
        chat(json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}))
    };
    server.refuses(CHAT, chain(2731), 400, "past the limit of 8192").await;
    assert_eq!(server.answer(CHAT, &chain(2730)).await["choices"][0]["message"]["content"], "null");
}

#[tokio::test]
async fn a_bad_checkpoint_fails_its_own_requests_until_it_is_mended() {
    type Spoil = fn(Vec<u8>) -> Vec<u8>;
    let cases: [(&str, Spoil, &str); 3] = [
        (
            "model.safetensors",
            |bytes| bytes[..bytes.len() / 2].to_vec(),
            "model.safetensors is damaged: it is truncated",
        ),
        (
            "config.json",
            |bytes| String::from_utf8(bytes).unwrap().replace("GraniteMoeHybrid", "Novel").into(),
            "`NovelForCausalLM` is not supported",
        ),
        ("tokenizer.json", |bytes| bytes[..99].to_vec(), "tokenizer.json is damaged"),
    ];
    for (file, spoil, mention) in cases {
        let folder = copy_of("granite");
        let path = folder.path().join(file);
        let intact = fs::read(&path).unwrap();
        fs::write(&path, spoil(intact.clone())).unwrap();
        let server = Server::tiny(&[&format!("bad={}", folder.path().display())]).await;
        for stream in [false, true] {
            server.refuses(CHAT, chat(json!({"model": "bad", "stream": stream})), 503, mention).await;
        }
        let good = server.answer(CHAT, &chat(json!({}))).await;
        fs::write(&path, intact).unwrap();
        assert_eq!(server.answer(CHAT, &chat(json!({"model": "bad"}))).await["choices"], good["choices"]);
    }
}

#[tokio::test]
async fn a_model_that_cannot_fit_is_refused_with_the_context_that_would() {
    let server = Server::tiny(&["--memory", "2MiB"]).await;
    server.refuses(CHAT, chat(json!({})), 503, "(`deviceMemory` in a GpuPool), or set --max-context").await;
    assert!(server.status().await["models"][0]["error"].is_string());
}

#[tokio::test]
async fn a_bad_command_line_names_its_remedy() {
    let taken = Server::tiny(&[]).await;
    for (arguments, mention) in [
        (&["serve", "a/m", "b/m"][..], "NAME=SOURCE"),
        (&["serve", "gs://b/m"], "s3://bucket/prefix"),
        (&["serve", "a/m", "--kernels", "sparc"], "portable"),
        (&["serve", "a/m", "--listen", &taken.url["http://".len()..]], "--listen"),
        (&["push", "a/m", "/folder"], "only S3"),
    ] {
        let (succeeded, output) = run(arguments, &Vec::new()).await;
        assert!(!succeeded && output.contains(mention), "{output}");
    }
}
