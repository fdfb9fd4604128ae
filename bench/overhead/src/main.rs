//! What `rouse gateway` adds to a request: the same requests through it, and straight to a worker that answers at once.
//! Run it through `scripts/measure gateway`.

mod behind;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Parser;
use rouse_api::peers::{Dialer, Role};
use rouse_api::rpc::pool_server::PoolServer;
use rouse_api::rpc::worker_client::WorkerClient;
use rouse_api::rpc::worker_server::WorkerServer;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::transport::server::TcpIncoming;

use behind::Behind;

#[derive(Parser)]
struct Options {
    rouse: PathBuf,
    /// A checkpoint's folder
    model: PathBuf,
    /// A JSON list of chat requests. Each that is sent is given a question of its own
    requests: PathBuf,
    /// Requests a second
    #[arg(long, default_value = "1000")]
    rate: u32,
    /// Of each round
    #[arg(long, default_value = "5")]
    seconds: u32,
    #[arg(long, default_value = "9")]
    rounds: NonZeroUsize,
}

/// Tokio's timers count in whole milliseconds, so at such a period they would tick in pairs.
fn ticks(period: Duration, count: u32) -> mpsc::UnboundedReceiver<()> {
    let ((sender, receiver), start) = (mpsc::unbounded_channel(), Instant::now());
    std::thread::spawn(move || {
        for tick in 1..=count {
            std::thread::sleep((start + period * tick).saturating_duration_since(Instant::now()));
            sender.send(()).ok();
        }
    });
    receiver
}

/// Sends at even times, whether earlier requests have ended or not. Returns the median and the p99, in milliseconds.
async fn load<F>(options: &Options, mut send: impl FnMut(usize) -> F) -> anyhow::Result<[f64; 2]>
where
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let count = options.rate * options.seconds;
    let (mut ticks, mut tasks) = (ticks(Duration::from_secs(1) / options.rate, count), JoinSet::new());
    for index in 0..count {
        ticks.recv().await;
        let (request, sent) = (send(index as usize), Instant::now());
        tasks.spawn(async move { request.await.map(|()| sent.elapsed()) });
    }
    let mut times = tasks.join_all().await.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
    times.sort();
    Ok([50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3))
}

/// How long a virtual machine's cores have been ready to run while its host ran something else. Linux counts hundredths
/// of a second.
fn stolen_milliseconds() -> anyhow::Result<u64> {
    let times = std::fs::read_to_string("/proc/stat")?;
    Ok(10 * times.split_whitespace().nth(8).context("/proc/stat has no stolen time")?.parse::<u64>()?)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2].midpoint(values[(values.len() - 1) / 2])
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let chats: Vec<Value> = serde_json::from_slice(&std::fs::read(&options.requests)?)?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = format!("http://{}", listener.local_addr()?);
    let behind = Behind::new(&options.model, address.clone()).await?;
    let services = tonic::transport::Server::builder().add_service(PoolServer::new(behind.clone()));
    let services = services.add_service(WorkerServer::new(behind.clone()));
    tokio::spawn(services.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))));

    let front = TcpListener::bind("127.0.0.1:0").await?.local_addr()?.to_string();
    let flags = ["gateway", "--operator", &address, "--listen", &front, "--admin-listen", "127.0.0.1:0"];
    let _gateway = tokio::process::Command::new(&options.rouse).args(flags).kill_on_drop(true).spawn()?;
    let (http, url) = (reqwest::Client::new(), format!("http://{front}/models/model/v1/chat/completions"));
    let (bodies, mut numbers) = (chats.iter().map(Value::to_string).collect::<Vec<_>>(), 0u64..);
    let mut through = |index: usize| {
        let question = format!(r#""role":"user","content":"{}. "#, numbers.next().unwrap_or_default());
        let request =
            http.post(&url).body(bodies[index % bodies.len()].replace(r#""role":"user","content":""#, &question));
        async move { Ok(request.send().await?.error_for_status()?.bytes().await.map(drop)?) }
    };
    tokio::time::sleep(Duration::from_secs(1)).await;
    for index in 0..chats.len() {
        through(index).await.context("the gateway does not answer")?;
    }

    let request = behind.request.lock().expect("nothing panics under it").clone().context("no request has come")?;
    let worker = WorkerClient::new(Dialer::default().channel(&address, Role::Worker)?);
    let straight = |_| {
        let (mut worker, request) = (worker.clone(), request.clone());
        async move { Ok(worker.generate(request).await?.into_inner().message().await.map(drop)?) }
    };
    println!("A prompt has {} tokens.\n", request.prompt.len());
    println!("| ms: median, p99 | through the gateway | straight | added | taken by the host |\n|---|---|---|---|---|");
    let mut added = Vec::new();
    for round in 1..=options.rounds.get() {
        let before = stolen_milliseconds()?;
        let ([a, b], stolen) = (load(&options, &mut through).await?, stolen_milliseconds()? - before);
        let [c, d] = load(&options, straight).await?;
        println!("| round {round} | {a:.2}, {b:.2} | {c:.2}, {d:.2} | {:.2}, {:.2} | {stolen} |", a - c, b - d);
        added.push((a - c, b - d));
    }
    let (medians, tails) = added.into_iter().unzip();
    println!("| median of the rounds | | | {:.2}, {:.2} | |", median(medians), median(tails));
    Ok(())
}
