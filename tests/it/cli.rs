//! The command line itself: variables, logs, completions and the cache.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use rouse_checkpoint::Cache;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::harness::*;

fn variables(pairs: &[(&'static str, &str)]) -> Variables {
    pairs.iter().map(|(name, value)| (*name, value.to_string())).collect()
}

async fn run_line(line: &str, pairs: &[(&'static str, &str)]) -> (bool, String) {
    run(&Vec::from_iter(line.split_whitespace()), &variables(pairs)).await
}

#[tokio::test]
async fn a_variable_stands_for_its_flag_unless_it_is_empty_or_the_command_line_says_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let (plan, keys) = (format!("plan {}", fixture("granite").display()), folder.path().join("keys.yaml"));
    for (line, pairs, want) in [
        (&*plan, &[("ROUSE_PLAN_JSON", "1"), ("ROUSE_PLAN_CONTEXT", "77")][..], Ok(r#""context": 77"#)),
        (&format!("{plan} --json --context 88"), &[("ROUSE_PLAN_CONTEXT", "many")], Ok(r#""context": 88"#)),
        (&format!("{plan} --json"), &[("ROUSE_PLAN_CONTEXT", ""), ("ROUSE_LOG_FORMAT", "")], Ok(r#""context": 2048"#)),
        (&plan, &[("ROUSE_PLAN_JSON", "off"), ("ROUSE_MAX_BATCH", "of serve")], Ok("H100   ")),
        (&plan, &[("ROUSE_PLAN_JSON", "perhaps")], Err("--json is set by ROUSE_PLAN_JSON")),
        (&plan, &[("ROUSE_LOG", "rouse=loud")], Err("--log is set by ROUSE_LOG")),
        ("serve org/m", &[("ROUSE_PARK_AFTER", "60")], Err("--park-after is set by ROUSE_PARK_AFTER")),
        ("serve org/m", &[("ROUSE_TLS_CERT", "c.pem")], Err("--tls-key")),
        (&format!("keys create a --file {}", keys.display()), &[("ROUSE_KEYS_SECRET", "s")], Ok("rouse_")),
        ("usage", &[("ROUSE_USAGE_DIR", folder.path().to_str().unwrap())], Ok("total")),
    ] {
        let ((succeeded, output), Ok(mention) | Err(mention)) = (run_line(line, pairs).await, want);
        assert!(succeeded == want.is_ok() && output.contains(mention), "{pairs:?} {line}: {output}");
    }
}

#[tokio::test]
async fn help_names_each_variable_and_shows_no_value() {
    for (line, name) in
        [("ps --help", "ROUSE_API_KEY"), ("help bench", "ROUSE_BENCH_URL"), ("serve -h", "ROUSE_LISTEN")]
    {
        let (succeeded, help) = run_line(line, &[(name, "hidden")]).await;
        assert!(succeeded && help.contains(&format!("[env: {name}]")) && !help.contains("hidden"), "{help}");
        assert!(help.contains("Examples:\n") && help.contains("[env: ROUSE_LOG_FORMAT]"), "{help}");
    }
}

#[tokio::test]
async fn a_server_in_a_pod_takes_variables_and_logs_json_as_its_workers_do() {
    let (home, source) = (tempfile::tempdir().unwrap(), format!("m={}", fixture("granite").display()));
    let pairs = [
        ("KUBERNETES_SERVICE_HOST", "127.0.0.1"),
        ("ROUSE_PORT", "tcp://127.0.0.1:443"),
        ("ROUSE_GATEWAY_PORT", "tcp://127.0.0.1:443"),
        ("ROUSE_LISTEN", "127.0.0.1:0"),
        ("ROUSE_MEMORY", "1Gi"),
        ("ROUSE_THREADS", "1"),
        ("ROUSE_ACCESS_LOG", "true"),
        ("ROUSE_WORKER_POD_UID", "of another"),
    ];
    let mut child =
        rouse(home.path(), &variables(&pairs)).args(["serve", &source]).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let mut until = async |start: &str| loop {
        let line = lines.next_line().await.unwrap().expect("the server runs");
        let event: Value = serde_json::from_str(&line).unwrap_or_else(|_| panic!("{line}"));
        if event["message"].as_str().unwrap().starts_with(start) {
            break event;
        }
    };
    let listening = until("listening on ").await;
    let url = format!("{}{CHAT}", listening["message"].as_str().unwrap().trim_start_matches("listening on "));
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    client.post(url).json(&chat(json!({}))).send().await.unwrap().error_for_status().unwrap();
    assert_eq!(until("loaded").await["from"], "remote");
    let request = until("request").await;
    assert_eq!([&request["level"], &request["target"], &request["outcome"]], ["INFO", "rouse::access", "ok"]);
    assert!(request["timestamp"].is_string() && request["prompt_tokens"].is_u64() && request["total_ms"].is_f64());

    for (line, is_json) in
        [("serve -f absent", true), ("serve -f absent --log-format text", false), ("usage absent", false)]
    {
        let (_, output) = run_line(line, &pairs).await;
        assert_eq!(serde_json::from_str::<Value>(&output).is_ok(), is_json, "{output}");
        assert!(output.contains("absent"), "{output}");
    }
}

#[tokio::test]
async fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let (succeeded, script) = run_line(&format!("completions {shell}"), &[]).await;
        assert!(succeeded && ["prune", "park-after", "log-format"].iter().all(|word| script.contains(word)), "{shell}");
    }
}

#[tokio::test]
async fn pruning_spares_what_is_in_use_or_recent_or_not_ours() {
    let home = tempfile::tempdir().unwrap();
    let cache = Cache { folder: home.path().join("cache"), max_bytes: u64::MAX };
    let pairs = [("ROUSE_CACHE_DIR", cache.folder.to_str().unwrap())];
    let list = async || {
        let (_, listing) = run_line("cache list --json", &pairs).await;
        serde_json::from_str::<Value>(&listing).unwrap()["entries"].as_array().unwrap().clone()
    };
    assert!(list().await.is_empty() && run_line("cache prune", &pairs).await.0 && !cache.folder.exists());

    let server = Server::start(&[&format!("m={}", fixture("granite").display())], &variables(&pairs)).await;
    let reply = server.answer(CHAT, &chat(json!({}))).await;
    let served = eventually("its entry", async || list().await.pop().filter(|it| it["form"] != "unfinished")).await;
    assert_eq!(
        [&served["revision"], &served["in_use"]],
        [&server.status().await["models"][0]["revision"], &json!(true)]
    );
    for (revision, days) in [("x", 9), ("y", 5), ("z", 1)] {
        cache.publish(revision, "rows", &[0; 968], b"").unwrap();
        let named = |file: &fs::DirEntry| file.file_name().to_str().unwrap().starts_with(revision);
        let path = fs::read_dir(&cache.folder).unwrap().flatten().find(named).unwrap().path();
        fs::File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_hours(24 * days)).unwrap();
    }
    let (left, foreign) = (cache.folder.join("a.rouse-unfinished"), cache.folder.join("thesis.pdf"));
    fs::create_dir(&left).and_then(|()| fs::write(&foreign, "Mine.")).unwrap();

    let (own, bytes) = (served["revision"].as_str().unwrap(), served["bytes"].as_u64().unwrap());
    for (flags, kept) in [
        ("--dry-run", "xyz"),
        ("--older-than 10d", "xyz"),
        (&format!("--keep {}", bytes + 2000), "yz"),
        ("--older-than 2d", "z"),
        ("", ""),
    ] {
        let (succeeded, output) = run_line(&format!("cache prune {flags}"), &pairs).await;
        let revisions: String = list().await.iter().map(|entry| entry["revision"].as_str().unwrap()).collect();
        assert!(succeeded && revisions == format!("{kept}{own}"), "{flags}: {revisions}: {output}");
    }
    assert!(!left.exists() && foreign.exists());
    assert_eq!(server.answer(CHAT, &chat(json!({}))).await["choices"], reply["choices"]);
    assert!(run_line(&format!("cache list --cache-dir {}", foreign.display()), &[]).await.1.contains("--cache-dir"));
}

#[tokio::test]
async fn a_request_with_tools_gives_one_prompt_however_it_was_saved_or_else_its_line() {
    let prompt = async |input: String| {
        let home = tempfile::tempdir().unwrap();
        let mut command = rouse(home.path(), &Vec::new());
        command
            .arg("prompt")
            .arg(fixture("granite"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        let output = child.wait_with_output().await.unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(out) } else { Err(err) }
    };
    let request = chat(json!({"tools": [{"type": "function", "function": {"name": "get_time"}}]}));
    let clean = prompt(request.to_string()).await.unwrap();
    assert!(clean.contains("get_time"), "{clean}");
    for input in [format!("\u{feff}{request}"), format!("\n{request:#}\n\n").replace('\n', "\r\n")] {
        assert_eq!(prompt(input).await.as_ref(), Ok(&clean));
    }
    for (input, mention) in [
        (format!("{request}\r\n// The next.\r\n{request}"), "not JSON"),
        (format!("{request}\r\n{}", chat(json!({"tools": [{"type": "function"}]}))), "tools"),
    ] {
        let error = prompt(input).await.unwrap_err();
        assert!(error.contains(mention) && error.contains("standard input") && error.contains("line 2"), "{error}");
    }
}
