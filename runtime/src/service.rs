//! The worker's gRPC service. Each placement has one task that takes it through its whole stay:
//! load, serve, drain, free.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::BoxStream;
use rouse_api::MAX_MESSAGE_BYTES;
use rouse_api::rpc::worker_server::{self, WorkerServer};
use rouse_api::rpc::{
    Allowance, GenerateRequest, Phase, PlaceReply, PlaceRequest, Resident, Revision, Tier, Usage, WatchRequest,
    WorkerState,
};
use rouse_backend::Backend;
use tokio::net::UnixListener;
use tokio::sync::{Notify, Semaphore, mpsc, watch};
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::{Request, Response, Status};

use crate::engine::{self, Command};
use crate::grammars::Grammars;
use crate::load::{Loaded, load};
use crate::sequence::{Reply, Sequence};

/// Usage changes with every step, and is reported no more often than this.
const USAGE_PERIOD: Duration = Duration::from_millis(200);

/// What admits requests to a serving placement.
struct Door {
    /// A permit for each request that the engine may hold.
    admissions: Arc<Semaphore>,
    grammars: Arc<Grammars>,
    vocab_size: usize,
    max_context: usize,
}

struct Placement {
    report: Resident,
    door: Option<Arc<Door>>,
    leave: Arc<Notify>,
}

pub struct Worker<B: Backend> {
    backend: Arc<B>,
    engine: mpsc::Sender<Command<B>>,
    placements: watch::Sender<BTreeMap<u64, Placement>>,
}

impl<B: Backend> Clone for Worker<B> {
    fn clone(&self) -> Self {
        Self { backend: self.backend.clone(), engine: self.engine.clone(), placements: self.placements.clone() }
    }
}

impl<B: Backend> Worker<B> {
    pub fn new(backend: B) -> std::io::Result<Self> {
        let backend = Arc::new(backend);
        let engine = engine::spawn(backend.clone())?;
        Ok(Self { backend, engine, placements: watch::Sender::default() })
    }

    /// Serves until `stop` ends. A worker without its engine is of no use, so that is an error.
    pub async fn serve(self, listener: UnixListener, stop: impl Future<Output = ()>) -> std::io::Result<()> {
        let service = WorkerServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        // A gateway's many hang-ups are not the attack that the default limits guard against.
        let mut server = tonic::transport::Server::builder()
            .max_concurrent_streams(None)
            .http2_max_pending_accept_reset_streams(Some(1 << 16));
        tokio::select! {
            outcome = server.add_service(service).serve_with_incoming(UnixListenerStream::new(listener)) => outcome.map_err(std::io::Error::other),
            () = self.engine.closed() => Err(std::io::Error::other("the engine has stopped")),
            () = stop => Ok(()),
        }
    }

    fn update(&self, placement: u64, change: impl FnOnce(&mut Placement)) {
        self.placements.send_modify(|all| all.get_mut(&placement).map(change).unwrap_or_default());
    }

    async fn host(self, placement: u64, model: String, revision: Revision, allowance: Allowance, leave: Arc<Notify>) {
        let started = Instant::now();
        let outcome = tokio::select! {
            outcome = load(&self.backend, &model, revision, allowance) => Some(outcome),
            () = leave.notified() => None,
        };
        match outcome {
            Some(Ok(loaded)) => {
                tracing::info!(model, seconds = format_args!("{:.2}", started.elapsed().as_secs_f64()), "loaded");
                self.serve_placement(placement, loaded, allowance, &leave).await;
            }
            Some(Err(error)) => {
                self.update(placement, |it| {
                    (it.report.phase, it.report.failure) = (Phase::Failed.into(), error.to_string())
                });
                leave.notified().await;
            }
            None => {}
        }
        self.placements.send_modify(|all| drop(all.remove(&placement)));
    }

    async fn serve_placement(&self, placement: u64, loaded: Loaded<B>, allowance: Allowance, leave: &Notify) {
        let Loaded { replica, compiler, vocab_size } = loaded;
        let (usage_sender, mut usage) = watch::channel(Usage::default());
        self.engine.send(Command::Install(placement, Box::new(replica), usage_sender)).await.ok();
        // Twice the batch: a gateway refills a place before the engine has noticed that it is free.
        let permits = 2 * allowance.max_batch;
        let admissions = Arc::new(Semaphore::new(permits as usize));
        let door = Door {
            admissions: admissions.clone(),
            grammars: Grammars::new(compiler),
            vocab_size,
            max_context: allowance.max_context as usize,
        };
        self.update(placement, |it| (it.report.phase, it.door) = (Phase::Serving.into(), Some(Arc::new(door))));

        let report_usage = async {
            while usage.changed().await.is_ok() {
                let latest = *usage.borrow_and_update();
                self.update(placement, |it| it.report.usage = Some(latest));
                tokio::time::sleep(USAGE_PERIOD).await;
            }
        };
        tokio::select! { () = report_usage => {}, () = leave.notified() => {} }

        self.update(placement, |it| (it.report.phase, it.door) = (Phase::Draining.into(), None));
        let _every_permit = admissions.acquire_many(permits).await;
        self.engine.send(Command::Remove(placement)).await.ok();
        while usage.changed().await.is_ok() {}
    }
}

impl Door {
    /// Refuses whatever would break the engine. The gateway has better words for each of these.
    fn check(&self, request: &GenerateRequest) -> Result<(), Status> {
        let biased = request.sampling.iter().flat_map(|sampling| sampling.logit_bias.keys());
        let cause = if request.prompt.is_empty() || request.generated.len() >= request.max_tokens as usize {
            "the request has no prompt, or nothing left to generate"
        } else if request.prompt.len() + request.generated.len() >= self.max_context {
            "the prompt fills the model's context"
        } else if request
            .prompt
            .iter()
            .chain(&request.generated)
            .chain(biased)
            .any(|token| *token as usize >= self.vocab_size)
        {
            "a token lies outside the model's vocabulary"
        } else {
            return Ok(());
        };
        Err(Status::invalid_argument(cause))
    }
}

#[tonic::async_trait]
impl<B: Backend> worker_server::Worker for Worker<B> {
    type WatchStream = BoxStream<'static, Result<WorkerState, Status>>;
    type GenerateStream = ReceiverStream<Reply>;

    async fn place(&self, request: Request<PlaceRequest>) -> Result<Response<PlaceReply>, Status> {
        let request = request.into_inner();
        let (tier, placement) = (request.tier(), request.placement);
        if tier == Tier::Remote {
            self.update(placement, |it| it.leave.notify_one());
            return Ok(Response::new(PlaceReply {}));
        }
        let is_sound = |it: &Allowance| {
            it.max_batch > 0
                && it.kv_tokens >= u64::from(it.max_context).next_multiple_of(rouse_backend::BLOCK_TOKENS as u64)
        };
        let (Some(revision), Some(allowance)) = (request.revision, request.allowance.filter(is_sound)) else {
            return Err(Status::invalid_argument("serving needs a revision, and an allowance with KV for one context"));
        };
        self.placements.send_modify(|all| {
            all.entry(placement).or_insert_with(|| {
                let leave = Arc::new(Notify::new());
                tokio::spawn(self.clone().host(placement, request.model, revision, allowance, leave.clone()));
                Placement { report: Resident { placement, ..Resident::default() }, door: None, leave }
            });
        });
        Ok(Response::new(PlaceReply {}))
    }

    async fn watch(&self, _: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let mut placements = self.placements.subscribe();
        placements.mark_changed();
        Ok(Response::new(Box::pin(async_stream::stream! {
            while placements.changed().await.is_ok() {
                let residents = placements.borrow_and_update().values().map(|it| it.report.clone()).collect();
                yield Ok(WorkerState { residents });
            }
        })))
    }

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        let mut request = request.into_inner();
        let placement = request.placement;
        let door = self.placements.borrow().get(&placement).and_then(|it| it.door.clone());
        let door = door.ok_or_else(|| Status::unavailable("the model is not serving here"))?;
        let admission =
            door.admissions.clone().try_acquire_owned().map_err(|_| Status::unavailable("the worker is full"))?;
        door.check(&request)?;
        let matcher = match request.grammar.take() {
            Some(grammar) => Some(door.grammars.clone().matcher(grammar, request.generated.clone()).await?),
            None => None,
        };
        let (sequence, replies) = Sequence::new(request, door.max_context, matcher, admission);
        let sent = self.engine.send(Command::Submit(placement, Box::new(sequence))).await;
        sent.map_err(|_| Status::unavailable("the engine has stopped"))?;
        Ok(Response::new(ReceiverStream::new(replies)))
    }
}
