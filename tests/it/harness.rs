//! Starts `rouse` with an environment of its own, and talks to it as a client would.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// In the byte-level tiny tokenizer.
pub const END_TOKEN: &str = "301";
pub const CALL_TOKEN: &str = "302";
const PATIENCE: Duration = Duration::from_secs(60);

pub type Variables = Vec<(&'static str, String)>;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(fixture(name)).unwrap().flatten() {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

/// The tiny Granite, with a context so long that a request can run for hours.
pub fn long_context() -> TempDir {
    let folder = copy_of("granite");
    let config = folder.path().join("config.json");
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap().replace("2048", "1048576")).unwrap();
    folder
}

/// Nothing of the developer's settings reaches it, and by default it reaches no hub, S3 or GPU.
pub fn rouse(home: &Path, variables: &Variables) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rouse"));
    command
        .env_clear()
        .env("HOME", home)
        .env("TMPDIR", home)
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .env("ROUSE_DEVICE", "cpu")
        .env("HF_HUB_OFFLINE", "1");
    command.envs(variables.iter().cloned()).kill_on_drop(true);
    command
}

/// Whether the command succeeded, and all that it printed.
pub async fn run(arguments: &[&str], variables: &Variables) -> (bool, String) {
    let home = tempfile::tempdir().unwrap();
    let output = rouse(home.path(), variables).args(arguments).output().await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Serves HTTP on a free port of this machine until the test ends.
pub async fn host<S, B>(service: S) -> String
where
    S: hyper::service::Service<hyper::Request<hyper::body::Incoming>, Response = hyper::Response<B>>
        + Clone
        + Send
        + 'static,
    S::Future: Send,
    S::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
    B: hyper::body::Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()),
            );
        }
    });
    url
}

pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let wait = async {
        loop {
            match probe().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub fn signal(pid: u64, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// `base` with the fields of `more`.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

pub fn chat(more: Value) -> Value {
    with(
        json!({"model": "m", "messages": [{"role": "user", "content": "What is the weather?"}], "temperature": 0, "max_tokens": 12}),
        more,
    )
}

pub struct Server {
    pub url: String,
    pub child: Child,
    /// Ends once the server and all its workers have closed their log.
    pub log_reader: tokio::task::JoinHandle<()>,
    log: Arc<Mutex<String>>,
    client: reqwest::Client,
    _home: TempDir,
}

impl Server {
    /// Serves the tiny Granite as `m`.
    pub async fn tiny(flags: &[&str]) -> Self {
        Self::start(&[&[&*format!("m={}", fixture("granite").display())], flags].concat(), &Vec::new()).await
    }

    pub async fn start(arguments: &[&str], variables: &Variables) -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut command = rouse(home.path(), variables);
        command.args(["serve", "--listen", "127.0.0.1:0", "--threads", "1"]).args(arguments).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (log, mut lines) =
            (Arc::new(Mutex::new(String::new())), BufReader::new(child.stderr.take().unwrap()).lines());
        let sink = log.clone();
        let log_reader = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                println!("{line}");
                *sink.lock().unwrap() += &format!("{line}\n");
            }
        });
        let address =
            async || Some(log.lock().unwrap().split_once("listening on ")?.1.split_whitespace().next()?.to_owned());
        let url = eventually("the server to listen", address).await;
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        Self { url, child, log_reader, log, client, _home: home }
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub fn peak_mebibytes(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id().unwrap())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
    }

    pub async fn get(&self, path: &str) -> reqwest::Response {
        self.client.get(format!("{}{path}", self.url)).send().await.unwrap()
    }

    pub async fn post(&self, path: &str, body: impl ToString) -> reqwest::Response {
        self.client.post(format!("{}{path}", self.url)).body(body.to_string()).send().await.unwrap()
    }

    pub async fn answer(&self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body).await;
        let (status, reply): (_, Value) = (response.status(), response.json().await.unwrap());
        assert_eq!(status, 200, "{reply}");
        reply
    }

    pub async fn chunks(&self, path: &str, body: &Value) -> Vec<Value> {
        let response = self.post(path, with(body.clone(), json!({"stream": true}))).await;
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        events(&response.text().await.unwrap())
    }

    /// Checks a refusal's status, shape and wording.
    pub async fn refuses(&self, path: &str, body: impl ToString, status: u16, mention: &str) {
        let response = self.post(path, body).await;
        let (got, reply): (_, Value) = (response.status(), response.json().await.unwrap());
        let error = &reply["error"];
        assert!(
            got == status && error["message"].as_str().unwrap().contains(mention),
            "wanted {status} {mention:?}, got {got} {reply}"
        );
        assert!(error["type"].is_string() && error["code"].is_string() && error.get("param").is_some(), "{reply}");
    }

    pub async fn status(&self) -> Value {
        self.get("/status").await.json().await.unwrap()
    }

    pub async fn until_status(&self, holds: impl Fn(&Value) -> bool) -> Value {
        eventually("a status", async || Some(self.status().await).filter(&holds)).await
    }

    pub async fn worker(&self) -> Option<u64> {
        self.status().await["workers"][0]["pid"].as_u64()
    }

    pub async fn until_metric(&self, line: &str) {
        eventually(line, async || {
            self.get("/metrics").await.text().await.unwrap().lines().any(|it| it == line).then_some(())
        })
        .await;
    }
}

/// The JSON events of a stream, which must end as OpenAI's do.
pub fn events(text: &str) -> Vec<Value> {
    let events = text.strip_suffix("data: [DONE]\n\n").expect("the stream ends with [DONE]").split_terminator("\n\n");
    events.filter_map(|event| event.strip_prefix("data: ")).map(|data| serde_json::from_str(data).unwrap()).collect()
}

/// One string field of every chunk's choice, joined.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk["choices"][0].pointer(pointer)?.as_str()).collect()
}

pub async fn long_server(flags: &[&str]) -> (Server, TempDir) {
    let folder = long_context();
    (Server::start(&[&[&*format!("m={}", folder.path().display())], flags].concat(), &Vec::new()).await, folder)
}

pub async fn endless(server: &Server) -> reqwest::Response {
    let request = json!({"model": "m", "prompt": "The weather", "seed": 1, "max_tokens": 1 << 20, "ignore_eos": true, "stream": true});
    server.post(COMPLETIONS, request).await.error_for_status().unwrap()
}

pub async fn first_chunks(response: &mut reqwest::Response, count: usize) -> String {
    chunks_after(Vec::new(), response, count).await
}

/// The same, of a stream of which `bytes` have been read.
pub async fn chunks_after(mut bytes: Vec<u8>, response: &mut reqwest::Response, count: usize) -> String {
    let ends = |bytes: &[u8]| bytes.windows(2).filter(|pair| pair == b"}\n").count();
    let mut found = ends(&bytes);
    while found <= count {
        let chunk = response.chunk().await.unwrap().unwrap();
        found += ends(&chunk);
        bytes.extend(chunk);
    }
    let text = String::from_utf8_lossy(&bytes);
    let whole: String = text.split_inclusive("\n\n").filter(|event| event.starts_with("data")).take(count).collect();
    joined(&events(&format!("{whole}data: [DONE]\n\n")), "/text")
}
