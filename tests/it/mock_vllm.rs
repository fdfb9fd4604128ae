//! A `vllm` for tests. Its process is a script with a stubborn child, and its socket leads to a server in the test.

use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::UnixListener;

const SCRIPT: &str = r#"#!/bin/sh
here=$(dirname "$0")
case "$*" in *--bad*) echo "(APIServer pid=1) ValueError: no such thing as --bad" >&2; exit 3 ;; esac
(trap '' TERM; exec sleep 1000) &
echo "$$ $! $* $(env | tr '\n' ' ')" >>"$here/starts"
ln -s "$here/socket" "$4"
echo "mock is starting"
while sleep 0.05; do [ ! -e "$here/chatter" ] || { cat "$here/chatter"; rm "$here/chatter"; }; done
"#;

#[derive(Default)]
pub struct State {
    /// What it writes after the first call's prompt, whatever the grammar.
    pub reply: Vec<u32>,
    /// It dies after it has given this many tokens of a call.
    pub dies_after: Option<usize>,
    pub refuses_grammars: bool,
    /// The bodies of the completions, and the paths of other commands.
    pub calls: Vec<Value>,
    pub commands: Vec<String>,
    /// The start that has died.
    dead: Option<usize>,
}

pub struct Mock {
    folder: TempDir,
    state: Arc<Mutex<State>>,
}

fn starts(folder: &Path) -> Vec<String> {
    fs::read_to_string(folder.join("starts")).unwrap_or_default().lines().map(str::to_owned).collect()
}

impl State {
    fn answer(&mut self, path: &str, call: Value, starts: usize) -> (u16, String) {
        if path != "/v1/completions" {
            self.commands.extend((path != "/health").then(|| path.to_owned()));
            return (if self.dead == Some(starts) { 503 } else { 200 }, String::new());
        }
        self.calls.push(call.clone());
        if self.refuses_grammars && call["structured_outputs"].is_object() {
            return (400, json!({"error": {"message": "Invalid structural tag specification."}}).to_string());
        }
        let listed =
            [call["allowed_token_ids"].as_array().map(Vec::len), call["logit_bias"].as_object().map(|it| it.len())];
        assert!(listed.iter().all(|count| *count <= Some(1024)), "vLLM would have ended");
        let length = |call: &Value| call["prompt"].as_array().unwrap().len();
        let tokens: Vec<Value> = match call["allowed_token_ids"].get(0) {
            Some(first) => vec![first.clone()],
            None => self.reply[length(&call) - length(&self.calls[0])..].iter().map(|it| json!(it)).collect(),
        };
        let event = |token: &Value| {
            let top = json!({format!("token_id:{token}"): -2.0, "token_id:70": -0.5, "token_id:71": -1.0});
            let logprobs = call["logprobs"].as_u64().map(|_| json!({"token_logprobs": [-2.0], "top_logprobs": [top]}));
            format!("data: {}\n\n", json!({"choices": [{"token_ids": [token], "logprobs": logprobs}]}))
        };
        let events = tokens.iter().take(call["max_tokens"].as_u64().unwrap() as usize).map(event);
        if let Some(count) = self.dies_after.take() {
            self.dead = Some(starts);
            return (200, events.take(count).collect());
        }
        let usage = json!({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 2}}});
        (200, format!("{}data: {usage}\n\ndata: [DONE]\n\n", events.collect::<String>()))
    }
}

impl Mock {
    pub fn new() -> Self {
        let mock = Self { folder: tempfile::tempdir().unwrap(), state: Arc::default() };
        // Written by another process, since a file that a fork of this one holds open cannot be run.
        let source = mock.folder.path().join("source");
        fs::write(&source, SCRIPT).unwrap();
        assert!(std::process::Command::new("cp").arg(source).arg(mock.program()).status().unwrap().success());
        fs::set_permissions(mock.program(), fs::Permissions::from_mode(0o755)).unwrap();
        let (folder, state) = (mock.folder.path().to_owned(), mock.state.clone());
        let listener = UnixListener::bind(folder.join("socket")).unwrap();
        let service = service_fn(move |request: Request<hyper::body::Incoming>| {
            let (folder, state) = (folder.clone(), state.clone());
            async move {
                let (path, body) = (request.uri().to_string(), request.collect().await.unwrap().to_bytes());
                let call = serde_json::from_slice(&body).unwrap_or_default();
                let (status, text) = state.lock().unwrap().answer(&path, call, starts(&folder).len());
                Ok::<_, Infallible>(Response::builder().status(status).body(Full::new(Bytes::from(text))).unwrap())
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let builder = hyper::server::conn::http1::Builder::new();
                tokio::spawn(builder.serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        mock
    }

    pub fn program(&self) -> String {
        self.folder.path().join("vllm").display().to_string()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// A line for each: its two process ids, its arguments and its environment.
    pub fn starts(&self) -> Vec<String> {
        starts(self.folder.path())
    }

    /// Its processes that have not ended, of all starts.
    pub fn living(&self) -> usize {
        let lives = |pid: &&str| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| !it.contains(") Z"));
        self.starts().iter().flat_map(|line| line.split(' ').take(2)).filter(lives).count()
    }

    /// Has it write to its output, and waits until it has.
    pub async fn chatter(&self, text: &str) {
        let [draft, path] = ["draft", "chatter"].map(|name| self.folder.path().join(name));
        fs::write(&draft, format!("{text}\n")).and_then(|()| fs::rename(&draft, &path)).unwrap();
        crate::harness::eventually("its output", async || (!path.exists()).then_some(())).await;
    }
}
