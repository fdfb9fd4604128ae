//! All that is behind a gateway: a pool with one model, and a worker that ends every reply at once.

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use rouse_api::rpc::*;
use rouse_checkpoint::{Checkpoint, Settings, Source, Vocabulary};
use tonic::{Request, Response, Status, Streaming};

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

const TOKENIZER: &str = "tokenizer";

#[derive(Clone)]
pub struct Behind {
    model: ModelEntry,
    tokenizer: Asset,
    template: Asset,
    end_token: u32,
    /// The first that the worker was sent.
    pub request: Arc<Mutex<Option<GenerateRequest>>>,
}

impl Behind {
    pub async fn new(folder: &Path, address: String) -> anyhow::Result<Self> {
        let checkpoint = Checkpoint::resolve(&Source::Folder(folder.into()), &Access::default()).await?;
        let (config, tokenizer, settings) =
            tokio::try_join!(checkpoint.config(), checkpoint.tokenizer(), Settings::read(&checkpoint))?;
        let description = Description {
            max_context: config.max_context,
            vocab_size: config.vocab_size as u32,
            tokenizer: TOKENIZER.into(),
            chat_template: Some("template".into()),
            special_tokens: settings.special_tokens.clone(),
            tool_format: settings.tool_format().name(),
            ..Description::default()
        };
        let model = ModelEntry {
            name: "model".into(),
            tier: Tier::Serving.into(),
            max_wait_ms: 10_000,
            description: Some(description),
            routes: vec![Route { address, capacity: 512, ..Route::default() }],
            ..ModelEntry::default()
        };
        Ok(Self {
            model,
            end_token: settings.end_tokens(&Vocabulary::parse(&tokenizer, config.vocab_size)?)[0],
            tokenizer: Asset { content: tokenizer },
            template: Asset { content: settings.chat_template.context("the model has no chat template")?.into() },
            request: Arc::default(),
        })
    }
}

#[tonic::async_trait]
impl pool_server::Pool for Behind {
    type AttachStream = Stream<Catalogue>;

    async fn attach(&self, demand: Request<Streaming<Demand>>) -> Reply<Self::AttachStream> {
        let catalogue = Catalogue { models: vec![self.model.clone()], workers: Vec::new() };
        let nothing_more = demand.into_inner().try_filter_map(async |_| Ok(None));
        Ok(Response::new(stream::iter([Ok(catalogue)]).chain(nothing_more).boxed()))
    }

    async fn get_asset(&self, request: Request<AssetRequest>) -> Reply<Asset> {
        Ok(Response::new(if request.get_ref().hash == TOKENIZER { &self.tokenizer } else { &self.template }.clone()))
    }

    async fn tally(&self, _: Request<KeyUses>) -> Reply<KeyUses> {
        Ok(Response::new(KeyUses::default()))
    }

    async fn meter(&self, _: Request<MeterReport>) -> Reply<MeterReply> {
        Ok(Response::new(MeterReply {}))
    }

    async fn get_spending(&self, _: Request<SpendingRequest>) -> Reply<Spending> {
        Err(Status::unimplemented("nobody reads the metrics"))
    }

    async fn get_savings(&self, _: Request<SpendingRequest>) -> Reply<Savings> {
        Err(Status::unimplemented("nobody opens the page"))
    }

    async fn add_capture(&self, _: Request<Capture>) -> Reply<CaptureReply> {
        Err(Status::unimplemented("the model has no capture"))
    }

    async fn get_capture(&self, _: Request<Capture>) -> Reply<Capture> {
        Err(Status::unimplemented("the model has no capture"))
    }

    async fn announce(&self, _: Request<Announcement>) -> Reply<AnnounceReply> {
        Err(Status::unimplemented("no gateway calls this"))
    }
}

#[tonic::async_trait]
impl worker_server::Worker for Behind {
    type WatchStream = Stream<WorkerState>;
    type GenerateStream = Stream<GeneratedToken>;

    async fn generate(&self, request: Request<GenerateRequest>) -> Reply<Self::GenerateStream> {
        self.request.lock().expect("nothing panics under it").get_or_insert(request.into_inner());
        let end = GeneratedToken { token: self.end_token, finish: Finish::Stop.into(), ..GeneratedToken::default() };
        Ok(Response::new(stream::iter([Ok(end)]).boxed()))
    }

    async fn describe(&self, _: Request<DescribeRequest>) -> Reply<DeviceReport> {
        Err(Status::unimplemented("no gateway calls this"))
    }

    async fn place(&self, _: Request<Orders>) -> Reply<PlaceReply> {
        Err(Status::unimplemented("no gateway calls this"))
    }

    async fn watch(&self, _: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        Err(Status::unimplemented("no gateway calls this"))
    }
}
