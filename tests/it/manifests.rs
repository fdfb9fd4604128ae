//! `-f`, and changes to the file while the server runs.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::*;

pub fn manifest(name: &str, source: &Path, more: &str) -> String {
    let spec = format!("spec:\n  source: {}\n  {more}\n", source.display());
    format!("---\napiVersion: rouse.dev/v1alpha1\nkind: Model\nmetadata: {{name: {name}}}\n{spec}")
}

fn names(status: &Value) -> String {
    status["models"].as_array().unwrap().iter().map(|model| model["name"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn models_are_added_changed_and_removed_and_a_bad_edit_changes_nothing() {
    let (file, tiny) = (tempfile::NamedTempFile::new().unwrap(), fixture("granite"));
    let first = manifest("m", &tiny, "aliases: [{name: org/M}]");
    fs::write(&file, &first).unwrap();
    let server = Server::start(&["-f", file.path().to_str().unwrap(), "--max-context", "500"], &Vec::new()).await;
    server.answer(CHAT, &chat(json!({"model": "org/M"}))).await;

    let second = manifest("n", &tiny, "aliases: [{name: org/M}]\n  maxContext: 200\n  scaling: {minReplicas: 1}");
    fs::write(&file, format!("{second}{first}")).unwrap();
    let status = server.until_status(|status| status["models"][1]["tier"] == "serving").await;
    assert_eq!([0, 1].map(|index| status["models"][index]["max_context"].as_u64()), [Some(500), Some(200)]);
    assert!(server.log().contains("since it stands for `m`") && status["models"][1]["aliases"] == json!([]));

    fs::write(&file, second.replace("maxContext", "maxContxt")).unwrap();
    eventually("the complaint", async || server.log().contains("`maxContxt`").then_some(())).await;
    fs::write(&file, "\n").unwrap();
    eventually("the next", async || server.log().contains("is empty").then_some(())).await;
    assert_eq!(names(&server.status().await), "mn");

    fs::write(&file, second).unwrap();
    server
        .until_status(|status| names(status) == "n" && status["workers"][0]["models"].as_array().unwrap().len() == 1)
        .await;
    server.refuses(CHAT, chat(json!({})), 404, "use one of: n").await;
    assert_eq!(server.log().matches("loaded").count(), 2);
}

#[tokio::test]
async fn a_new_source_loses_no_request_and_a_broken_one_leaves_the_old() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, manifest("m", &fixture("granite"), "maxBatch: 1")).unwrap();
    let other = format!("other={}", fixture("llama").display());
    let server = Server::start(&["-f", file.path().to_str().unwrap(), &other], &Vec::new()).await;
    let request = chat(json!({"logprobs": true}));
    let new = server.answer(CHAT, &with(request.clone(), json!({"model": "other"}))).await;
    let old = server.answer(CHAT, &request).await;

    // The queue is never empty while the source changes.
    fs::write(&file, manifest("m", &fixture("llama"), "maxBatch: 1")).unwrap();
    let ask_until_new = async || {
        eventually("the new source", async || {
            let choices = server.answer(CHAT, &request).await["choices"].take();
            assert!([&old["choices"], &new["choices"]].contains(&&choices));
            (choices == new["choices"]).then_some(())
        })
        .await;
    };
    tokio::join!(ask_until_new(), ask_until_new(), ask_until_new());

    let broken = copy_of("granite");
    fs::File::options().write(true).open(broken.path().join("model.safetensors")).unwrap().set_len(9000).unwrap();
    fs::write(&file, manifest("m", broken.path(), "maxBatch: 1")).unwrap();
    server
        .until_status(|status| status["models"][0]["update_error"].as_str().is_some_and(|it| it.contains("truncated")))
        .await;
    assert_eq!(server.answer(CHAT, &request).await["choices"], new["choices"]);
}

#[tokio::test]
async fn models_that_share_an_alias_split_its_conversations_by_weight() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let sharing =
        |(name, weight)| manifest(name, &fixture("granite"), &format!("aliases: [{{name: chat, weight: {weight}}}]"));
    fs::write(&file, [("a", 3), ("b", 1), ("c", 0)].map(sharing).concat()).unwrap();
    let server = Server::start(&["-f", file.path().to_str().unwrap()], &Vec::new()).await;
    let answerer = async |messages: Value| {
        let response = server.post(CHAT, chat(json!({"model": "chat", "messages": messages, "max_tokens": 1}))).await;
        assert_eq!(response.status(), 200);
        response.headers()["x-rouse-model"].to_str().unwrap().to_owned()
    };
    let mut answerers = String::new();
    for number in 0..100 {
        let first = json!({"role": "user", "content": number.to_string()});
        answerers += &answerer(json!([first])).await;
        if number < 15 {
            let later = json!([first, {"role": "assistant", "content": "So?"}, {"role": "user", "content": "More."}]);
            assert!(answerers.ends_with(&answerer(later).await));
        }
    }
    assert!(
        matches!(["a", "b", "c"].map(|name| answerers.matches(name).count()), [62..=88, 12..=38, 0]),
        "{answerers}"
    );
}

#[tokio::test]
async fn a_model_is_the_same_however_its_file_was_saved() {
    let (folder, tiny) = (tempfile::tempdir().unwrap(), fixture("granite"));
    let variants: [fn(String) -> String; 6] = [
        |text| text,
        |text| format!("\u{feff}{text}"),
        |text| text.replace('\n', "\r\n"),
        |text| text.replace('\n', " # Why.\n\n"),
        |text| format!("# Mine.\n---\n{text}---\n# None.\n"),
        |text| text.replace("granite\n", "granite/\n"),
    ];
    let mut flags = Vec::new();
    for (index, save) in variants.into_iter().enumerate() {
        let path = folder.path().join(index.to_string());
        fs::write(&path, save(manifest(&format!("m{index}"), &tiny, "maxContext: 300"))).unwrap();
        flags.push(format!("--file={}", path.display()));
    }
    let server = Server::start(&Vec::from_iter(flags.iter().map(String::as_str)), &Vec::new()).await;
    let clean = server.answer(CHAT, &chat(json!({"model": "m0"}))).await;
    for index in 1..variants.len() {
        let reply = server.answer(CHAT, &chat(json!({"model": format!("m{index}")}))).await;
        assert_eq!(reply["choices"], clean["choices"], "{index}");
        assert_eq!(server.status().await["models"][index]["max_context"], 300, "{index}");
    }
}

#[tokio::test]
async fn a_bad_file_stops_the_start_and_its_name_line_and_mistake_are_given() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (path, with) = (file.path().to_str().unwrap(), |more| manifest("m", Path::new("org/m"), more));
    let utf16: Vec<u8> = format!("\u{feff}{}", with("")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [with("").as_bytes(), b"# caf\xe9"].concat();
    for (flag, content, line, mention) in [
        ("-f", with("priorty: 1").into_bytes(), 7, "`priorty`"),
        ("-f", with("scaling: {parkAfter: 90}").replace('\n', "\r\n").into(), 7, "as in 90s"),
        ("-f", with("maxBatch: 0").into(), 4, "`maxBatch` is 0"),
        ("-f", with("").replace("org/m", "gs://b/m").into(), 4, "`gs://b/m` is not a model source"),
        ("-f", with("").repeat(2).into(), 11, "cannot have the name `m`"),
        ("-f", utf16.clone(), 1, "save it as UTF-8"),
        ("-f", latin1, 8, "save it as UTF-8"),
        ("--api-keys", utf16, 1, "save it as UTF-8"),
        ("--api-keys", "\u{feff}version: 1\r\nkeys:\r\n- {name: a, sha256: b}".into(), 3, "64 hex digits"),
    ] {
        fs::write(&file, content).unwrap();
        let (succeeded, output) = run(&["serve", "org/other", flag, path], &Vec::new()).await;
        assert!(
            !succeeded && [path, &format!("line {line}"), mention].iter().all(|it| output.contains(it)),
            "{output}"
        );
    }
    assert!(run(&["serve", "-f", "/absent.yaml"], &Vec::new()).await.1.contains("cannot use /absent.yaml"));
}
