//! Serving from the hub, of which these tests run a small stand-in.

use std::convert::Infallible;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::harness::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// No download of the weights brings more than an eighth of them.
    Cut,
    /// The first download of the weights stops halfway, and stays open.
    Stall,
    Corrupt,
    /// The API names a commit that the mirror does not hold.
    Behind,
}

/// The offset of each download of the weights.
type Downloads = Arc<Mutex<Vec<usize>>>;

fn tree() -> Vec<Value> {
    let entry = |file: fs::DirEntry| {
        let (name, content) = (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap());
        let hash = hex::encode(Sha256::digest(&content));
        json!({"type": "file", "path": name, "size": content.len(), "oid": hash[..40], "lfs": (name == WEIGHTS).then(|| json!({"oid": hash}))})
    };
    fs::read_dir(fixture("granite")).unwrap().flatten().map(entry).collect()
}

fn respond(
    request: &Request<Incoming>,
    fault: Fault,
    downloads: &Downloads,
) -> (hyper::http::response::Builder, Vec<u8>) {
    let (ok, path) = (Response::builder(), request.uri().path());
    if request.headers().get("authorization").is_none_or(|value| value != "Bearer test-token") {
        return (ok.status(401), Vec::new());
    }
    if path == "/api/models/org/tiny/revision/main" {
        let commit = if fault == Fault::Behind { COMMIT.replace('0', "f") } else { COMMIT.into() };
        return (ok, json!({"sha": commit}).to_string().into());
    }
    if path == "/org/tiny/resolve/main/config.json" && fault == Fault::Behind {
        return (ok.header("x-repo-commit", COMMIT), Vec::new());
    }
    if path == format!("/api/models/org/tiny/tree/{COMMIT}") {
        return match request.uri().query() {
            Some("cursor=2") => (ok, json!(tree()[2..]).to_string().into()),
            _ => (ok.header("link", format!("<{path}?cursor=2>; rel=\"next\"")), json!(tree()[..2]).to_string().into()),
        };
    }
    let Some(name) = path.strip_prefix(&format!("/org/tiny/resolve/{COMMIT}/")) else {
        return (ok.status(404), Vec::new());
    };
    let range =
        request.headers().get("range").and_then(|range| range.to_str().unwrap()["bytes=".len()..].split_once('-'));
    let (offset, last) = range.map_or((0, None), |(first, last)| (first.parse().unwrap(), last.parse::<usize>().ok()));
    let mut content = fs::read(fixture("granite").join(name)).unwrap().split_off(offset);
    content.truncate(last.map_or(usize::MAX, |last| last + 1 - offset));
    let ok = ok.status(if range.is_some() { 206 } else { 200 }).header("content-length", content.len());
    if name == WEIGHTS && last.is_none() {
        downloads.lock().unwrap().push(offset);
        match fault {
            Fault::Cut => content.truncate((offset + content.len()) / 8),
            Fault::Stall if offset == 0 => content.truncate(content.len() / 2),
            Fault::Corrupt => *content.last_mut().unwrap() ^= 1,
            _ => {}
        }
    }
    (ok, content)
}

async fn hub(home: &Path, fault: Fault) -> (Variables, Downloads) {
    let downloads = Downloads::default();
    let seen = downloads.clone();
    let endpoint = host(hyper::service::service_fn(move |request| {
        let (response, content) = respond(&request, fault, &seen);
        // Yielding lets the content go out before a short body ends the connection.
        let flush = futures::stream::once(tokio::task::yield_now()).map(|()| Bytes::new());
        let length = response.headers_ref().unwrap().get("content-length");
        let stalls = fault == Fault::Stall && length.is_some_and(|it| *it != content.len().to_string());
        let frames = futures::stream::iter([Bytes::from(content)])
            .chain(flush)
            .chain(futures::stream::pending().take(usize::from(stalls)))
            .map(|bytes| Ok::<_, Infallible>(Frame::data(bytes)));
        std::future::ready(response.body(StreamBody::new(frames)))
    }));
    let variables =
        [("HF_ENDPOINT", endpoint.await), ("HF_HUB_OFFLINE", "0".into()), ("HF_HOME", home.display().to_string())];
    fs::write(home.join("token"), "test-token\n").unwrap();
    (variables.into(), downloads)
}

#[tokio::test]
async fn a_download_resumes_fills_the_standard_cache_and_is_not_repeated() {
    let home = tempfile::tempdir().unwrap();
    let (variables, downloads) = hub(home.path(), Fault::Cut).await;
    let request = chat(json!({"model": "org/tiny"}));
    let first = Server::start(&["org/tiny"], &variables).await.answer(CHAT, &request).await;
    let repo = home.path().join("hub/models--org--tiny");
    assert_eq!(fs::read_to_string(repo.join("refs/main")).unwrap(), COMMIT);
    let weights = repo.join("snapshots").join(COMMIT).join(WEIGHTS);
    assert!(weights.is_symlink() && fs::read(weights).unwrap() == fs::read(fixture("granite").join(WEIGHTS)).unwrap());

    for variables in [variables, vec![("HF_HUB_CACHE", home.path().join("hub").display().to_string())]] {
        assert_eq!(
            Server::start(&["hf://org/tiny"], &variables).await.answer(CHAT, &request).await["choices"],
            first["choices"]
        );
    }
    let offsets = downloads.lock().unwrap();
    assert!(offsets.len() >= 8 && offsets.is_sorted_by(|one, next| one < next), "{offsets:?}");
}

#[tokio::test]
async fn a_download_that_stalls_goes_on_from_where_it_was() {
    let home = tempfile::tempdir().unwrap();
    let (variables, downloads) = hub(home.path(), Fault::Stall).await;
    Server::start(&["m=org/tiny"], &variables).await.answer(CHAT, &chat(json!({}))).await;
    assert!(matches!(downloads.lock().unwrap()[..], [0, (1..)]), "{downloads:?}");
}

#[tokio::test]
async fn a_mirror_that_is_behind_gives_the_commit_that_it_holds() {
    let home = tempfile::tempdir().unwrap();
    Server::start(&["m=org/tiny"], &hub(home.path(), Fault::Behind).await.0).await.answer(CHAT, &chat(json!({}))).await;
}

#[tokio::test]
async fn corrupt_weights_are_never_served() {
    let home = tempfile::tempdir().unwrap();
    let server = Server::start(&["m=org/tiny"], &hub(home.path(), Fault::Corrupt).await.0).await;
    server.refuses(CHAT, chat(json!({})), 503, "wrong size or checksum").await;
}

#[tokio::test]
async fn a_model_that_the_hub_will_not_give_is_explained() {
    let home = tempfile::tempdir().unwrap();
    let (variables, _) = hub(home.path(), Fault::None).await;
    for (source, extra, mention) in [
        ("m=org/absent", ("HF_TOKEN", "test-token"), "404 Not Found; check the name"),
        ("m=org/tiny", ("HF_TOKEN", "stale"), "401 Unauthorized"),
        ("m=org/tiny", ("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE is set"),
    ] {
        let server = Server::start(&[source], &[variables.clone(), vec![(extra.0, extra.1.into())]].concat()).await;
        server.refuses(CHAT, chat(json!({})), 503, mention).await;
    }
}

#[tokio::test]
async fn neither_a_plan_nor_a_model_that_cannot_fit_downloads_the_weights() {
    let home = tempfile::tempdir().unwrap();
    let (variables, downloads) = hub(home.path(), Fault::None).await;
    let (succeeded, output) = run(&["plan", "org/tiny"], &variables).await;
    assert!(succeeded && output.contains("checked against the tensor headers"), "{output}");
    let server = Server::start(&["m=org/tiny", "--memory", "1MiB"], &variables).await;
    server.refuses(CHAT, chat(json!({})), 503, "(1048576 bytes)").await;
    assert!(downloads.lock().unwrap().is_empty());
}
