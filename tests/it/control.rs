//! Waking and parking by hand, and what the admin routes tell of it.

use serde_json::{Value, json};

use crate::harness::*;

async fn command(server: &Server, arguments: &[&str]) -> (bool, String) {
    run(&[arguments, &["--url", &server.url]].concat(), &Vec::new()).await
}

#[tokio::test]
async fn a_model_is_woken_and_parked_by_hand_and_each_wake_is_told_once() {
    let server = Server::tiny(&[]).await;
    for (verb, said, tier, wakes) in [
        ("park", "m is already remote", "remote", 0),
        ("wake", "m has gone from remote to serving in", "serving", 1),
        ("wake", "m is already serving", "serving", 1),
        ("park", "m has gone from serving to parked in", "parked", 1),
        ("wake", "m has gone from parked to serving in", "serving", 2),
    ] {
        let ((succeeded, output), status) = (command(&server, &[verb, "m"]).await, server.status().await);
        assert!(succeeded && output.starts_with(said), "{output}");
        assert_eq!((&status["models"][0]["tier"], status["wakes"].as_array().unwrap().len()), (&json!(tier), wakes));
        let held = &status["workers"][0]["models"][0]["bytes"];
        assert_eq!(*held == status["models"][0]["memory"]["predicted_bytes"] && held.is_u64(), tier == "serving");
    }
    let wakes = server.status().await["wakes"].take();
    assert_eq!((&wakes[0]["from"], &wakes[1]["from"]), (&json!("parked"), &json!("remote")));
    assert!(wakes[0]["seconds"]["worker_start"] == 0.0 && wakes[1]["seconds"]["worker_start"].as_f64() > Some(0.0));
}

#[tokio::test]
async fn parking_waits_for_the_requests_in_flight() {
    let (server, _folder) = long_server(&[]).await;
    let (mut stream, nothing) = (endless(&server).await, json!({}));
    let mut parking = Box::pin(server.answer("/models/m/park", &nothing));
    tokio::select! {
        reply = &mut parking => panic!("it was parked under a request: {reply}"),
        _ = first_chunks(&mut stream, 300) => drop(stream),
    }
    assert_eq!(parking.await["tier"], "parked");
}

#[tokio::test]
async fn what_cannot_be_woken_or_parked_is_refused_with_the_cause() {
    let folder = copy_of("granite");
    let model = |name: &str, spec: Value| json!({"apiVersion": "rouse.dev/v1alpha1", "kind": "Model", "metadata": {"name": name}, "spec": spec});
    let models = [
        model("kept", json!({"source": folder.path(), "scaling": {"minReplicas": 1}})),
        model("tuned", json!({"source": fixture("adapters/granite-all"), "base": "kept"})),
        model("gone", json!({"source": folder.path().join("absent")})),
    ];
    let file = folder.path().join("models.yaml");
    std::fs::write(&file, models.map(|it| it.to_string()).join("\n---\n")).unwrap();
    let server = Server::start(&["-f", file.to_str().unwrap()], &Vec::new()).await;
    for (arguments, mention) in [
        (["park", "kept"], "`minReplicas`; set that to 0"),
        (["park", "tuned"], "park `kept`"),
        (["wake", "gone"], "cannot be served"),
        (["wake", "org/no model?"], "there is no model `org/no"),
    ] {
        let (succeeded, output) = command(&server, &arguments).await;
        assert!(!succeeded && output.contains(mention), "{output}");
    }
    assert_eq!(server.answer("/models/tuned/wake", &json!({})).await["name"], "kept");
    assert_eq!(server.get("/models/kept/wake").await.status(), 405);
}

#[tokio::test]
async fn a_form_on_a_web_page_wakes_nothing() {
    let server = Server::tiny(&[]).await;
    for (kind, status) in
        [("text/plain; application/json", 403), ("multipart/form-data", 403), ("application/json", 200)]
    {
        let request = reqwest::Client::new().post(format!("{}/models/m/wake", server.url));
        let reply = request.header("origin", "https://example.com").header("content-type", kind).send().await.unwrap();
        assert_eq!((reply.status().as_u16(), server.worker().await.is_some()), (status, status == 200), "{kind}");
    }
}
