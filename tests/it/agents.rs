//! What a `Model` may ask for its agents: waiting for tools, slim schemas, remembered results, a cascade and regions.

use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::manifests::manifest;
use crate::pool::total_bytes;
use crate::tools::assert_fits;

/// A server with the keys `k0`, which may use every model, and `k1`, which may use those that begin with `m`.
pub struct Agents {
    pub server: Server,
    keys: Vec<String>,
    _folder: TempDir,
}

impl Agents {
    /// Each model is the tiny Granite, or the tiny BERT if its name says so, with more of its spec.
    pub async fn start(models: &[(&str, &str)], flags: &[&str], variables: &Variables) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [models_file, keys_file] =
            ["models.yaml", "keys.yaml"].map(|name| folder.path().join(name).display().to_string());
        let source = |name: &str| fixture(if name.contains("bert") { "bert" } else { "granite" });
        let manifests: String = models.iter().map(|(name, more)| manifest(name, &source(name), more)).collect();
        std::fs::write(&models_file, manifests).unwrap();
        let mut keys = Vec::new();
        for terms in [&["k0"][..], &["k1", "--models", "m*"]] {
            let (_, key) = run(&[&["keys", "create", "--file", &keys_file], terms].concat(), &Vec::new()).await;
            keys.push(key.trim().to_owned());
        }
        let server = Server::start(&[&["-f", &models_file, "--api-keys", &keys_file], flags].concat(), variables).await;
        Self { server, keys, _folder: folder }
    }

    /// A GET if there is no body.
    pub fn request(&self, key: usize, path: &str, body: &Value) -> RequestBuilder {
        let (client, url) = (Client::builder().no_proxy().build().unwrap(), format!("{}{path}", self.server.url));
        if body.is_null() { client.get(url) } else { client.post(url).json(body) }.bearer_auth(&self.keys[key])
    }

    pub async fn text(&self, key: usize, path: &str, body: &Value) -> String {
        self.request(key, path, body).send().await.unwrap().text().await.unwrap()
    }

    pub async fn json(&self, key: usize, path: &str, body: &Value) -> Value {
        serde_json::from_str(&self.text(key, path, body).await).unwrap()
    }

    pub async fn answer(&self, key: usize, body: &Value) -> Value {
        let reply = self.json(key, CHAT, body).await;
        assert!(reply["error"].is_null(), "{reply}");
        reply
    }

    pub async fn model(&self, name: &str) -> Value {
        let status = self.json(0, "/status", &Value::Null).await;
        status["models"].as_array().unwrap().iter().find(|model| model["name"] == name).unwrap().clone()
    }

    pub async fn capture(&self, key: usize, reply: &Value) -> Value {
        let id = reply["id"].as_str().unwrap().trim_start_matches("chatcmpl-");
        self.json(key, &format!("/v1/captures/{id}"), &Value::Null).await
    }
}

/// It is answered with one call of `ring`, which has no arguments.
pub fn ring(model: &str) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "ring"}}]);
    let eager = json!({CALL_TOKEN: 100, END_TOKEN: -100});
    chat(json!({"model": model, "tools": tools, "logit_bias": eager, "parallel_tool_calls": false, "max_tokens": 200}))
}

/// The request that follows a reply with one call.
pub fn with_result(mut request: Value, reply: &Value, result: &str) -> Value {
    let said = &reply["choices"][0]["message"];
    let result = json!({"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": result});
    request["messages"].as_array_mut().unwrap().extend([said.clone(), result]);
    request
}

#[tokio::test]
async fn a_model_keeps_its_room_while_its_caller_runs_a_tool_and_gives_it_up_after_the_answer() {
    let memory = total_bytes(&fixture("granite")).await.to_string();
    let models = [("m", "scaling: {toolWait: 1h}"), ("n", ""), ("o", "scaling: {toolWait: 0s}")];
    let agents =
        Agents::start(&models, &["--memory", &memory, "--min-residency", "1h", "--park-after", "1h"], &Vec::new())
            .await;
    agents.answer(0, &ring("o")).await;
    let first = agents.answer(0, &ring("m")).await;
    let other = chat(json!({"model": "n"}));
    let mut other = Box::pin(agents.answer(0, &other));
    let waited = async {
        eventually("it to wait", async || (agents.model("n").await["waits_for_room"] == true).then_some(())).await;
        // Several times as long as an idle model is left alone.
        tokio::time::sleep(std::time::Duration::from_millis(600)).await;
    };
    tokio::select! { _ = &mut other => panic!("it has taken the room"), () = waited => {} }
    let last = with(with_result(ring("m"), &first, "rung"), json!({"tool_choice": "none", "max_tokens": 3}));
    assert_eq!(agents.request(0, CHAT, &last).send().await.unwrap().headers()["x-rouse-tier"], "serving");
    tokio::time::timeout(std::time::Duration::from_secs(60), other).await.unwrap();
}

#[tokio::test]
async fn slim_schemas_are_shown_only_where_asked_for_and_the_whole_ones_still_bind() {
    let agents = Agents::start(&[("m", "tools: {slimSchemas: true}"), ("n", "")], &[], &Vec::new()).await;
    let mut schema = with(crate::tools::schema(), json!({"title": "Order"}));
    schema["properties"]["cups"]["title"] = "Cups".into();
    let tools = json!([{"type": "function", "function": {"name": "tea.serve", "parameters": schema}}]);
    let mut counts = Vec::new();
    for (model, applied) in [("m", json!({"slimmed_schemas": true})), ("n", Value::Null)] {
        let request = with(ring(model), json!({"tools": tools, "temperature": 1, "seed": 1}));
        let reply = agents.answer(0, &request).await;
        let arguments = reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
        assert_fits(&("tea.serve".into(), arguments.into()));
        assert_eq!(reply["applied"], applied);
        assert_eq!(agents.json(0, "/tokenize", &request).await["count"], reply["usage"]["prompt_tokens"]);
        counts.push(reply["usage"]["prompt_tokens"].as_u64().unwrap());
    }
    assert!(counts[0] + 40 < counts[1], "{counts:?}");
    assert_eq!(agents.answer(0, &ring("m")).await["applied"], Value::Null);
}

#[tokio::test]
async fn a_result_that_its_client_calls_an_error_is_not_remembered() {
    let models = [("m", "tools: {resultCache: [{name: ring, lifetime: 1h}]}")];
    let agents = Agents::start(&models, &[], &Vec::new()).await;
    let send = async |body: &Value| {
        let request = Client::builder().no_proxy().build().unwrap().post(format!("{}/v1/messages", agents.server.url));
        request.header("x-api-key", &agents.keys[0]).json(body).send().await.unwrap().json::<Value>().await.unwrap()
    };
    let choice = json!({"type": "auto", "disable_parallel_tool_use": true});
    let asking = with(ring("m"), json!({"tools": [{"name": "ring"}], "tool_choice": choice}));
    let said = send(&asking).await["content"].take();
    for (is_error, remembered) in [(true, Value::Null), (false, json!("it rang"))] {
        let result =
            json!({"type": "tool_result", "tool_use_id": said[0]["id"], "content": "it rang", "is_error": is_error});
        let messages = json!([asking["messages"][0], {"role": "assistant", "content": said}, {"role": "user", "content": [result]}]);
        let answered = send(&with(asking.clone(), json!({"messages": messages, "max_tokens": 1}))).await;
        assert_eq!(answered["stop_reason"], "max_tokens");
        assert_eq!(send(&asking).await["applied"]["remembered_calls"][0]["result"], remembered);
    }
}

#[tokio::test]
async fn a_result_is_remembered_for_its_own_key_and_lifetime_and_a_repeated_call_reaches_the_client() {
    let cached =
        |name, lifetime| format!("capture: true\n  tools: {{resultCache: [{{name: {name}, lifetime: {lifetime}}}]}}");
    let specs = [cached("ring", "1h"), cached("ring", "1ms"), cached("other", "1h")];
    let agents =
        Agents::start(&[("m", &specs[0]), ("m-brief", &specs[1]), ("m-other", &specs[2])], &[], &Vec::new()).await;
    for model in ["m", "m-brief", "m-other"] {
        let first = agents.answer(0, &ring(model)).await;
        assert_eq!(first["applied"], Value::Null);
        agents
            .answer(
                0,
                &with(with_result(ring(model), &first, "it rang"), json!({"tool_choice": "none", "max_tokens": 1})),
            )
            .await;
    }
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "ring"}}});
    for (key, request) in [
        (1, ring("m")),
        (0, ring("m-brief")),
        (0, ring("m-other")),
        (0, with(ring("m"), json!({"user": "another"}))),
        (0, with(ring("m"), json!({"n": 2}))),
        (0, with(ring("m"), named)),
        (0, with(ring("m"), json!({"tool_choice": "required"}))),
    ] {
        let reply = agents.answer(key, &request).await;
        assert!(
            reply["applied"].is_null() && !agents.capture(key, &reply).await.to_string().contains("it rang"),
            "{request}"
        );
    }

    let reply = agents.answer(0, &ring("m")).await;
    let [call] = &reply["applied"]["remembered_calls"].as_array().unwrap()[..] else { panic!("{reply}") };
    assert_eq!([&call["name"], &call["result"]], ["ring", "it rang"]);
    assert_eq!(reply["choices"][0]["message"]["tool_calls"].as_array().unwrap().len(), 1);
    let generations = agents.capture(0, &reply).await["generations"].take();
    let shown =
        generations.as_array().unwrap().iter().map(|it| it["prompt"].as_str().unwrap().contains("tool\nit rang"));
    assert_eq!(shown.collect::<Vec<_>>(), [false, true]);
    let alone = agents.answer(1, &ring("m")).await;
    assert!(reply["usage"]["prompt_tokens"].as_u64() > alone["usage"]["prompt_tokens"].as_u64().map(|it| 2 * it));

    let chunks = events(&agents.text(0, CHAT, &with(ring("m"), json!({"stream": true}))).await);
    assert_eq!(
        [joined(&chunks, "/delta/tool_calls/0/function/name"), joined(&chunks, "/finish_reason")],
        ["ring", "tool_calls"]
    );
    assert_eq!(chunks.last().unwrap()["applied"]["remembered_calls"][0]["result"], "it rang");

    // With a result that overflows the context, the client gets the call that it would have been spared.
    agents.json(0, CHAT, &with_result(ring("m"), &reply, &"z".repeat(3000))).await;
    let reply = agents.answer(0, &ring("m")).await;
    assert_eq!((&reply["applied"], &reply["usage"]["prompt_tokens"]), (&Value::Null, &alone["usage"]["prompt_tokens"]));
    assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls");
}

#[tokio::test]
async fn a_cascade_wakes_the_large_model_only_for_text_doubt_or_a_failure_of_the_small_one() {
    let behind = |small, confidence| format!("tools: {{cascade: {{model: {small}, minConfidence: {confidence}}}}}");
    let (trusting, strict, overflowing, absent) =
        (behind("s", 0), behind("s", 1), behind("short", 0), behind("typo", 0));
    let bound = format!("{trusting}\n  regions: [eu]");
    let models = [
        ("s", ""),
        ("short", "maxContext: 20"),
        ("m", &*trusting),
        ("m-strict", &*strict),
        ("m-long", &*overflowing),
        ("m-absent", &*absent),
        ("m-bound", &*bound),
    ];
    let agents = Agents::start(&models, &["--region", "eu"], &Vec::new()).await;
    let ask = async |request: Value| {
        let response = agents.request(1, CHAT, &request).send().await.unwrap().error_for_status().unwrap();
        let author = response.headers()["x-rouse-model"].to_str().unwrap().to_owned();
        (author, response.json::<Value>().await.unwrap())
    };
    let (author, reply) = ask(ring("m")).await;
    assert_eq!((&*author, &reply["applied"]["cascade"]["answered"]), ("s", &json!(true)));
    assert!(reply["choices"][0]["logprobs"].is_null() && reply["choices"][0]["finish_reason"] == "tool_calls");
    assert_eq!(agents.model("m").await["tier"], "remote");

    let text = with(ring("m"), json!({"logit_bias": {"65": 100}, "max_tokens": 4}));
    for (request, is_scored, error) in
        [(text, false, None), (ring("m-strict"), true, None), (ring("m-long"), false, Some("context_length_exceeded"))]
    {
        let (author, reply) = ask(request.clone()).await;
        let verdict = &reply["applied"]["cascade"];
        assert_eq!((&request["model"], &verdict["answered"]), (&json!(author), &json!(false)));
        assert_eq!((verdict["confidence"].is_number(), verdict["error"].as_str()), (is_scored, error));
    }
    for (request, warning) in
        [(chat(json!({})), ""), (ring("m-absent"), "no model `typo`"), (ring("m-bound"), "outside its regions")]
    {
        let (author, reply) = ask(request.clone()).await;
        assert_eq!((&request["model"], &reply["applied"]), (&json!(author), &Value::Null));
        let shown = agents.model(&author).await["warning"].as_str().unwrap_or_default().to_owned();
        assert!(shown.contains(warning) && shown.is_empty() == warning.is_empty(), "{shown}");
    }
}

#[tokio::test]
async fn a_small_model_without_room_takes_only_half_of_the_wait() {
    let large =
        "priority: 1\n  scaling: {minReplicas: 1, maxWait: 4s}\n  tools: {cascade: {model: s, minConfidence: 0}}";
    let memory = total_bytes(&fixture("granite")).await.to_string();
    let agents = Agents::start(&[("m", large), ("s", "")], &["--memory", &memory], &Vec::new()).await;
    eventually("it to serve", async || (agents.model("m").await["tier"] == "serving").then_some(())).await;
    let request = ring("m");
    let reply = tokio::time::timeout(std::time::Duration::from_secs(60), agents.answer(0, &request)).await.unwrap();
    assert_eq!(reply["applied"]["cascade"]["error"], "queue_timeout");
}

#[tokio::test]
async fn a_model_is_served_only_in_its_regions_and_leaves_when_they_change() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let write = |regions: &str| {
        std::fs::write(&file, manifest("m", &fixture("granite"), &format!("regions: [{regions}]"))).unwrap()
    };
    write("us, eu");
    let nowhere = Server::start(&["-f", file.path().to_str().unwrap()], &Vec::new()).await;
    nowhere.refuses(CHAT, chat(json!({})), 503, "--region").await;
    assert_eq!(nowhere.worker().await, None);

    let server = Server::start(&["-f", file.path().to_str().unwrap(), "--region", "eu"], &Vec::new()).await;
    server.answer(CHAT, &chat(json!({}))).await;
    write("us");
    server.until_status(|status| status["workers"] == json!([])).await;
    server.refuses(CHAT, chat(json!({})), 503, "none of its `regions`").await;
    write("eu");
    server.until_status(|status| status["models"][0]["error"].is_null()).await;
    server.answer(CHAT, &chat(json!({}))).await;
}
