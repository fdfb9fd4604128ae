//! A checkpoint's chat template is untrusted code.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

/// It does what the only message names, as much as `size` says.
const TEMPLATE: &str = "\
{% set what = messages[0].content %}
{% if what == 'instructions' %}{% for _ in range(size) %}{% for _ in range(1000) %}{% endfor %}{% endfor %}
{% elif what == 'memory' %}{% set all = namespace(text='x' * 1000) %}
{% for _ in range(size) %}{% set all.text = all.text ~ all.text %}{% endfor %}
{% elif what == 'time' %}{% set text = 'é' * 1000000 %}
{% for _ in range(size) %}{% set _ = text | title %}{% endfor %}
{% elif what == 'output' %}{{ ' ' * size }}
{% elif what == 'words' %}{{ raise_exception('x' * size) }}
{% endif %}Hi";

async fn serving(template: &str) -> (Server, tempfile::TempDir) {
    let folder = long_context();
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    (Server::start(&[&format!("m={}", folder.path().display())], &Vec::new()).await, folder)
}

fn asking(what: &str, size: usize) -> serde_json::Value {
    chat(json!({"messages": [{"role": "user", "content": what}], "chat_template_kwargs": {"size": size}}))
}

fn runners(server: &Server) -> Vec<u64> {
    let parent = format!("PPid:\t{}\n", server.child.id().unwrap());
    let has = |pid: u64, file, text: &str| {
        fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|it| it.contains(text))
    };
    let all = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|pid| has(*pid, "status", &parent) && has(*pid, "cmdline", "run-templates")).collect()
}

#[tokio::test]
async fn a_template_past_a_limit_fails_its_request_alone() {
    let (server, _folder) = serving(TEMPLATE).await;
    for (what, within, beyond) in
        [("instructions", 20, 1000), ("memory", 12, 40), ("time", 1, 10_000), ("output", 9, 3 << 20)]
    {
        for path in ["/tokenize", CHAT] {
            server.refuses(path, asking(what, beyond), 400, &format!("its limit of {what}")).await;
            server.answer("/tokenize", &asking(what, within)).await;
        }
    }
    assert!(server.post(CHAT, asking("words", 1 << 20)).await.text().await.unwrap().len() < 1000);
    assert!(server.peak_mebibytes() < 200 && server.worker().await.is_none());

    let kept = std::thread::available_parallelism().unwrap().get().min(8);
    let slow = (0..=kept).map(|_| Box::pin(server.refuses(CHAT, asking("time", 10_000), 400, "its limit of time")));
    let usual = async {
        while runners(&server).len() <= kept {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        server.answer("/tokenize", &asking("", 0)).await
    };
    tokio::select! { biased; _ = futures::future::select_all(slow) => panic!("the other request has waited"), _ = usual => {} }
}

#[tokio::test]
async fn a_template_that_is_too_long_or_too_much_to_compile_leaves_completions_working() {
    let comment = |bytes: usize| format!("{{#{}#}}Hi", " ".repeat(bytes));
    let (server, _folder) = serving(&comment(1_040_000)).await;
    server.answer(CHAT, &chat(json!({}))).await;
    for (template, mention) in
        [(comment(1 << 20), "more than 1048576 bytes"), ("{{ 'x' * 90000000 }}".repeat(50), "its limit of memory")]
    {
        let (server, _folder) = serving(&template).await;
        server.refuses(CHAT, chat(json!({})), 400, mention).await;
        server.answer(COMPLETIONS, &json!({"model": "m", "prompt": "Hi"})).await;
    }
}

#[tokio::test]
async fn a_chat_has_the_same_reply_however_much_of_it_is_known_and_however_long_it_is() {
    let ((server, _folder), (other, _copy)) = tokio::join!(long_server(&[]), long_server(&[]));
    let tools =
        json!([{"type": "function", "function": {"name": "now"}}, {"type": "function", "function": {"name": "later"}}]);
    let named = json!({"type": "function", "function": {"name": "later"}});
    for (words, more) in [
        (1, json!({})),
        (2, json!({"tools": tools})),
        (3, json!({"tools": tools, "tool_choice": named})),
        (4, json!({"guided_choice": ["yes", "no"]})),
        (100, json!({"tools": tools})),
    ] {
        let request = with(chat(more), json!({"messages": [{"role": "user", "content": " weather".repeat(words)}]}));
        let long = with(request.clone(), json!({"ignored": " ".repeat(20_000)}));
        let mut replies = Vec::new();
        for (server, request) in [(&server, &request), (&server, &request), (&other, &long)] {
            let reply = server.answer(CHAT, request).await;
            let parts =
                ["/choices/0/message/content", "/choices/0/message/tool_calls/0/function", "/usage/total_tokens"];
            replies.push(parts.map(|part| reply.pointer(part).cloned()));
        }
        assert!(replies.iter().all(|reply| *reply == replies[2]), "{replies:?}");
    }
}

#[tokio::test]
async fn a_runner_that_stalls_holds_up_no_other_request_and_its_answer_reaches_no_other() {
    let server = Server::tiny(&[]).await;
    let count = async |text: &str| {
        let request = chat(json!({"messages": [{"role": "user", "content": text}]}));
        let counted = server.answer(CHAT, &request).await["usage"]["prompt_tokens"].clone();
        assert_eq!(counted, server.answer("/tokenize", &request).await["count"]);
    };
    count("Hi").await;
    let [stalled] = runners(&server)[..] else { panic!("there is not just one") };
    signal(stalled, Signal::STOP);
    let given_up =
        tokio::time::timeout(Duration::from_millis(500), count("One that is far longer than the others")).await;
    // Connections are spread over the threads.
    futures::future::join_all(["a", "a b", "a b c", "a b c d"].map(count)).await;
    signal(stalled, Signal::CONT);
    assert!(given_up.is_err());
    for text in ["b", "b c", "b c d"] {
        count(text).await;
    }
}

#[tokio::test]
async fn a_runner_that_is_killed_costs_no_request_and_none_outlives_its_server() {
    let mut server = Server::tiny(&[]).await;
    let tokens = server.answer("/tokenize", &chat(json!({}))).await;
    let [first] = runners(&server)[..] else { panic!("there is not just one") };
    signal(first, Signal::KILL);
    assert_eq!(server.answer("/tokenize", &chat(json!({}))).await, tokens);
    let [second] = runners(&server)[..] else { panic!("there is not just one") };
    signal(second, Signal::KILL);
    assert_eq!(server.answer(CHAT, &chat(json!({}))).await["usage"]["prompt_tokens"], tokens["count"]);
    let [third] = runners(&server)[..] else { panic!("there is not just one") };
    server.child.kill().await.unwrap();
    let is_gone = async || fs::read(format!("/proc/{third}/cmdline")).unwrap_or_default().is_empty().then_some(());
    eventually("it to exit", is_gone).await;
}
