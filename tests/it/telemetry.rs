//! The access log, traces, captures and usage records.

use std::path::Path;
use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::agents::{Agents, ring, with_result};
use crate::harness::*;

const MARKER: &str = "zebra-marker";

/// The settings that send traces to it, and all that it has been sent.
async fn collector() -> (Variables, Arc<Mutex<Vec<u8>>>) {
    let received = Arc::new(Mutex::new(Vec::new()));
    let sink = received.clone();
    let service = hyper::service::service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
        let sink = sink.clone();
        async move {
            assert_eq!(request.uri().path(), "/v1/traces");
            let body = request.into_body().collect().await?.to_bytes();
            sink.lock().unwrap().extend(body);
            hyper::Result::Ok(hyper::Response::new(String::new()))
        }
    });
    (vec![("OTEL_EXPORTER_OTLP_ENDPOINT", host(service).await)], received)
}

/// Messages that are laid end to end read as one.
fn spans(bytes: &[u8]) -> Vec<Span> {
    let resources = ExportTraceServiceRequest::decode(bytes).unwrap().resource_spans;
    resources.into_iter().flat_map(|it| it.scope_spans).flat_map(|it| it.spans).collect()
}

/// Gives its whole log.
async fn stop(server: &mut Server) -> String {
    signal(server.child.id().unwrap().into(), Signal::TERM);
    (&mut server.log_reader).await.unwrap();
    server.log()
}

async fn usage(folder: &Path, flags: &str) -> Result<Value, String> {
    let command = format!("usage {} --json {flags}", folder.display());
    let (succeeded, text) = run(&Vec::from_iter(command.split_whitespace()), &Vec::new()).await;
    if succeeded { Ok(serde_json::from_str(&text).unwrap()) } else { Err(text) }
}

#[tokio::test]
async fn a_turn_s_phases_are_in_its_log_line_the_metrics_and_its_caller_s_trace() {
    let (variables, received) = collector().await;
    let mut agents = Agents::start(&[("m", "")], &["--access-log"], &variables).await;
    let mut request = ring("m");
    let (mut counts, mut waits) = (Vec::new(), Vec::new());
    for (id, trace) in [("one", "11"), ("two", "22")] {
        let parent = format!("00-{}-{}-01", trace.repeat(16), "ab".repeat(8));
        let sent = agents.request(0, CHAT, &request).header("x-request-id", id).header("traceparent", parent);
        let began = std::time::Instant::now();
        let reply: Value = sent.send().await.unwrap().json().await.unwrap();
        waits.push(began.elapsed().as_secs_f64() * 1e3);
        counts.push(reply["usage"]["completion_tokens"].clone());
        request = with_result(request, &reply, "rung");
    }
    agents.server.refuses(CHAT, "{}", 401, "no API key").await;
    let metrics = agents.text(0, "/metrics", &Value::Null).await;
    for (phase, count) in [("prepare", 2), ("wake", 1), ("prefill", 2), ("decode", 2), ("tool", 1)] {
        assert!(
            metrics.contains(&format!("rouse_phase_seconds_count{{model=\"m\",phase=\"{phase}\"}} {count}")),
            "{metrics}"
        );
    }

    let log = stop(&mut agents.server).await;
    assert!(log.contains(r#"outcome="invalid_api_key""#));
    let spans = spans(&received.lock().unwrap());
    for (index, (id, trace, first)) in
        [("one", 0x11, "prepare queue wake"), ("two", 0x22, "tool prepare queue")].into_iter().enumerate()
    {
        let line = log.lines().find(|line| line.contains(&format!(r#"id="{id}" key="k0" model="m""#))).unwrap();
        let field = |name: &str| {
            line.split_once(&format!(" {name}="))
                .map(|(_, rest)| rest.split(' ').next().unwrap().parse::<f64>().unwrap())
        };
        let sum: f64 = ["prepare", "router", "queue", "wake", "prefill", "decode"]
            .map(|it| field(&format!("{it}_ms")).unwrap())
            .iter()
            .sum();
        assert_eq!((field("completion_tokens"), field("tool_ms").is_some()), (counts[index].as_f64(), index == 1));
        assert!(sum < waits[index], "{line}");

        let (roots, phases): (Vec<&Span>, Vec<_>) =
            spans.iter().filter(|span| span.trace_id == [trace; 16]).partition(|span| span.parent_span_id == [0xab; 8]);
        let [root] = roots[..] else { panic!("{spans:?}") };
        assert!(root.name == "chat m" && phases.iter().all(|span| span.parent_span_id == root.span_id));
        let names: Vec<&str> = phases.iter().map(|span| span.name.as_str()).collect();
        assert_eq!(names.join(" "), format!("{first} prefill decode"));
        let output = root.attributes.iter().find(|it| it.key == "gen_ai.usage.output_tokens").unwrap();
        assert!(format!("{:?}", output.value).contains(&format!("IntValue({})", counts[index])));
        assert!(((root.end_time_unix_nano - root.start_time_unix_nano) as f64 / 1e6 - sum).abs() < 0.01);
    }
}

fn contents(folder: &Path) -> Vec<Vec<u8>> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { contents(&path) } else { Vec::from_iter(std::fs::read(path)) }).collect()
}

#[tokio::test]
async fn what_a_client_sends_is_found_nowhere_but_in_a_capture_that_only_its_own_key_reads() {
    let ((mut variables, received), home) = (collector().await, tempfile::tempdir().unwrap());
    let folder = home.path().display().to_string();
    variables.extend([("ROUSE_LOG", "rouse=trace".into()), ("HOME", folder.clone()), ("TMPDIR", folder.clone())]);
    let busy = "tools: {slimSchemas: true, resultCache: [{name: ring, lifetime: 1h}], cascade: {model: m-open}}";
    let flags = ["--access-log", "--usage-dir", &folder, "--park-after", "1ms"];
    let mut agents = Agents::start(&[("m", busy), ("m-open", "capture: true")], &flags, &variables).await;

    let marked = |model| with(ring(model), json!({"messages": [{"role": "user", "content": MARKER}], "user": MARKER}));
    let first = agents.answer(0, &marked("m")).await;
    let second = agents.answer(0, &with_result(marked("m"), &first, MARKER)).await;
    let tool = |parameters| json!({"tools": [{"function": {"name": MARKER, "parameters": parameters}}]});
    agents
        .answer(0, &with(marked("m"), tool(json!({"properties": {MARKER: {"const": MARKER}}, "required": [MARKER]}))))
        .await;
    for bad in
        [json!({"model": MARKER}), json!({"temperature": MARKER}), tool(json!({"type": "object", "required": MARKER}))]
    {
        assert!(agents.text(0, CHAT, &with(marked("m"), bad)).await.contains(MARKER));
    }
    let open = agents.answer(0, &marked("m-open")).await;
    let capture = agents.capture(0, &open).await;
    let [prompt, output] = ["prompt", "output"].map(|part| capture["generations"][0][part].as_str().unwrap());
    assert!(prompt.ends_with(&format!("<|start|>user\n{MARKER}<|end|>\n<|start|>assistant\n")), "{capture}");
    assert!(output.contains("<tool_call>") && output.ends_with("<|end|>"), "{capture}");
    for (key, reply) in [(1, &open), (0, &first), (0, &second)] {
        assert_eq!(agents.capture(key, reply).await["error"]["code"], "capture_not_found");
    }

    let mut places =
        vec![agents.text(0, "/metrics", &Value::Null).await, agents.text(0, "/status", &Value::Null).await];
    places.push(stop(&mut agents.server).await);
    let (files, traces) = (contents(home.path()), received.lock().unwrap().clone());
    assert!(files.len() >= 2 && spans(&traces).len() > 20);
    places.extend(files.iter().chain([&traces]).map(|bytes| String::from_utf8_lossy(bytes).into_owned()));
    assert!(places.iter().all(|text| !text.contains(MARKER)));
}

#[tokio::test]
async fn a_collector_that_is_away_costs_no_answer() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{closed}"));
    for (more, complaint) in [
        (("OTEL_BSP_SCHEDULE_DELAY", "10"), "being dropped"),
        (("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), "http/protobuf"),
    ] {
        let agents = Agents::start(&[("m", "")], &[], &vec![endpoint.clone(), (more.0, more.1.into())]).await;
        agents.answer(0, &ring("m")).await;
        eventually(complaint, async || agents.server.log().contains(complaint).then_some(())).await;
        agents.answer(0, &ring("m")).await;
    }
}

#[tokio::test]
async fn usage_outlasts_a_kill_and_is_summed_over_runs_by_model_and_key() {
    let (folder, mut tokens) = (tempfile::tempdir().unwrap(), [[0; 2]; 2]);
    let flags = ["--usage-dir", folder.path().to_str().unwrap(), "--price-per-hour", "7200"];
    for is_killed in [true, false] {
        let mut agents = Agents::start(&[("m", "")], &flags, &Vec::new()).await;
        for (key, n) in [(0, 1), (1, 3), (0, 1)] {
            let usage = agents.answer(key, &chat(json!({"n": n}))).await["usage"].take();
            let more = ["prompt_tokens", "completion_tokens"].map(|name| usage[name].as_u64().unwrap());
            tokens[key] = [0, 1].map(|index| tokens[key][index] + more[index]);
        }
        if is_killed {
            eventually("the records", async || {
                (usage(folder.path(), "").await.ok()?["total"]["requests"] == 3).then_some(())
            })
            .await;
            let metrics = agents.text(0, "/metrics", &Value::Null).await;
            assert!(metrics.contains(r#"rouse_usage_requests_total{model="m",key="k0",pool="local"} 2"#), "{metrics}");
            agents.server.child.kill().await.unwrap();
        } else {
            stop(&mut agents.server).await;
        }
    }
    let sums = usage(folder.path(), "--by key,pool --since 2020-01-01 --until 2200-01-01T08:00+01:00").await.unwrap();
    for (key, requests) in [(0, 4), (1, 2)] {
        let row = sums["rows"].as_array().unwrap().iter().find(|row| row["key"] == format!("k{key}")).unwrap();
        let [seconds, cost] = ["device_seconds", "cost"].map(|name| row[name].as_f64().unwrap());
        assert_eq!(
            [&row["requests"], &row["prompt_tokens"], &row["completion_tokens"]],
            [requests, tokens[key][0], tokens[key][1]]
        );
        assert!(row["pool"] == "local" && seconds > 0.0 && (cost / seconds - 2.0).abs() < 1e-9, "{row}");
    }
    assert_eq!(usage(folder.path(), "--until 2020-01-01").await.unwrap()["rows"], json!([]));
    assert!(usage(folder.path(), "--since 2020-01-01T08:30").await.unwrap_err().contains("start of one"));
    assert!(usage(&folder.path().join("absent"), "").await.unwrap_err().contains("--usage-dir"));
    assert!(run(&["usage", flags[1]], &Vec::new()).await.1.contains("DEVICE-SECONDS"));
}
