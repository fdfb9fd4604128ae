//! The gateway: OpenAI's and Anthropic's APIs in front, tokens behind.
//!
//! A request is checked, rendered and tokenized while its model may still be asleep, so a bad one
//! wakes nothing. It then waits in the model's queue, and the worker's tokens are turned into text
//! and tool calls by one incremental parser. A plain reply is the collected stream.

mod admission;
mod agent;
mod ahead;
mod dialect;
mod embedding;
mod error;
mod frontend;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod generation;
mod http;
mod link;
mod memo;
mod output;
mod preview;
mod prompt;
mod protocol;
mod queue;
mod relay;
mod reply;
mod request;
mod schema;
mod telemetry;
mod turns;

use std::sync::Arc;

use futures::future::OptionFuture;
use rouse_api::MAX_MESSAGE_BYTES;
use rouse_api::peers::{Dialer, Role};
use rouse_api::rpc::pool_client::PoolClient;
pub use rouse_grammar::THREAD_STACK_BYTES;
use tokio::net::TcpListener;
use tokio::task::{JoinError, JoinSet};
use tonic::transport::Channel;

use crate::error::ApiError;
pub use crate::http::{Certificate, CertificateError, Front};
pub use crate::preview::Preview;
pub use crate::prompt::{TEMPLATES_COMMAND, run_templates};

pub struct Gateway {
    state: Arc<State>,
    pool: PoolClient<Channel>,
    tasks: JoinSet<()>,
}

/// What all requests share.
struct State {
    admission: Arc<admission::Admission>,
    queues: Arc<queue::Queues>,
    frontends: frontend::Frontends,
    toolsets: request::Toolsets,
    results: agent::Results,
    embeddings: agent::Embeddings,
    metrics: telemetry::Metrics,
    meter: Arc<telemetry::Meter>,
    captures: telemetry::Captures,
    traces: Option<telemetry::Traces>,
    has_access_log: bool,
    started: i64,
}

impl Gateway {
    /// Keeps trying to attach to the pool at `address`. Its requests may hold `queue_bytes` together. The program must
    /// know [`TEMPLATES_COMMAND`].
    pub fn new(
        address: &str,
        dialer: Dialer,
        queue_bytes: usize,
        has_access_log: bool,
    ) -> Result<Self, tonic::transport::Error> {
        let pool =
            PoolClient::new(dialer.channel(address, Role::Operator)?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let queues = Arc::new(queue::Queues::new(dialer));
        let mut tasks = JoinSet::new();
        tasks.spawn(link::run(pool.clone(), queues.clone()));
        let state = Arc::new(State {
            admission: admission::Admission::new(queue_bytes),
            queues,
            frontends: frontend::Frontends::new(pool.clone()),
            toolsets: request::Toolsets::new(),
            results: agent::Results::new(),
            embeddings: agent::Embeddings::new(),
            metrics: telemetry::Metrics::new(),
            meter: telemetry::Meter::new(pool.clone()),
            captures: telemetry::Captures::new(pool.clone()),
            traces: telemetry::Traces::from_environment(),
            has_access_log,
            started: jiff::Timestamp::now().as_second(),
        });
        tasks.spawn(state.meter.clone().run());
        let shared = state.clone();
        tasks.spawn(async move { shared.frontends.build_ahead(&shared.queues).await });
        Ok(Self { state, pool, tasks })
    }

    /// Serves from when it has the catalogue until `stop` ends, and then until the requests already
    /// taken are answered. With `admin`, the routes for operators are there alone.
    pub async fn serve(
        mut self,
        listener: TcpListener,
        admin: Option<TcpListener>,
        front: Front,
        stop: impl Future<Output = ()>,
    ) {
        if front.keys.is_some() {
            self.tasks.spawn(link::tally(self.pool.clone(), self.state.admission.clone()));
        }
        let shards = http::Shards::start();
        http::serve(self.state.clone(), listener, admin, front, &shards, stop).await;
        self.state.meter.close().await;
        OptionFuture::from(self.state.traces.as_ref().map(telemetry::Traces::close)).await;
    }
}

/// Runs heavy work off the threads that do I/O.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(broke_off)
}

/// As [`blocking`] work does, this goes on to its end even if its client hangs up.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::spawn(Box::pin(work)).await.unwrap_or_else(broke_off)
}

fn broke_off<T>(_: JoinError) -> Result<T, ApiError> {
    Err(ApiError::internal("preparing the request broke off"))
}

/// A random id of 24 hex digits after `prefix`.
fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}
