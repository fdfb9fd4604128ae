//! Models that are LoRA adapters of another.

use std::fs;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::harness::*;
use crate::manifests::manifest;

fn adapter(name: &str) -> PathBuf {
    fixture("adapters").join(name)
}

fn tuned(name: &str, source: &Path) -> String {
    manifest(name, source, "base: m")
}

fn base() -> String {
    manifest("m", &fixture("granite"), "maxBatch: 4")
}

async fn serve(manifests: &[String], flags: &[&str]) -> (Server, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, manifests.concat()).unwrap();
    (Server::start(&[&["-f", file.path().to_str().unwrap()], flags].concat(), &Vec::new()).await, file)
}

fn entry<'a>(status: &'a Value, name: &str) -> &'a Value {
    status["models"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

fn ask(model: &str) -> Value {
    chat(json!({"model": model, "logprobs": true}))
}

async fn choices(server: &Server, model: &str) -> Value {
    server.answer(CHAT, &ask(model)).await["choices"].take()
}

async fn tier_found(server: &Server, model: &str) -> String {
    let response = server.post(CHAT, ask(model)).await.error_for_status().unwrap();
    response.headers()["x-rouse-tier"].to_str().unwrap().to_owned()
}

#[tokio::test]
async fn many_adapters_wake_one_copy_of_their_base_and_each_has_its_own_answers_and_usage() {
    let sources = [adapter("granite-all"), adapter("granite-some")];
    let names: Vec<String> = (0..50).map(|index| format!("a{index}")).collect();
    let manifests: Vec<_> =
        names.iter().zip(sources.iter().cycle()).map(|(name, it)| tuned(name, it)).chain([base()]).collect();
    let (server, _file) = serve(&manifests, &[]).await;
    let replies = join_all(names.iter().map(|name| choices(&server, name))).await;
    assert!(replies[0] != replies[1] && !replies.contains(&choices(&server, "m").await));
    assert!(replies.chunks(2).all(|pair| pair == &replies[..2]));
    let own = server.answer("/models/a1/v1/chat/completions", &with(ask(""), json!({"model": null}))).await;
    assert_eq!((&own["model"], &own["choices"]), (&json!("a1"), &replies[1]));

    let status = server.until_status(|status| entry(status, "a7")["tier"] == "serving").await;
    let [stay] = &status["workers"][0]["models"].as_array().unwrap()[..] else { panic!("{status}") };
    assert_eq!((&stay["name"], &stay["state"]), (&json!("m"), &json!("serving")));
    assert_eq!((&entry(&status, "a7")["base"], &entry(&status, "m")["base"]), (&json!("m"), &Value::Null));
    assert_eq!(server.log().matches("loaded").count(), 1);
    eventually("the adapter's share of the time", async || {
        let metrics = server.get("/metrics").await.text().await.unwrap();
        let is_own =
            |line: &&str| line.starts_with("rouse_usage_device_seconds_total") && line.contains(r#"model="a7""#);
        metrics.lines().find(is_own).filter(|line| !line.ends_with(" 0")).map(drop)
    })
    .await;
}

#[tokio::test]
async fn an_adapter_sleeps_with_its_base_and_wakes_from_the_cache() {
    let (server, _file) = serve(&[base(), tuned("a", &adapter("granite-all"))], &["--park-after", "1s"]).await;
    assert_eq!(tier_found(&server, "a").await, "remote");
    server
        .until_status(|status| entry(status, "m")["tier"] == "parked" && entry(status, "a")["tier"] == "cached")
        .await;
    assert_eq!(tier_found(&server, "a").await, "cached");
}

#[tokio::test]
async fn adapters_come_change_and_go_while_their_base_serves_and_no_request_is_lost() {
    let others = [base(), tuned("b", &adapter("granite-some"))].concat();
    let (server, file) = serve(std::slice::from_ref(&others), &[]).await;
    let new = choices(&server, "b").await;
    fs::write(&file, format!("{others}{}", tuned("a", &adapter("granite-all")))).unwrap();
    server.until_status(|status| !entry(status, "a").is_null()).await;
    let old = choices(&server, "a").await;

    fs::write(&file, format!("{others}{}", tuned("a", &adapter("llama-mixed")))).unwrap();
    let status = server.until_status(|status| entry(status, "a")["update_error"].is_string()).await;
    assert!(entry(&status, "a")["update_error"].as_str().unwrap().contains("does not fit its base"));
    assert_eq!(choices(&server, "a").await, old);

    // The base's queue is never empty while the source changes.
    let copy = copy_of("adapters/granite-some");
    fs::write(&file, format!("{others}{}", tuned("a", copy.path()))).unwrap();
    let ask_until_new = async || {
        let got = choices(&server, "a").await;
        assert!(got == old || got == new);
        (got == new).then_some(())
    };
    join_all((0..12).map(|_| eventually("the new source", ask_until_new))).await;

    fs::write(&file, others).unwrap();
    server.until_status(|status| entry(status, "a").is_null()).await;
    server.refuses(CHAT, ask("a"), 404, "use one of: b, m").await;
    assert_eq!(server.log().matches("loaded").count(), 1);
}

#[tokio::test]
async fn a_mistake_with_an_adapter_is_named_and_wakes_nothing() {
    let (good, empty) = (adapter("granite-all"), tempfile::tempdir().unwrap());
    let cases = [
        (tuned("misfit", &adapter("llama-mixed")), "layers.0.self_attn.k_proj.lora_B.weight has the shape [64, 3]"),
        (manifest("orphan", &good, "base: absent"), "has no `absent` that is a whole model"),
        (tuned("foreign", &good).replace("metadata: {", "metadata: {namespace: other, "), "has no `m` that is a whole"),
        (manifest("nested", &good, "base: misfit"), "has no `misfit` that is a whole model"),
        (manifest("baseless", &good, ""), "it is an adapter, and no whole model; serve it by a manifest whose `base`"),
        (tuned("whole", &fixture("granite")), "it has no adapter_config.json"),
        (manifest("regional", &good, "base: m\n  regions: [eu]"), "may be served outside its regions"),
        (manifest("embedding", &good, "base: e"), "an adapter of an embedding model"),
        (manifest("stranded", &good, "base: baseless"), "the model `baseless` cannot be served"),
        (tuned("early", empty.path()), "it has no adapter_config.json"),
    ];
    let bases = [base(), manifest("e", &fixture("bert"), "")];
    let (server, _file) =
        serve(&Vec::from_iter(cases.iter().map(|it| it.0.clone()).chain(bases)), &["--region", "eu"]).await;
    let name = |manifest: &str| manifest.split_once("name: ").unwrap().1.split_once('}').unwrap().0.to_owned();
    join_all(cases.iter().map(|(manifest, mention)| server.refuses(CHAT, ask(&name(manifest)), 503, mention))).await;
    assert_eq!(server.status().await["workers"], json!([]));

    fs::read_dir(good)
        .unwrap()
        .flatten()
        .for_each(|file| _ = fs::copy(file.path(), empty.path().join(file.file_name())).unwrap());
    choices(&server, "early").await;
}

#[tokio::test]
async fn an_adapter_whose_files_changed_before_they_were_loaded_is_pinned_anew() {
    let folder = copy_of("adapters/granite-all");
    let (server, _file) = serve(&[base(), tuned("a", folder.path()), tuned("b", &adapter("granite-some"))], &[]).await;
    let pinned = server.until_status(|status| entry(status, "a")["revision"].is_string()).await;
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(adapter("granite-some").join(name), folder.path().join(name)).unwrap();
    }
    server.refuses(CHAT, ask("a"), 503, "changed after").await;
    server.until_status(|status| entry(status, "a")["revision"] != entry(&pinned, "a")["revision"]).await;
    assert_eq!(choices(&server, "a").await, choices(&server, "b").await);
}

#[tokio::test]
async fn an_adapter_may_have_its_own_template_and_a_shorter_context() {
    let own = manifest("a", &adapter("granite-all"), "base: m\n  maxContext: 50\n  chatTemplate: \"{{ 'abc' }}\"");
    let (server, _file) = serve(&[base(), own], &[]).await;
    let counted = server.answer("/tokenize", &ask("a")).await;
    assert_eq!((&counted["count"], &counted["max_model_len"]), (&json!(3), &json!(50)));
}
