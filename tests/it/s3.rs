//! `rouse push`, and serving from S3.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use s3s::auth::SimpleAuth;
use s3s::service::S3ServiceBuilder;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

/// An S3 server over `root` with the bucket `models`, and the settings that reach it.
async fn s3(root: &Path) -> Variables {
    fs::create_dir(root.join("models")).unwrap();
    let mut builder = S3ServiceBuilder::new(s3s_fs::FileSystem::new(root).unwrap());
    builder.set_auth(SimpleAuth::from_single("tester", "test-secret"));
    let endpoint = host(builder.build()).await;
    vec![
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_ACCESS_KEY_ID", "tester".into()),
        ("AWS_SECRET_ACCESS_KEY", "test-secret".into()),
    ]
}

async fn push(source: &Path, destination: &str, variables: &Variables) -> (bool, String) {
    run(&["push", source.to_str().unwrap(), destination], variables).await
}

#[tokio::test]
async fn a_pushed_checkpoint_is_the_same_files_and_gives_the_same_answers() {
    let (root, sharded) = (tempfile::tempdir().unwrap(), copy_of("llama"));
    let variables = s3(root.path()).await;
    // A shard lies in a subfolder, and both repeat the prefix.
    let (flat, nested) = ("model-00002-of-00004.safetensors", "m/m-2.safetensors");
    let index = sharded.path().join("model.safetensors.index.json");
    fs::write(&index, fs::read_to_string(&index).unwrap().replace(flat, nested)).unwrap();
    fs::create_dir(sharded.path().join("m")).unwrap();
    fs::rename(sharded.path().join(flat), sharded.path().join(nested)).unwrap();
    // Large enough to go in parts.
    fs::write(sharded.path().join("LICENSE"), (0..=250).collect::<Vec<u8>>().repeat(70_000)).unwrap();
    for (source, destination) in [(sharded.path(), "s3://models/m/"), (&fixture("granite"), "s3://models/m-v2")] {
        let (succeeded, output) = push(source, destination, &variables).await;
        assert!(succeeded, "{output}");
    }
    for file in fs::read_dir(sharded.path()).unwrap().flatten() {
        let pushed = fs::read(root.path().join("models/m").join(file.file_name())).ok();
        assert!(pushed == fs::read(file.path()).ok().filter(|_| file.file_name() != "expected.bin"), "{file:?}");
    }
    assert!(root.path().join("models/m").join(nested).is_file());

    let server = Server::start(&["s3://models/m", &format!("local={}", sharded.path().display())], &variables).await;
    let request = chat(json!({"logprobs": true}));
    assert_eq!(
        server.answer(CHAT, &request).await["choices"],
        server.answer(CHAT, &with(request, json!({"model": "local"}))).await["choices"]
    );

    let (succeeded, output) = push(&fixture("granite"), "s3://models/m", &variables).await;
    assert!(!succeeded && output.contains("model.safetensors.index.json of another checkpoint"), "{output}");
}

#[tokio::test]
async fn a_pushed_adapter_gives_the_same_answers() {
    let (root, folder) = (tempfile::tempdir().unwrap(), fixture("adapters/granite-all"));
    let variables = s3(root.path()).await;
    let (succeeded, output) = push(&folder, "s3://models/tuned", &variables).await;
    assert!(succeeded, "{output}");
    let (file, tuned) =
        (root.path().join("models.yaml"), |name, source| crate::manifests::manifest(name, source, "base: m"));
    fs::write(&file, [tuned("pushed", Path::new("s3://models/tuned")), tuned("local", &folder)].concat()).unwrap();
    let server =
        Server::start(&["-f", file.to_str().unwrap(), &format!("m={}", fixture("granite").display())], &variables)
            .await;
    let choices =
        async |model| server.answer(CHAT, &chat(json!({"model": model, "logprobs": true}))).await["choices"].take();
    assert_eq!(choices("pushed").await, choices("local").await);
}

#[tokio::test]
async fn vllm_reads_a_copy_in_the_cache_which_is_mended_and_evicted_as_any_entry() {
    let (root, cache, mock) =
        (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap(), crate::mock_vllm::Mock::new());
    let variables = s3(root.path()).await;
    let spec = |source| json!({"engine": "vllm", "source": source, "scaling": {"parkAfter": "100ms"}});
    for destination in ["s3://models/m", "s3://models/other"] {
        assert!(push(&fixture("granite"), destination, &variables).await.0);
    }
    let weights = fs::read(fixture("granite/model.safetensors")).unwrap();
    let flags = ["--cache-dir", cache.path().to_str().unwrap(), "--cache-size", &(2 * weights.len()).to_string()];
    let models = json!({"m": spec("s3://models/m"), "other": spec("s3://models/other")});
    let (server, _folder) = crate::engines::serve(&mock, models, &flags, &variables).await;
    mock.state().reply = vec![5];
    let wake = async |model| {
        server.answer(COMPLETIONS, &json!({"model": model, "prompt": [5], "max_tokens": 1})).await;
        server.until_status(|it| it["workers"] == json!([])).await;
        let copy = Path::new(mock.starts().last().unwrap().split(' ').nth(3).unwrap()).join("model.safetensors");
        assert!(copy.starts_with(cache.path()) && fs::read(&copy).unwrap() == weights);
        copy
    };
    let copy = wake("m").await;
    fs::write(&copy, "torn").unwrap();
    wake("m").await;
    server.until_status(|it| it["models"][0]["tier"] == "cached").await;
    fs::remove_dir_all(root.path().join("models/m")).unwrap();
    wake("m").await;
    wake("other").await;
    assert!(!copy.exists() && fs::read_dir(cache.path()).unwrap().count() == 1);

    let (server, _folder) =
        crate::engines::serve(&mock, json!({"m": spec("s3://models/other")}), &["--cache-size", "1KiB"], &variables)
            .await;
    server.refuses(CHAT, chat(json!({})), 503, "raise --cache-size").await;
    assert!(!server.log().contains("worker started"));
}

#[tokio::test]
async fn a_missing_bucket_or_prefix_is_named_and_the_model_serves_once_it_is_there() {
    let root = tempfile::tempdir().unwrap();
    let variables = s3(root.path()).await;
    let server = Server::start(&["s3://models/m", "lost=s3://absent/m"], &variables).await;
    server.refuses(CHAT, chat(json!({"model": "lost"})), 503, "the bucket `absent` does not exist").await;
    server.refuses(CHAT, chat(json!({})), 503, "s3://models/m/ has no config.json").await;
    assert!(push(&fixture("granite"), "s3://models/m", &variables).await.0);
    server.answer(CHAT, &chat(json!({}))).await;
}

#[tokio::test]
async fn wrong_or_missing_credentials_are_explained_without_the_secret() {
    let root = tempfile::tempdir().unwrap();
    let good = s3(root.path()).await;
    for variables in [[&good[..], &[("AWS_SECRET_ACCESS_KEY", "wrong-secret".into())]].concat(), good[..1].to_vec()] {
        let (succeeded, output) = push(&fixture("granite"), "s3://models/m", &variables).await;
        assert!(!succeeded && output.contains("AWS_PROFILE") && !output.contains("-secret"), "{output}");
    }
}

#[tokio::test]
async fn a_malformed_endpoint_or_a_wrong_region_is_named() {
    let root = tempfile::tempdir().unwrap();
    let good = s3(root.path()).await;
    let moved = hyper::service::service_fn(async |_| {
        hyper::Response::builder().status(301).body("<Error><Code>PermanentRedirect</Code></Error>".to_owned())
    });
    for (setting, mention) in [
        (("AWS_ENDPOINT_URL", "not a url".into()), "endpoint `not a url`"),
        (("AWS_REGION", "us east".into()), "region"),
        (("AWS_ENDPOINT_URL", host(moved).await), "set AWS_REGION"),
    ] {
        let (succeeded, output) = run(&["plan", "s3://models/m"], &[&good[..], &[setting]].concat()).await;
        assert!(!succeeded && output.contains(mention) && !output.contains("-secret"), "{output}");
    }
}

#[tokio::test]
async fn a_transfer_that_keeps_breaking_goes_on_from_where_it_was() {
    let root = tempfile::tempdir().unwrap();
    let mut variables = s3(root.path()).await;
    assert!(push(&fixture("granite"), "s3://models/m", &variables).await.0);
    // No connection carries more than a tenth of the weights.
    let limit = fs::metadata(fixture("granite").join("model.safetensors")).unwrap().len() / 10;
    let (listener, store) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), variables[0].1.replace("http://", ""));
    variables[0].1 = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let ((mut requests, mut to_client), (replies, mut to_store)) =
                (client.into_split(), TcpStream::connect(&store).await.unwrap().into_split());
            tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_store).await });
            tokio::spawn(async move { tokio::io::copy(&mut replies.take(limit), &mut to_client).await });
        }
    });
    let server =
        Server::start(&["s3://models/m", &format!("local={}", fixture("granite").display())], &variables).await;
    let request = chat(json!({"logprobs": true}));
    let local = server.answer(CHAT, &with(request.clone(), json!({"model": "local"}))).await;
    assert_eq!(server.answer(CHAT, &request).await["choices"], local["choices"]);
}

#[tokio::test]
async fn an_object_that_was_replaced_is_never_mixed_with_the_rest() {
    let root = tempfile::tempdir().unwrap();
    let variables = s3(root.path()).await;
    assert!(push(&fixture("granite"), "s3://models/m", &variables).await.0);
    let server = Server::start(&["s3://models/m"], &variables).await;
    server.until_status(|status| status["models"][0]["revision"].is_string()).await;
    let tuned = copy_of("granite");
    let mut weights = fs::read(tuned.path().join("model.safetensors")).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    fs::write(tuned.path().join("model.safetensors"), weights).unwrap();
    assert!(push(tuned.path(), "s3://models/m", &variables).await.0);
    server.refuses(CHAT, chat(json!({})), 503, "model.safetensors changed after").await;
    server.answer(CHAT, &chat(json!({}))).await;
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Throttled,
    Stalled,
    /// Tensors come in five parts, over longer than a stall may last.
    Slow,
    /// The body ends early, and nothing says how long it should be.
    Short,
    RangeIgnored,
}

/// Stands before the store, and spoils as many reads of the weights as `left` says.
async fn spoil(variables: &mut Variables, fault: Fault, left: Arc<AtomicUsize>) {
    let (store, client) = (variables[0].1.clone(), reqwest::Client::builder().no_proxy().build().unwrap());
    let service = hyper::service::service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
        let forward = client.request(request.method().clone(), format!("{store}{}", request.uri()));
        let is_read = request.uri().path().ends_with(".safetensors") && request.method() == "GET";
        let count_down = || left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
        let (fault, forward) =
            ((is_read && count_down().is_ok()).then_some(fault), forward.headers(request.headers().clone()));
        async move {
            let reply = forward.send().await?;
            let (mut status, mut headers) = (reply.status(), reply.headers().clone());
            let mut body = reply.bytes().await?;
            match fault {
                Some(Fault::Throttled) => {
                    headers.clear();
                    (status, body) = (503.try_into().unwrap(), "<Error><Code>SlowDown</Code></Error>".into());
                }
                Some(Fault::RangeIgnored) => {
                    body = fs::read(fixture("granite").join("model.safetensors")).unwrap().into();
                    headers.insert("content-length", body.len().into());
                    status = 200.try_into().unwrap();
                }
                Some(Fault::Short) => {
                    headers.remove("content-length");
                    body.truncate(body.len().div_ceil(2));
                }
                Some(Fault::Stalled) => body.truncate(body.len() / 2),
                Some(Fault::Slow) | None => {}
            }
            let rest = futures::stream::pending().take(usize::from(matches!(fault, Some(Fault::Stalled))));
            let (count, pause) =
                if matches!(fault, Some(Fault::Slow)) && body.len() > 20_000 { (5, 7) } else { (1, 0) };
            let parts: Vec<Bytes> =
                body.chunks(body.len().div_ceil(count).max(1)).map(Bytes::copy_from_slice).collect();
            let send = move |part| async move {
                tokio::time::sleep(Duration::from_secs(pause)).await;
                Ok::<_, std::io::Error>(Frame::data(part))
            };
            let frames = futures::stream::iter(parts).then(send).chain(rest);
            let mut response = hyper::Response::new(BodyExt::boxed(StreamBody::new(frames)));
            (*response.status_mut(), *response.headers_mut()) = (status, headers);
            Ok::<_, reqwest::Error>(response)
        }
    });
    variables[0].1 = host(service).await;
}

#[tokio::test]
async fn a_store_s_passing_fault_is_ridden_out_and_a_lasting_one_is_named_until_it_ends() {
    let request = chat(json!({"logprobs": true}));
    let want = Server::tiny(&[]).await.answer(CHAT, &request).await["choices"].take();
    let case = async |(fault, reads, mention): (Fault, usize, &str)| {
        let (root, left) = (tempfile::tempdir().unwrap(), Arc::new(AtomicUsize::new(0)));
        let mut variables = s3(root.path()).await;
        assert!(push(&fixture("granite"), "s3://models/m", &variables).await.0);
        spoil(&mut variables, fault, left.clone()).await;
        let server = Server::start(&["s3://models/m"], &variables).await;
        server.until_status(|status| status["models"][0]["revision"].is_string()).await;
        left.store(reads, Ordering::Relaxed);
        if !mention.is_empty() {
            server.refuses(CHAT, &request, 503, mention).await;
            left.store(0, Ordering::Relaxed);
        }
        assert_eq!(server.answer(CHAT, &request).await["choices"], want, "{fault:?}");
        assert_eq!(left.load(Ordering::Relaxed), 0);
    };
    let cases = [
        (Fault::Throttled, 5, ""),
        (Fault::Throttled, usize::MAX, "SlowDown"),
        (Fault::Stalled, 1, ""),
        (Fault::Short, 20, ""),
        (Fault::RangeIgnored, usize::MAX, "were asked for"),
    ];
    futures::future::join_all(cases.map(case)).await;
}

#[tokio::test]
async fn a_slow_load_is_left_to_finish_shows_its_progress_and_keeps_a_stream_open() {
    let (root, left) = (tempfile::tempdir().unwrap(), Arc::new(AtomicUsize::new(usize::MAX)));
    let mut variables = s3(root.path()).await;
    assert!(push(&fixture("granite"), "s3://models/m", &variables).await.0);
    spoil(&mut variables, Fault::Slow, left).await;
    let server = Server::start(&["s3://models/m", "--park-after", "1ms", "--release-after", "1s"], &variables).await;
    let stream = server.post(CHAT, chat(json!({"stream": true}))).await.text().await.unwrap();
    assert!(stream.matches(": waiting").count() >= 3, "{stream}");
    assert!(events(&stream).last().unwrap()["choices"][0]["finish_reason"].is_string(), "{stream}");
    assert!(server.log().matches(" so far").count() >= 3);
}

#[tokio::test]
async fn the_same_names_and_versions_at_another_endpoint_are_another_revision() {
    let (roots, mut revisions) = ([0, 1].map(|_| tempfile::tempdir().unwrap()), Vec::new());
    for root in &roots {
        let variables = s3(root.path()).await;
        assert!(push(&fixture("granite"), "s3://models/m", &variables).await.0);
        let access =
            rouse_api::rpc::Access { settings: variables.into_iter().map(|(name, it)| (name.into(), it)).collect() };
        let checkpoint =
            rouse_checkpoint::Checkpoint::resolve(&"s3://models/m".parse().unwrap(), &access).await.unwrap();
        revisions.push(checkpoint.revision().clone());
    }
    assert!(revisions[0].files == revisions[1].files && revisions[0].id != revisions[1].id);
}
