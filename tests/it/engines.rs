//! `engine: vllm`, with a mock in vLLM's place.

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cuda::with_gpus;
use crate::harness::*;
use crate::mock_vllm::Mock;

/// Models with these fields, which have the tiny Granite unless they name a source.
pub async fn serve(mock: &Mock, models: Value, flags: &[&str], variables: &Variables) -> (Server, TempDir) {
    let manifest = |(name, spec): (&String, &Value)| {
        let spec = with(json!({"source": fixture("granite")}), spec.clone());
        json!({"apiVersion": "rouse.dev/v1alpha1", "kind": "Model", "metadata": {"name": name}, "spec": spec})
            .to_string()
    };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("models.yaml");
    std::fs::write(&file, models.as_object().unwrap().iter().map(manifest).collect::<Vec<_>>().join("\n---\n"))
        .unwrap();
    let own = ["-f", file.to_str().unwrap(), "--vllm", &mock.program(), "--memory", "6GiB"];
    (Server::start(&[&own, flags].concat(), variables).await, folder)
}

/// The mock goes on with `text`, and then ends.
pub async fn complete(server: &Server, mock: &Mock, text: &str, more: Value) -> Value {
    let mut reply = Vec::new();
    for letter in text.chars() {
        let token =
            server.answer("/tokenize", &json!({"model": "m", "prompt": letter, "add_special_tokens": false})).await;
        reply.push(token["tokens"][0].as_u64().unwrap() as u32);
    }
    reply.push(END_TOKEN.parse().unwrap());
    mock.state().calls.clear();
    mock.state().reply = reply;
    server.answer(COMPLETIONS, &with(json!({"model": "m", "prompt": [5, 6, 7]}), more)).await
}

fn text(reply: &Value) -> [&str; 2] {
    ["text", "finish_reason"].map(|field| reply["choices"][0][field].as_str().unwrap())
}

/// For each call: the length of its prompt, and what held its tokens.
fn calls(mock: &Mock) -> String {
    let one = |call: &Value| {
        let held =
            [("structured_outputs", "g"), ("allowed_token_ids", "a")].into_iter().find(|it| call.get(it.0).is_some());
        format!("{}{}", call["prompt"].as_array().unwrap().len(), held.unwrap_or_default().1)
    };
    mock.state().calls.iter().map(one).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn it_wakes_from_zero_passes_a_request_on_and_leaves_no_process() {
    let (mock, vllm) = (Mock::new(), json!({"args": ["--enforce-eager"], "env": {"OWN": "1"}}));
    let models = json!({"m": {"engine": "vllm", "vllm": vllm, "maxContext": 10, "scaling": {"parkAfter": "2s"}}});
    let (server, _folder) = serve(&mock, models, &[], &vec![("HF_TOKEN", "secret".into())]).await;
    assert!(mock.starts().is_empty());
    let reply =
        complete(&server, &mock, "abc", json!({"temperature": 0.5, "logit_bias": {"9": 2}, "logprobs": 2})).await;
    assert_eq!((text(&reply), &reply["usage"]["prompt_tokens_details"]["cached_tokens"]), (["abc", "stop"], &json!(2)));
    assert_eq!(reply["choices"][0]["logprobs"]["token_logprobs"][0], -2.0);
    let call = mock.state().calls[0].clone();
    let passed = json!([call["prompt"], call["temperature"], call["logit_bias"], call["stop_token_ids"]]);
    assert_eq!(passed, json!([[5, 6, 7], 0.5, {"9": 2.0}, [301]]));
    assert_eq!(text(&complete(&server, &mock, "abc", json!({"max_tokens": 2})).await), ["ab", "length"]);
    assert_eq!(text(&complete(&server, &mock, "abcdefghi", json!({})).await), ["abcdefg", "length"]);

    mock.chatter("it quotes a prompt").await;
    server.until_status(|it| it["workers"] == json!([])).await;
    let start = mock.starts().concat();
    let wanted =
        ["--max-model-len=10 ", "--tensor-parallel-size=1 ", "--kv-cache-memory-bytes=", " --enforce-eager ", "OWN=1"];
    assert!(
        wanted.iter().all(|it| start.contains(it)) && !start.contains("secret") && !start.contains("sleep-mode"),
        "{start}"
    );
    assert!(server.log().contains("mock is starting") && !server.log().contains("quotes"));
    assert_eq!(mock.living(), 0);
}

#[tokio::test]
async fn a_reply_keeps_to_its_grammar_whatever_vllm_makes_of_that() {
    let mock = Mock::new();
    let (server, _folder) = serve(&mock, json!({"m": {}}), &["--engine", "vllm"], &Vec::new()).await;
    for (written, refuses, want, made) in
        [("a7c", false, "a7c", "3g"), ("axc", false, "a0c", "3g 4a 5"), ("a7cd", true, "a7c", "3g 3 6a")]
    {
        mock.state().refuses_grammars = refuses;
        let reply = complete(&server, &mock, written, json!({"guided_regex": "a[0-9]c"})).await;
        assert_eq!((text(&reply), &*calls(&mock)), ([want, "stop"], made));
    }
}

#[tokio::test]
async fn vllm_is_never_sent_a_list_of_tokens_that_would_end_it() {
    let (mock, folder) = (Mock::new(), copy_of("granite"));
    let edit = |name: &str, change: &dyn Fn(&mut Value)| {
        let mut file = serde_json::from_slice(&std::fs::read(folder.path().join(name)).unwrap()).unwrap();
        change(&mut file);
        std::fs::write(folder.path().join(name), file.to_string()).unwrap();
    };
    edit("config.json", &|config| config["vocab_size"] = 2000.into());
    edit("tokenizer.json", &|it| (400..2000).for_each(|id| it["model"]["vocab"][format!("7{id}")] = id.into()));
    let (server, _folder) =
        serve(&mock, json!({"m": {"source": folder.path()}}), &["--engine", "vllm"], &Vec::new()).await;
    // The mock takes no notice of a bias.
    assert_eq!(text(&complete(&server, &mock, "ax", json!({"guided_regex": "a[0-9]+"})).await), ["a0", "stop"]);
    assert_eq!(calls(&mock), format!("3g {}4a 5", "4 ".repeat(24)));
    let refused = mock.state().reply[1].to_string();
    assert_eq!(mock.state().calls[1]["logit_bias"], json!({refused: -100.0}));
    let bias = Value::from_iter((0..1001).map(|token| (token.to_string(), 1)));
    server.refuses(COMPLETIONS, json!({"model": "m", "prompt": "a", "logit_bias": bias}), 400, "`logit_bias`").await;
}

#[tokio::test]
async fn a_reply_goes_on_after_vllm_has_died_and_nothing_outlives_a_killed_worker() {
    let mock = Mock::new();
    let (server, _folder) = serve(&mock, json!({"m": {"engine": "vllm"}}), &[], &Vec::new()).await;
    mock.state().dies_after = Some(2);
    let reply = complete(&server, &mock, "abcxe", json!({"guided_regex": "abc[0-9]e"})).await;
    assert_eq!((text(&reply), &*calls(&mock), mock.starts().len()), (["abc0e", "stop"], "3g 5 6a 7", 2));
    signal(server.worker().await.unwrap(), Signal::KILL);
    eventually("its processes to end", async || (mock.living() == 0).then_some(())).await;
}

#[tokio::test]
async fn what_keeps_it_from_serving_is_named() {
    let mock = Mock::new();
    let models = json!({
        "bad": {"engine": "vllm", "vllm": {"args": ["--bad"]}},
        "wide": {"engine": "vllm", "gpus": 2},
        "bert": {"engine": "vllm", "source": fixture("bert")},
        "m": {"engine": "vllm"},
        "tuned": {"base": "m", "source": fixture("adapters/granite-all")},
    });
    let (server, _folder) = serve(&mock, models, &[], &Vec::new()).await;
    let ask = |model| json!({"model": model, "prompt": "a"});
    server.refuses(COMPLETIONS, ask("bad"), 503, "(exit status: 3; ValueError: no such thing as --bad)").await;
    server.refuses(COMPLETIONS, ask("wide"), 503, "needs 2 GPUs").await;
    server.refuses(COMPLETIONS, ask("bert"), 503, "leave `engine` out").await;
    server.refuses(COMPLETIONS, ask("tuned"), 503, "takes no adapter").await;
    std::fs::remove_file(mock.program()).unwrap();
    server.refuses(COMPLETIONS, ask("m"), 503, "name its program with --vllm").await;
}

#[tokio::test]
async fn on_gpus_it_sleeps_and_trades_them_with_native_workers() {
    let mock = Mock::new();
    let native = json!({"exclusive": true});
    let models =
        json!({"m": {"engine": "vllm", "gpus": 2, "scaling": {"parkAfter": "300ms"}}, "a": native, "b": native});
    let (server, _folder) = serve(&mock, models, &["--min-residency", "200ms"], &with_gpus(2, &[])).await;
    let devices = async || {
        let status = server.status().await;
        status["workers"].as_array().unwrap().iter().map(|it| it["devices"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    let ask = async |model| server.answer(COMPLETIONS, &json!({"model": model, "prompt": "a", "max_tokens": 1})).await;
    let tier = |status: &Value| status["models"][2]["tier"] == "parked";
    tokio::join!(ask("a"), ask("b"));
    assert_eq!(devices().await, [1, 1]);

    for _ in 0..2 {
        assert_eq!(text(&complete(&server, &mock, "abc", json!({})).await), ["abc", "stop"]);
        server.until_status(tier).await;
        eventually("it to sleep", async || (mock.state().commands.len() % 2 == 1).then_some(())).await;
    }
    assert_eq!(
        (devices().await, mock.state().commands.join(" ")),
        (vec![2], "/sleep?level=1 /wake_up /sleep?level=1".into())
    );
    let [start] = &mock.starts()[..] else { panic!("it was started more than once") };
    let wanted = [
        "--tensor-parallel-size=2 ",
        "--enable-sleep-mode ",
        "--gpu-memory-utilization=0.675 ",
        "CUDA_VISIBLE_DEVICES=0,1 ",
    ];
    assert!(wanted.iter().all(|it| start.contains(it)), "{start}");

    ask("a").await;
    assert_eq!((devices().await, mock.living()), (vec![1], 0));
}

#[tokio::test]
async fn a_model_of_higher_priority_keeps_its_device() {
    keeps_its_device(json!({"priority": 1})).await;
}

#[tokio::test]
async fn a_replica_that_must_stay_keeps_its_device() {
    keeps_its_device(json!({"scaling": {"minReplicas": 1}})).await;
}

async fn keeps_its_device(native: Value) {
    let mock = Mock::new();
    let models = json!({"m": {"engine": "vllm", "scaling": {"maxWait": "1500ms"}}, "a": native});
    let (server, _folder) = serve(&mock, models, &["--min-residency", "100ms"], &Vec::new()).await;
    server.answer(COMPLETIONS, &json!({"model": "a", "prompt": "a", "max_tokens": 1})).await;
    let (worker, response) =
        (server.worker().await, server.post(COMPLETIONS, json!({"model": "m", "prompt": "a"})).await);
    assert!(response.text().await.unwrap().contains("hold the devices"));
    assert_eq!((server.worker().await, mock.starts().len()), (worker, 0));
}

#[tokio::test]
async fn a_model_changes_its_engine_on_the_device_that_its_own_replica_must_keep() {
    let (mock, scaling) = (Mock::new(), json!({"minReplicas": 1}));
    let (server, folder) =
        serve(&mock, json!({"m": {"scaling": scaling}}), &["--min-residency", "100ms"], &Vec::new()).await;
    let (file, device) =
        (folder.path().join("models.yaml"), |status: &Value| status["workers"][0]["device"] == "cpu: vLLM");
    let native = std::fs::read_to_string(&file).unwrap();
    for (manifest, is_vllm) in [(native.replace(r#""scaling""#, r#""engine":"vllm","scaling""#), true), (native, false)]
    {
        server.until_status(|it| it["models"][0]["replicas"] == 1).await;
        std::fs::write(&file, manifest).unwrap();
        server
            .until_status(|it| it["models"][0]["replicas"] == 1 && it["workers"][1].is_null() && device(it) == is_vllm)
            .await;
        assert_eq!(mock.living() > 0, is_vllm);
    }
}

#[tokio::test]
async fn the_plan_is_for_vllm_where_it_must_be_and_says_so() {
    let folder = copy_of("llama");
    let path = folder.path().join("config.json");
    let (config, source) = (std::fs::read_to_string(&path).unwrap(), folder.path().to_str().unwrap());
    for (architecture, flags, succeeds, mention) in [
        ("Llama", &["--gpus", "2"][..], true, "These are estimates"),
        ("Llama", &["--gpus", "2", "--engine", "native"], false, "--engine vllm"),
        ("Llama", &["--gpus", "3", "--gpu", "H100"], false, "cannot be dealt out to 3"),
        ("DeepseekV3", &[], true, "`engine: vllm`"),
        ("DeepseekV3", &["--json"], true, r#""estimated": true"#),
        ("DeepseekV3", &["--engine", "native"], false, "`engine: vllm`"),
        ("Novel", &[], false, "`engine: vllm`"),
        ("Novel", &["--engine", "vllm"], true, "from the tensor headers"),
    ] {
        std::fs::write(&path, config.replace("LlamaFor", &format!("{architecture}For"))).unwrap();
        let (succeeded, output) = run(&[&["plan", source], flags].concat(), &Vec::new()).await;
        assert!(succeeded == succeeds && output.contains(mention), "{architecture} {flags:?}: {output}");
    }
}
