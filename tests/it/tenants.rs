//! What each API key may do.

use reqwest::{Client, Method};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;

struct Tenants {
    server: Server,
    keys: Vec<String>,
    _folder: TempDir,
}

impl Tenants {
    /// The models `m` and `secret`, and a key with each of these flags.
    async fn start(terms: &[&str], flags: &[&str]) -> Self {
        let folder = long_context();
        let (file, mut keys) = (folder.path().join("keys.yaml").display().to_string(), Vec::new());
        for (index, terms) in terms.iter().enumerate() {
            let command = format!("keys create k{index} --file {file} {terms}");
            let (succeeded, key) = run(&Vec::from_iter(command.split_whitespace()), &Vec::new()).await;
            assert!(succeeded, "{key}");
            keys.push(key.trim().to_owned());
        }
        let [m, secret] = ["m", "secret"].map(|name| format!("{name}={}", folder.path().display()));
        let server = Server::start(&[&[&m, &secret, "--api-keys", &file], flags].concat(), &Vec::new()).await;
        Self { server, keys, _folder: folder }
    }

    async fn send(&self, key: usize, path: &str, body: Value) -> reqwest::Response {
        let (client, url) = (Client::builder().no_proxy().build().unwrap(), format!("{}{path}", self.server.url));
        let request = if body.is_null() { client.get(url) } else { client.request(Method::POST, url).json(&body) };
        request.bearer_auth(&self.keys[key]).send().await.unwrap()
    }

    async fn complete(&self, key: usize, more: Value) -> reqwest::Response {
        self.send(key, COMPLETIONS, with(json!({"model": "m", "prompt": vec![7; 40], "max_tokens": 1}), more)).await
    }

    async fn endless(&self, key: usize) -> reqwest::Response {
        self.complete(key, json!({"max_tokens": 1 << 20, "ignore_eos": true, "stream": true})).await
    }
}

#[tokio::test]
async fn a_key_neither_sees_nor_wakes_a_model_that_it_may_not_use() {
    let tenants = Tenants::start(&["--models m,other-*", ""], &[]).await;
    for (path, body, status) in [
        ("/v1/models", Value::Null, 200),
        ("/v1/models/absent", Value::Null, 404),
        ("/status", Value::Null, 403),
        ("/metrics", Value::Null, 403),
        ("/savings", Value::Null, 403),
        ("/models/m/wake", json!({}), 403),
        ("/models/m/park", json!({}), 403),
        ("/ui", Value::Null, 200),
    ] {
        let response = tenants.send(0, path, body).await;
        assert!(response.status() == status && !response.text().await.unwrap().contains("secret"), "{path}");
    }
    for (path, body) in [
        ("/v1/models/NAME", "null"),
        ("/models/NAME/v1/models", "null"),
        ("/models/NAME/v1/completions", r#"{"prompt": "a"}"#),
        (COMPLETIONS, r#"{"model": "NAME", "prompt": "a"}"#),
        ("/tokenize", r#"{"model": "NAME", "prompt": "a"}"#),
    ] {
        let ask = async |name| {
            let body = serde_json::from_str(&body.replace("NAME", name)).unwrap();
            tenants.send(0, &path.replace("NAME", name), body).await.text().await.unwrap().replace(name, "NAME")
        };
        assert_eq!(ask("secret").await, ask("absent").await, "{path}");
    }
    assert!(!tenants.server.log().contains("worker started"));
    assert_eq!(tenants.complete(0, json!({})).await.status(), 200);
    assert_eq!(tenants.complete(1, json!({"model": "secret"})).await.status(), 200);
}

#[tokio::test]
async fn only_keys_that_name_one_tenant_share_a_prefix() {
    let (tenants, mut found) = (Tenants::start(&["--tenant k1", "", "--tenant k1"], &[]).await, Vec::new());
    for key in 0..3 {
        let reply: Value = tenants.complete(key, json!({})).await.json().await.unwrap();
        found.push(reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone());
    }
    assert_eq!(found, [0, 0, 39]);
}

#[tokio::test]
async fn each_limit_of_a_key_lets_it_so_far_and_names_itself() {
    let tenants =
        Tenants::start(&["--requests-per-minute 2", "--tokens-per-minute 45", "--max-concurrency 2"], &[]).await;
    for (key, field) in [(2, "maxConcurrency"), (0, "requestsPerMinute"), (1, "tokensPerMinute")] {
        let taken = [tenants.endless(key).await, tenants.endless(key).await];
        let refused = tenants.endless(key).await;
        assert!(taken.iter().all(|it| it.status() == 200) || key == 1 && taken[0].status() == 200, "{field}");
        assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"), "{field}");
        assert!(refused.text().await.unwrap().contains(field));
    }
    eventually("its places", async || tenants.complete(2, json!({})).await.error_for_status().ok()).await;
}

#[tokio::test]
async fn a_key_is_answered_while_another_floods_the_model_without_end() {
    let tenants = Tenants::start(&["", ""], &["--max-batch", "4"]).await;
    tenants.complete(1, json!({})).await;
    let flood = futures::future::join_all((0..30).map(async |_| {
        let _stream = tenants.endless(0).await;
        std::future::pending::<()>().await;
    }));
    let visitor = async {
        let is_flooded = async || {
            let status: Value = tenants.send(1, "/status", Value::Null).await.json().await.unwrap();
            (status["models"][0]["requests"] == json!({"waiting": 27, "running": 3})).then_some(())
        };
        eventually("the flood", is_flooded).await;
        assert_eq!(tenants.complete(1, json!({"prompt": vec![8; 600]})).await.status(), 200);
    };
    tokio::select! { _ = flood => {}, () = visitor => {} }
}
