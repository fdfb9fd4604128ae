//! A checkpoint's chat template is untrusted code.

use std::fs;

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
        server.refuses("/tokenize", asking(what, beyond), 400, &format!("its limit of {what}")).await;
        server.answer("/tokenize", &asking(what, within)).await;
    }
    assert!(server.post(CHAT, asking("words", 1 << 20)).await.text().await.unwrap().len() < 1000);
    assert!(server.peak_mebibytes() < 200 && server.worker().await.is_none());

    let kept = std::thread::available_parallelism().unwrap().get().min(8);
    let slow = (0..=kept).map(|_| Box::pin(server.refuses(CHAT, asking("time", 10_000), 400, "its limit of time")));
    let usual = async {
        while runners(&server).len() <= kept {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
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
async fn a_runner_that_is_killed_costs_no_request_and_none_outlives_its_server() {
    let mut server = Server::tiny(&[]).await;
    let tokens = server.answer("/tokenize", &chat(json!({}))).await;
    let [first] = runners(&server)[..] else { panic!("there is not just one") };
    signal(first, Signal::KILL);
    assert_eq!(server.answer("/tokenize", &chat(json!({}))).await, tokens);
    let [second] = runners(&server)[..] else { panic!("there is not just one") };
    server.child.kill().await.unwrap();
    let is_gone = async || fs::read(format!("/proc/{second}/cmdline")).unwrap_or_default().is_empty().then_some(());
    eventually("it to exit", is_gone).await;
}
