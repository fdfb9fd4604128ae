//! `rouse bench` against `rouse serve`.

use serde_json::Value;

use crate::harness::*;

async fn bench(server: &Server, flags: &str) -> (bool, String) {
    run(&["bench", "--url", &server.url].into_iter().chain(flags.split(' ')).collect::<Vec<_>>(), &Vec::new()).await
}

#[tokio::test]
async fn a_report_counts_what_was_sent_and_a_failure_is_not_hidden() {
    let server = Server::tiny(&[]).await;
    let (_, output) = bench(&server, "--random 33 --max-token-id 300 --max-tokens 20 --requests 5 --json").await;
    let report: Value = serde_json::from_str(&output).unwrap();
    assert_eq!([&report["completed"], &report["prompt_tokens"], &report["output_tokens"]], [5, 165, 100]);
    assert!(["ttft_ms", "tpot_ms", "itl_ms", "e2e_ms"].iter().all(|name| report[name]["p99"].is_f64()), "{report}");

    let (succeeded, output) = bench(&server, "--categories simple --requests 3 --max-tokens 4").await;
    assert!(
        succeeded && output.contains("3 completed, 0 failed") && output.contains("0 of 3 right in simple"),
        "{output}"
    );
    let (succeeded, output) = bench(&server, "--random 5000 --requests 2").await;
    assert!(!succeeded && output.contains("2 of 2 requests failed") && output.contains("context length"), "{output}");
}

#[tokio::test]
async fn drafts_are_reported_unless_they_are_turned_off() {
    for (flags, has_drafts) in [(&[][..], true), (&["--no-speculation"], false)] {
        let server = Server::tiny(flags).await;
        // The second run repeats the first.
        let twice = "--random 9 --max-token-id 300 --max-tokens 64 --requests 1 --json";
        let (_, (_, output)) = (bench(&server, twice).await, bench(&server, twice).await);
        let report: Value = serde_json::from_str(&output).unwrap();
        assert_eq!(report["speculation"]["tokens_per_step"].as_f64() > Some(1.5), has_drafts, "{report}");
        let metrics = server.get("/metrics").await.text().await.unwrap();
        let accepted = metrics.lines().find_map(|line| line.strip_prefix(r#"rouse_accepted_tokens_total{model="m"} "#));
        assert_eq!(accepted.unwrap() != "0", has_drafts);
    }
}

#[tokio::test]
async fn conversations_grow_and_a_rate_spreads_them() {
    let model = long_context();
    let server = Server::start(&[&format!("m={}", model.path().display())], &Vec::new()).await;
    let (_, output) = bench(&server, "--categories simple --requests 5 --turns 3 --max-tokens 4 --rate 5 --json").await;
    let report: Value = serde_json::from_str(&output).unwrap();
    let figure = |name: &str| report[name].as_f64().unwrap();
    assert!(report["completed"] == 5 && 2.0 * figure("cached_tokens") > figure("prompt_tokens"), "{report}");

    // However fast the server is, these are not all sent within a second.
    let (_, output) =
        bench(&server, "--random 2 --max-token-id 300 --max-tokens 1 --requests 40 --rate 20 --json").await;
    assert!(serde_json::from_str::<Value>(&output).unwrap()["seconds"].as_f64() > Some(1.0), "{output}");
    let (succeeded, output) = bench(&server, "--rate 0").await;
    assert!(!succeeded && output.contains("use a number from"), "{output}");
}
