//! Tiers, several models on little memory, and several workers.

use std::path::Path;

use futures::future::join_all;
use serde_json::{Value, json};

use crate::harness::*;

/// The first answer's tier, and its `Server-Timing`.
async fn wake(server: &Server, request: &Value) -> (String, Value, Vec<(String, f64)>) {
    let response = server.post(CHAT, request).await.error_for_status().unwrap();
    let header = |name: &str| response.headers()[name].to_str().unwrap().to_owned();
    let stage =
        |entry: &str| entry.split_once(";dur=").map(|(name, ms)| (name.to_owned(), ms.parse().unwrap())).unwrap();
    let (tier, timing) = (header("x-rouse-tier"), header("server-timing").split(", ").map(stage).collect());
    (tier, response.json().await.unwrap(), timing)
}

pub async fn total_bytes(model: &Path) -> u64 {
    let (_, plan) = run(&["plan", "--json", model.to_str().unwrap()], &Vec::new()).await;
    serde_json::from_str::<Value>(&plan).unwrap()["total_bytes"].as_u64().unwrap()
}

#[tokio::test]
async fn a_model_answers_alike_from_every_tier_and_the_wait_is_explained() {
    let cache = tempfile::tempdir().unwrap();
    let cache_flag = format!("--cache-dir={}", cache.path().display());
    let server = Server::tiny(&["--park-after", "200ms", "--release-after", "3s", &cache_flag]).await;
    let request = chat(json!({"logprobs": true, "response_format": {"type": "json_object"}}));
    let mut first = None;
    for (tier, waits_for_worker) in [("remote", true), ("parked", false), ("cached", true)] {
        server
            .until_status(|status| {
                status["models"][0]["tier"] == tier && (status["workers"] == json!([])) == waits_for_worker
            })
            .await;
        let (found, reply, timing) = wake(&server, &request).await;
        assert_eq!((found.as_str(), &reply["choices"]), (tier, &*first.get_or_insert(reply["choices"].clone())));
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(0), tier == "parked");
        let names: Vec<&str> = timing.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["prepare", "router", "queue", "worker-start", "fetch", "load", "prefill", "decode"]);
        assert_eq!(
            [3, 4, 6].map(|stage| timing[stage].1 > 0.0),
            [waits_for_worker, waits_for_worker, true],
            "{timing:?}"
        );
    }
    drop(server);

    // The cache outlasts the server, and a damaged entry is replaced rather than served.
    let entry = std::fs::read_dir(cache.path()).unwrap().next().unwrap().unwrap().path();
    let intact = std::fs::read(&entry).unwrap();
    std::fs::write(&entry, [&[!intact[0]], &intact[1..]].concat()).unwrap();
    let server = Server::tiny(&[&cache_flag]).await;
    server.until_status(|status| status["models"][0]["tier"] == "cached").await;
    assert_eq!(Some(server.answer(CHAT, &request).await["choices"].take()), first);
    eventually("a new entry", async || (std::fs::read(&entry).ok()? == intact).then_some(())).await;
    assert!(server.log().contains("checksum is wrong"));
}

#[tokio::test]
async fn six_models_share_room_for_two() {
    let families = ["granite", "granite3", "llama", "mistral", "qwen2", "qwen3"];
    let mut sizes = join_all(families.map(async |family| total_bytes(&fixture(family)).await)).await;
    sizes.sort_unstable();
    let memory = sizes[4] + sizes[5];
    assert!(sizes[..3].iter().sum::<u64>() > memory);
    let sources = families.map(|family| fixture(family).display().to_string());
    let start = async |flags: &[&str]| {
        Server::start(&[&sources.each_ref().map(String::as_str), flags].concat(), &Vec::new()).await
    };
    let send = async |server: &Server, index: usize| {
        let request = json!({"model": families[index % 6], "prompt": vec![index; 1 + index], "seed": index, "max_tokens": 30, "logprobs": 0});
        server.answer(COMPLETIONS, &request).await["choices"].take()
    };
    let roomy = start(&[]).await;
    let alone = join_all((0..120).map(|index| send(&roomy, index))).await;

    let cramped = start(&["--memory", &memory.to_string(), "--host-memory", "2MiB", "--min-residency", "50ms"]).await;
    // Each client calls the models in an order of its own.
    let client = async |first: usize| {
        for index in (0..15).map(|turn| (first * 15 + turn) * 7 % 120) {
            assert_eq!(send(&cramped, index).await, alone[index]);
        }
    };
    let audit = async {
        loop {
            for worker in cramped.status().await["workers"].as_array().unwrap() {
                let on_device =
                    |it: &&Value| ["loading", "serving", "parking"].contains(&it["state"].as_str().unwrap());
                assert!(worker["models"].as_array().unwrap().iter().filter(on_device).count() <= 2, "{worker}");
                assert!(worker["host_memory"]["used_bytes"].as_u64().unwrap() <= 2 << 20, "{worker}");
            }
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    tokio::select! { _ = join_all((0..8).map(client)) => {}, () = audit => {} }
    assert_eq!(cramped.log().matches("worker started").count(), 1);
}

#[tokio::test]
async fn a_busy_model_keeps_its_worker_while_another_can_start_and_else_gives_way() {
    let folder = long_context();
    let sources = ["m", "n", "o"].map(|name| format!("{name}={}", folder.path().display()));
    let memory = total_bytes(folder.path()).await.to_string();
    let flags = ["--workers", "2", "--memory", &memory, "--min-residency", "100ms"];
    let server = Server::start(&[&sources.each_ref().map(String::as_str)[..], &flags].concat(), &Vec::new()).await;
    let never_idle = async |model: &str| {
        let request = chat(json!({"model": model, "max_tokens": 200, "ignore_eos": true}));
        loop {
            server.answer(CHAT, &request).await;
        }
    };
    let visitor = async {
        server
            .until_status(|status| status["models"][0]["replicas"] == 1 && status["models"][1]["replicas"] == 1)
            .await;
        server.answer(CHAT, &chat(json!({"model": "o"}))).await;
        let (succeeded, shown) = run(&["ps", "--url", &server.url], &Vec::new()).await;
        assert!(succeeded && shown.matches("worker-").count() == 2 && shown.contains("o ("), "{shown}");
    };
    tokio::select! { _ = join_all(["m", "m", "n", "n"].map(never_idle)) => {}, () = visitor => {} }
}

#[tokio::test]
async fn a_model_that_cannot_load_backs_off_and_says_for_how_long() {
    let server = Server::start(&["m=/absent/model"], &Vec::new()).await;
    let mut pauses = Vec::new();
    while pauses.len() < 7 {
        let response = server.post(CHAT, chat(json!({}))).await;
        pauses.push(response.headers()["retry-after"].to_str().unwrap().to_owned());
        assert!(response.status() == 503 && response.text().await.unwrap().contains("/absent/model"));
    }
    assert_eq!((pauses[0].as_str(), pauses[6].as_str()), ("1", "4"));
    server.until_metric(r#"rouse_load_failures_total{model="m"} 5"#).await;
    assert!(run(&["ps", "--url", &server.url], &Vec::new()).await.1.contains("m: cannot use /absent/model"));
}

#[tokio::test]
async fn workers_that_fill_one_cache_together_leave_one_entry_and_a_cache_that_cannot_be_written_costs_no_answer() {
    let (cache, request) = (tempfile::tempdir().unwrap(), chat(json!({"logprobs": true})));
    let serve = async |folder: &Path| {
        let server = Server::tiny(&["--cache-dir", folder.to_str().unwrap(), "--park-after", "1ms"]).await;
        let first = server.answer(CHAT, &request).await["choices"].take();
        server.until_status(|status| status["models"][0]["tier"] == "parked").await;
        assert_eq!(server.answer(CHAT, &request).await["choices"], first);
        (first, server.log())
    };
    let together = join_all([cache.path(); 3].map(serve)).await;
    assert_eq!(std::fs::read_dir(cache.path()).unwrap().count(), 1);
    let (later, unwritable) = tokio::join!(serve(cache.path()), serve(Path::new("/dev/full/cache")));
    assert!(later.1.contains(r#"from="cached""#) && unwritable.1.contains("cannot cache it"));
    assert!(together.iter().chain([&unwritable]).all(|(choices, _)| *choices == later.0));
}
