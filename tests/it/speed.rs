//! The choices in a `Model` that trade memory or smoothness for speed.

use serde_json::{Value, json};

use crate::harness::*;

#[tokio::test]
async fn int8_and_a_draft_model_are_planned_served_and_cached_apart() {
    let (folder, granite) = (tempfile::tempdir().unwrap(), fixture("granite").display().to_string());
    let drafted_by = |name| json!({"speculation": {"draftSource": fixture(name)}});
    let specs = [
        ("plain", json!({})),
        ("int8", json!({"quantization": "int8", "maxPrefillChunk": 8})),
        ("drafted", drafted_by("qwen3")),
        ("misspelt", drafted_by("mistral")),
        ("missing", drafted_by("none")),
    ];
    let manifests = specs.map(|(name, spec)| {
        let spec = with(spec, json!({"source": granite}));
        json!({"apiVersion": "rouse.dev/v1alpha1", "kind": "Model", "metadata": {"name": name}, "spec": spec})
            .to_string()
    });
    let (file, cache) = (folder.path().join("models.yaml"), folder.path().join("cache"));
    std::fs::write(&file, manifests.join("\n---\n")).unwrap();
    let flags = ["-f", file.to_str().unwrap(), "--cache-dir", cache.to_str().unwrap(), "--release-after", "100ms"];
    let server = Server::start(&flags, &Vec::new()).await;
    let body =
        |model| json!({"model": model, "prompt": [1, 2, 3], "max_tokens": 40, "temperature": 0, "ignore_eos": true});

    let (mut texts, draft) = (Vec::new(), fixture("qwen3").display().to_string());
    for (name, flags) in
        [("plain", &[][..]), ("int8", &["--quantization", "int8"]), ("drafted", &["--draft-source", &draft])]
    {
        let response = server.post(COMPLETIONS, body(name)).await;
        assert_eq!(response.headers()["x-rouse-tier"], "remote", "{name}");
        texts.push(response.json::<Value>().await.unwrap()["choices"][0]["text"].as_str().unwrap().to_owned());
        let own = |status: &Value| {
            status["models"].as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap()
        };
        let status = server.until_status(|status| own(status)["tier"] == "cached").await;
        let (_, plan) = run(&[&["plan", &granite, "--json"], flags].concat(), &Vec::new()).await;
        assert_eq!(
            serde_json::from_str::<Value>(&plan).unwrap()["total_bytes"],
            own(&status)["memory"]["predicted_bytes"]
        );
        assert_eq!(server.answer(COMPLETIONS, &body(name)).await["choices"][0]["text"], texts[texts.len() - 1]);
    }
    assert_eq!(texts[0], texts[2]);
    let mut sizes: Vec<u64> =
        std::fs::read_dir(cache).unwrap().map(|it| it.unwrap().metadata().unwrap().len()).collect();
    sizes.sort();
    assert!(sizes.len() == 3 && 10 * sizes[0] < 6 * sizes[1] && 10 * sizes[2] > 17 * sizes[1], "{sizes:?}");

    server.refuses(COMPLETIONS, body("misspelt"), 503, "tokens differently is not supported; take a smaller").await;
    server.refuses(COMPLETIONS, body("missing"), 503, "its draft model cannot be used").await;
}

#[tokio::test]
async fn known_tools_take_each_requests_own_choices_and_each_models_own_template() {
    let models = ["granite", "mistral"].map(|name| format!("{name}={}", fixture(name).display()));
    let server = Server::start(&[&models[0], &models[1]], &Vec::new()).await;
    let tools = ["first", "second"].map(|name| json!({"type": "function", "function": {"name": name}}));
    for name in ["first", "second", "first"] {
        let choice = json!({"type": "function", "function": {"name": name}});
        let body = chat(json!({"model": "granite", "tools": tools, "tool_choice": choice, "max_tokens": 200}));
        let reply = server.answer(CHAT, &body).await;
        assert_eq!(reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"], name, "{reply}");
    }
    let fresh = Server::start(&[&models[1]], &Vec::new()).await;
    let body = chat(json!({"model": "mistral", "tools": tools}));
    assert_eq!(server.answer("/tokenize", &body).await, fresh.answer("/tokenize", &body).await);
}
