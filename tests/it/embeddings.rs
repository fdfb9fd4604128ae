//! `/v1/embeddings`, and routing tools by them.

use serde_json::{Value, json};

use crate::agents::{Agents, ring, with_result};
use crate::harness::*;

const EMBEDDINGS: &str = "/v1/embeddings";
const TOOLS: [&str; 6] = ["ring_bell", "brew_tea", "lock_door", "send_mail", "play_song", "find_keys"];

fn expected() -> Vec<Value> {
    serde_json::from_slice(&std::fs::read(fixture("bert").join("expected.json")).unwrap()).unwrap()
}

fn assert_near(got: &Value, want: &Value) {
    let [got, want] = [got, want].map(|it| serde_json::from_value::<Vec<f32>>(it.clone()).unwrap());
    assert!(got.len() == want.len() && got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-2), "{got:?} {want:?}");
}

#[tokio::test]
async fn embeddings_are_those_of_transformers_in_order_and_bad_input_wakes_nothing() {
    let [bert, granite] = ["bert", "granite"].map(|name| format!("{name}={}", fixture(name).display()));
    let (server, cases) = (Server::start(&[&bert, &granite], &Vec::new()).await, expected());
    let ask = |more| with(json!({"model": "bert", "input": "the"}), more);
    for (more, mention) in [
        (json!({"input": null}), "`input` must be a text"),
        (json!({"input": []}), "1 to 2048"),
        (json!({"input": vec!["a"; 2049]}), "1 to 2048"),
        (json!({"input": {"text": "a"}}), "a list of token ids"),
        (json!({"input": ["a", []]}), "`input[1]` must not be empty"),
        (json!({"input": [1, 9999]}), "the token 9999"),
        (json!({"input": ["a", "the ".repeat(89)]}), "`input[1]` has at least 91 tokens"),
        (json!({"input": "a".repeat(70_000)}), "more than 65536 bytes"),
        (json!({"dimensions": 8}), "`dimensions` is not supported"),
        (json!({"encoding_format": "hex"}), "`encoding_format`"),
        (json!({"truncate_prompt_tokens": 0}), "1 or more"),
        (json!({"model": "granite"}), "name an embedding model"),
    ] {
        server.refuses(EMBEDDINGS, ask(more), 400, mention).await;
    }
    server.refuses(CHAT, chat(json!({"model": "bert"})), 400, "use /v1/embeddings").await;
    assert_eq!(server.worker().await, None);

    let many = || cases.iter().cycle().take(50);
    let tokens: usize = many().map(|case| case["tokens"].as_array().unwrap().len()).sum();
    for form in ["text", "tokens"] {
        let input: Value = many().map(|case| case[form].clone()).collect();
        let reply = server.answer(EMBEDDINGS, &ask(json!({"input": input}))).await;
        assert_eq!(reply["usage"], json!({"prompt_tokens": tokens, "total_tokens": tokens}));
        for (index, case) in many().enumerate() {
            assert_eq!(reply["data"][index]["index"], index);
            assert_near(&reply["data"][index]["embedding"], &case["mean"]);
        }
    }
    server.until_metric(&format!("rouse_prompt_tokens_total{{model=\"bert\"}} {}", 2 * tokens)).await;
    assert_eq!(server.answer(EMBEDDINGS, &ask(json!({"input": "[SEP]"}))).await["usage"]["prompt_tokens"], 7);
    let cut = ask(json!({"input": "the ".repeat(50_000), "truncate_prompt_tokens": -1}));
    let whole = ask(json!({"input": "the ".repeat(88)}));
    assert_eq!(server.answer(EMBEDDINGS, &cut).await, server.answer("/models/bert/v1/embeddings", &whole).await);
}

#[tokio::test]
async fn the_files_of_sentence_transformers_set_the_pooling_and_the_context_or_are_refused() {
    for (file, content, refusal) in [
        ("1_Pooling/config.json", json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}), None),
        ("1_Pooling/config.json", json!({"pooling_mode": "max"}), Some((503, "pooling by max"))),
        ("modules.json", json!([{"type": "sentence_transformers.models.Dense"}]), Some((503, "`Dense`"))),
        ("sentence_bert_config.json", json!({"max_seq_length": 6}), Some((400, "length is 6 tokens"))),
    ] {
        let (folder, case) = (copy_of("bert"), &expected()[1]);
        std::fs::create_dir(folder.path().join("1_Pooling")).unwrap();
        std::fs::write(folder.path().join(file), content.to_string()).unwrap();
        let server = Server::start(&[&format!("m={}", folder.path().display())], &Vec::new()).await;
        let request = json!({"model": "m", "input": case["text"]});
        match refusal {
            Some((status, mention)) => server.refuses(EMBEDDINGS, request, status, mention).await,
            None => assert_near(&server.answer(EMBEDDINGS, &request).await["data"][0]["embedding"], &case["first"]),
        }
    }
}

/// The tiny BERT knows no meanings, so a question is worded just as its tool is.
fn about(tool: &str) -> Value {
    json!({"role": "user", "content": format!("{}: it", tool.replace('_', " "))})
}

fn with_catalogue(model: &str, tool: &str) -> Value {
    let tools = TOOLS.map(|name| json!({"type": "function", "function": {"name": name, "description": "it"}}));
    with(ring(model), json!({"tools": tools, "messages": [about(tool)]}))
}

/// The requests to `bert`, once that many to `m` have been metered.
async fn times_embedded(agents: &Agents, answered: u8) -> f64 {
    let embedded = async || {
        let metrics = agents.text(0, "/metrics", &Value::Null).await;
        let requests = |model: &str| {
            let own = metrics.lines().filter(|it| it.starts_with("rouse_usage_requests_total") && it.contains(model));
            own.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
        };
        (requests(r#""m""#) == f64::from(answered)).then(|| requests(r#""bert""#))
    };
    eventually("the meter", embedded).await
}

#[tokio::test]
async fn routing_shows_and_allows_the_nearest_tools_and_keeps_those_of_earlier_turns() {
    let models = [("m", "capture: true\n  tools: {routing: {model: bert, topTools: 1}}"), ("bert", "")];
    let agents = Agents::start(&models, &[], &Vec::new()).await;
    // This key has no right to the embedding model itself.
    let request = with_catalogue("m", "lock_door");
    let first = agents.answer(1, &request).await;
    assert_eq!(first["applied"]["routing"], json!({"offered": 6, "shown": ["lock_door"]}));
    assert_eq!(first["choices"][0]["message"]["tool_calls"][0]["function"]["name"], "lock_door");
    let prompt = agents.capture(1, &first).await.to_string();
    assert_eq!(TOOLS.into_iter().filter(|name| prompt.contains(name)).collect::<Vec<_>>(), ["lock_door"]);

    let mut request = with_result(request, &first, "play_song");
    let second = agents.answer(1, &request).await;
    assert_eq!(second["applied"], first["applied"]);
    assert!(
        second["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() >= first["usage"]["prompt_tokens"].as_u64()
    );

    request["messages"].as_array_mut().unwrap().push(about("ring_bell"));
    request["tool_choice"] = json!({"type": "function", "function": {"name": "find_keys"}});
    let third = agents.answer(1, &request).await;
    assert_eq!(third["applied"]["routing"]["shown"], json!(["ring_bell", "lock_door", "find_keys"]));
    assert!(agents.answer(1, &ring("m")).await["applied"].is_null());
    // The later question was known too, as a tool's summary.
    assert_eq!(times_embedded(&agents, 4).await, 1.0);
}

#[tokio::test]
async fn requests_that_bring_the_same_catalogue_together_have_it_embedded_once() {
    let agents =
        Agents::start(&[("m", "tools: {routing: {model: bert, topTools: 1}}"), ("bert", "")], &[], &Vec::new()).await;
    let requests = TOOLS.map(|tool| with_catalogue("m", tool));
    futures::future::join_all(requests.iter().map(|request| agents.answer(0, request))).await;
    assert_eq!(times_embedded(&agents, 6).await, 1.0);
}

#[tokio::test]
async fn without_a_usable_embedding_model_all_tools_are_shown_and_the_reply_or_the_status_says_why() {
    let models = [("m", "tools: {routing: {model: n, topTools: 1}}"), ("n", "tools: {routing: {model: gone}}")];
    let agents = Agents::start(&models, &[], &Vec::new()).await;
    let (failed, off) =
        (agents.answer(0, &with_catalogue("m", "it")).await, agents.answer(0, &with_catalogue("n", "it")).await);
    assert_eq!(failed["applied"]["routing"], json!({"offered": 6, "error": "wrong_kind_of_model"}));
    assert_eq!(failed["usage"]["prompt_tokens"], off["usage"]["prompt_tokens"]);
    assert!(agents.model("n").await["warning"].as_str().unwrap().contains("routing is off"));
}
