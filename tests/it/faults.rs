//! Workers that die, hang or are told to end, under requests that must not notice.

use futures::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// The process of a worker that runs a request, and is not `former`.
async fn busy_worker(server: &Server, former: Option<u64>) -> u64 {
    let pid = |status: &Value| status["workers"][0]["pid"].as_u64();
    let is_busy =
        |status: &Value| status["models"][0]["requests"]["running"] != 0 && status["models"][0]["replicas"] == 1;
    pid(&server.until_status(|status| is_busy(status) && pid(status) != former).await).unwrap()
}

/// Its content and its calls' arguments.
async fn streamed(server: &Server, seed: usize) -> String {
    let parameters =
        json!({"properties": {"text": {"type": "string", "minLength": 60, "maxLength": 60}}, "required": ["text"]});
    let tools = json!([{"function": {"name": "note", "parameters": parameters}}]);
    let more = if seed.is_multiple_of(2) {
        json!({"tools": tools, "tool_choice": "required"})
    } else {
        json!({"ignore_eos": true})
    };
    let chunks =
        server.chunks(CHAT, &with(chat(json!({"seed": seed, "temperature": 1, "max_tokens": 120})), more)).await;
    assert!(chunks.iter().all(|chunk| chunk.get("error").is_none()), "{:?}", chunks.last());
    joined(&chunks, "/delta/content") + &joined(&chunks, "/delta/tool_calls/0/function/arguments")
}

#[tokio::test]
async fn streams_and_calls_go_on_exactly_while_workers_are_killed_again_and_again() {
    let server = Server::tiny(&["--max-batch", "8"]).await;
    let undisturbed = join_all((0..24).map(|seed| streamed(&server, seed))).await;
    let (answered, is_over) = (std::cell::Cell::new(0), std::cell::Cell::new(false));
    let client = async |first: usize| {
        for seed in (first..24).step_by(8).cycle().take_while(|_| !is_over.get()) {
            assert_eq!(streamed(&server, seed).await, undisturbed[seed]);
            answered.set(answered.get() + 1);
        }
    };
    let killer = async {
        let mut killed = None;
        for _ in 0..6 {
            let worker = *killed.insert(busy_worker(&server, killed).await);
            let before = answered.get();
            eventually("some answers", async || (answered.get() > before + 2).then_some(())).await;
            signal(worker, Signal::KILL);
        }
        is_over.set(true);
    };
    tokio::join!(join_all((0..8).map(client)), killer);
    assert_eq!(server.log().matches("signal: 9").count(), 6);
}

#[tokio::test]
async fn a_stream_moves_from_a_worker_that_is_frozen_or_past_its_drain() {
    let disturb = async |with| {
        let (server, _folder) = long_server(&["--drain-timeout", "100ms"]).await;
        let mut stream = endless(&server).await;
        let (worker, mut text) = (busy_worker(&server, None).await, Vec::new());
        signal(worker, with);
        let read = async {
            while let Some(chunk) = stream.chunk().await.unwrap() {
                text.extend(chunk);
            }
        };
        tokio::select! { () = read => panic!("the stream has ended"), _ = busy_worker(&server, Some(worker)) => {} }
        // All that the first worker wrote has been read, so this many more are from the second.
        let count = text.windows(7).filter(|part| part == b"\ndata: ").count() + 50;
        let moved = chunks_after(text, &mut stream, count).await;
        drop(stream);
        assert_eq!(moved, first_chunks(&mut endless(&server).await, count).await);
        server.log()
    };
    let (frozen, drained) = tokio::join!(disturb(Signal::STOP), disturb(Signal::TERM));
    assert!(frozen.contains("signal: 9") && drained.contains("go on elsewhere") && drained.contains("exit status: 0"));
}

#[tokio::test]
async fn a_request_that_ends_every_worker_runs_alone_and_only_it_fails() {
    // Its steps grow longer with its context, until one counts as a hang.
    let (server, _folder) = long_server(&["--hang-timeout", "150ms", "--kernels", "portable"]).await;
    let poison = json!({"model": "m", "prompt": vec![7; 200_000], "max_tokens": 1});
    let (want, is_over) = (streamed(&server, 1).await, std::cell::Cell::new(false));
    let bystander = async |_| {
        while !is_over.get() {
            assert_eq!(streamed(&server, 1).await, want);
        }
    };
    let culprit = async {
        server.refuses(COMPLETIONS, poison, 422, "even when it runs alone").await;
        is_over.set(true);
    };
    tokio::join!(join_all((0..2).map(bystander)), culprit);
    let log = server.log();
    assert!(log.matches("tokens=200000").count() == 3 && log.contains("raise --hang-timeout"));
}
