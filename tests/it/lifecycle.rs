//! Waking, releasing, hanging up, and processes that end. To catch a request at a chosen moment,
//! these tests freeze the worker with SIGSTOP.

use futures::future::join_all;
use rustix::process::{Pid, Signal, test_kill_process};
use serde_json::json;

use crate::harness::*;

async fn frozen_worker(server: &Server) -> u64 {
    server.answer(CHAT, &chat(json!({}))).await;
    let worker = server.worker().await.unwrap();
    signal(worker, Signal::STOP);
    worker
}

#[tokio::test]
async fn a_model_wakes_once_for_a_burst_is_released_and_wakes_again() {
    let server = Server::tiny(&["--release-after", "1s", "--max-batch", "4"]).await;
    for (round, tier) in [(1, "remote"), (2, "cached")] {
        let status = server.status().await;
        assert_eq!((&status["models"][0]["tier"], &status["workers"]), (&json!(tier), &json!([])));
        let burst = join_all((0..100).map(|_| server.post(CHAT, chat(json!({}))))).await;
        let worker = server.worker().await.unwrap();
        assert!(
            burst.iter().all(|response| response.status() == 200 && response.headers().contains_key("x-request-id"))
        );
        assert!(burst.iter().any(|response| response.headers()["x-rouse-tier"] == tier));
        assert_eq!(server.post(CHAT, chat(json!({}))).await.headers()["x-rouse-tier"], "serving");

        server.until_metric("rouse_workers 0").await;
        assert!(test_kill_process(Pid::from_raw(worker as i32).unwrap()).is_err());
        eventually("a clean exit", async || (server.log().matches("exit status: 0").count() == round).then_some(()))
            .await;
        assert_eq!(server.log().matches("loaded").count(), round);
    }
    server.until_metric(r#"rouse_requests_total{model="m",outcome="ok"} 202"#).await;
    assert!(!server.log().contains("weather"));
}

#[tokio::test]
async fn a_client_that_hangs_up_frees_its_place_and_its_kv() {
    let (server, _folder) = long_server(&["--max-batch", "1"]).await;
    let running = endless(&server).await;
    tokio::select! {
        _ = server.post(CHAT, chat(json!({}))) => panic!("there was no room for it"),
        () = server.until_metric(r#"rouse_requests_waiting{model="m"} 1"#) => {}
    }
    server.until_metric(r#"rouse_requests_waiting{model="m"} 0"#).await;
    drop(running);
    server.until_metric(r#"rouse_requests_total{model="m",outcome="cancelled"} 2"#).await;
    server.answer(CHAT, &chat(json!({}))).await;
    server.until_metric(r#"rouse_kv_tokens_in_use{model="m"} 0"#).await;
}

#[tokio::test]
async fn clients_that_stop_reading_hold_up_nobody() {
    let (server, _folder) = long_server(&["--max-batch", "2"]).await;
    // About 10 MB each, which is more than a socket holds.
    let wordy =
        chat(json!({"stream": true, "max_tokens": 6000, "ignore_eos": true, "logprobs": true, "top_logprobs": 20}));
    let _unread = join_all((0..2).map(|_| server.post(CHAT, &wordy))).await;
    server.answer(CHAT, &chat(json!({}))).await;
}

#[tokio::test]
async fn a_waiting_stream_is_kept_open_and_a_waiter_past_its_deadline_is_told_why() {
    let server = Server::tiny(&["--max-batch", "1", "--max-wait", "3s"]).await;
    let worker = frozen_worker(&server).await;
    let late = async {
        server.until_metric(r#"rouse_requests_running{model="m"} 1"#).await;
        server.refuses(CHAT, chat(json!({})), 503, "which is busy").await;
    };
    let (mut response, ()) = tokio::join!(server.post(CHAT, chat(json!({"stream": true}))), late);
    assert_eq!(response.chunk().await.unwrap().unwrap(), ": waiting\n\n");
    signal(worker, Signal::CONT);
    let rest = response.text().await.unwrap();
    assert!(rest.contains(": server-timing: prepare;dur=") && joined(&events(&rest), "/finish_reason") == "length");
}

#[tokio::test]
async fn on_sigterm_no_connection_is_taken_and_running_and_waiting_requests_finish_first() {
    let mut server = Server::tiny(&["--max-batch", "1"]).await;
    let (worker, request) = (frozen_worker(&server).await, chat(json!({})));
    let terminate = async {
        server.until_status(|status| status["models"][0]["requests"]["waiting"] == 1).await;
        signal(server.child.id().unwrap().into(), Signal::TERM);
        let address = &server.url["http://".len()..];
        eventually("a refusal", async || tokio::net::TcpStream::connect(address).await.err()).await;
        signal(worker, Signal::CONT);
    };
    tokio::join!(server.answer(CHAT, &request), server.answer(CHAT, &request), terminate);
    assert!(server.child.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_worker_does_not_outlive_a_killed_server() {
    let mut server = Server::tiny(&[]).await;
    server.answer(CHAT, &chat(json!({}))).await;
    server.child.kill().await.unwrap();
    eventually("the worker to exit", async || server.log_reader.is_finished().then_some(())).await;
}

#[tokio::test]
async fn a_worker_that_gets_sigterm_finishes_its_stream_and_takes_no_other() {
    let (server, _folder) = long_server(&["--workers", "2"]).await;
    let mut stream = endless(&server).await;
    let worker = server.worker().await.unwrap();
    signal(worker, Signal::TERM);
    server.until_status(|status| status["workers"].as_array().unwrap().len() == 2).await;
    server.answer(CHAT, &chat(json!({}))).await;
    first_chunks(&mut stream, 1).await;
    assert!(test_kill_process(Pid::from_raw(worker as i32).unwrap()).is_ok());
    drop(stream);
    eventually("a clean exit", async || server.log().contains("exit status: 0").then_some(())).await;
}
