//! `rouse plan` and `rouse replay`.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

async fn report(arguments: &[&str]) -> Value {
    let (succeeded, output) = run(&[arguments, &["--json"]].concat(), &Vec::new()).await;
    assert!(succeeded, "{output}");
    serde_json::from_str(&output).unwrap()
}

#[tokio::test]
async fn the_plan_is_what_the_server_places_by_with_or_without_the_weights() {
    let (whole, bare) = (fixture("granite"), tempfile::tempdir().unwrap());
    let config = bare.path().join("config.json");
    fs::copy(whole.join("config.json"), &config).unwrap();
    let server = Server::tiny(&["--max-context", "1000"]).await;
    server.answer(COMPLETIONS, &json!({"model": "m", "prompt": vec![1; 999]})).await;
    let status =
        server.until_status(|status| status["models"][0]["predicted"]["request_seconds"].as_f64() > Some(0.0)).await;
    let memory = &status["models"][0]["memory"];
    for source in [&whole, bare.path(), &config] {
        let plan = report(&["plan", source.to_str().unwrap(), "--context", "1000"]).await;
        assert_eq!(
            (&plan["total_bytes"], plan["download_bytes"].is_u64()),
            (&memory["predicted_bytes"], source == whole)
        );
        let measured = memory["measured_bytes"].as_u64();
        assert!(plan["weights_bytes"].as_u64() < measured && measured <= plan["total_bytes"].as_u64(), "{memory}");
    }
}

#[tokio::test]
async fn the_plan_says_what_fits_and_finds_damaged_weights() {
    let folder = copy_of("granite");
    let source = folder.path().to_str().unwrap();
    let plan = report(&["plan", source, "--device", "cuda"]).await;
    let [model, worker, per_token] =
        ["total_bytes", "worker_bytes", "kv_bytes_per_token"].map(|name| plan[name].as_u64().unwrap());
    let total = model + worker;
    let three = report(&["plan", source, "--gpu", &(total + 2 * 2048 * per_token).to_string()]).await;
    assert_eq!(three["gpus"][0]["concurrent_contexts"], 3);
    let (succeeded, output) = run(&["plan", source, "--gpu", &(total - 1).to_string()], &Vec::new()).await;
    assert!(!succeeded && output.contains("with --context 2032"), "{output}");
    assert!(run(&["plan", source, "--gpu", "Z9"], &Vec::new()).await.1.contains("H100"));

    fs::File::options().write(true).open(folder.path().join("model.safetensors")).unwrap().set_len(5000).unwrap();
    assert!(run(&["plan", source], &Vec::new()).await.1.contains("truncated"));
}

#[tokio::test]
async fn a_replay_compares_with_both_baselines_and_draws_them() {
    let folder = tempfile::tempdir().unwrap();
    let [trace, svg, model] =
        [folder.path().join("t.csv"), folder.path().join("t.svg"), fixture("llama")].map(|it| it.display().to_string());
    let rows: String = (0..8).map(|client| format!("{client},{},0.1,1,Gamma,1,1\n", client % 2 * 3000)).collect();
    fs::write(&trace, format!("client_id,window_start_s,rate_rps,cv,distribution,shape,scale\n{rows}")).unwrap();
    let arguments = ["replay", &model, "--trace", &trace, "--svg", &svg];

    let figures = report(&arguments).await;
    assert_eq!(
        [&figures["models"], &figures["requests"], &figures["always_on"]["cost"]],
        [&json!(8), &json!(480), &json!(24.0)]
    );
    let [rouse, pods] = ["rouse", "pod_per_model"].map(|name| figures[name]["gpu_hours"].as_f64().unwrap());
    // The first four are busy for ten minutes and then idle for ten; the others are there for the last ten.
    assert!((1.8..2.01).contains(&pods) && (0.45..0.51).contains(&rouse), "{figures}");
    assert_eq!(fs::read_to_string(&svg).unwrap().matches("<circle").count(), 13);

    assert!(run(&arguments, &Vec::new()).await.1.contains("It assumes"));
    assert!(run(&[&arguments[..], &["--from", "2h"]].concat(), &Vec::new()).await.1.contains("traces that last 1h"));
}
