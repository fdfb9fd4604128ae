//! Brings a model into host memory, packed for the back end: from the node's cache, or else from its
//! source. A model that is to serve goes on to the device as it comes.

mod image;
mod pipeline;
mod upload;

use std::sync::Arc;

use futures::future::OptionFuture;
use prost::Message;
use rouse_api::rpc::{Access, Quantization, Revision};
use rouse_backend::{Backend, Bytes, DeviceError};
use rouse_checkpoint::{Cache, Checkpoint, Config, Configs, Entry, Recipe, Settings, TensorIndex, Vocabulary};
use tokio::task::{JoinError, spawn_blocking};
use tokio_util::sync::CancellationToken;

pub use image::Image;
pub use upload::{Upload, Uploaded};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Checkpoint(#[from] rouse_checkpoint::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("cannot set up the load: {0}; check that the machine has the memory that --memory promises")]
    System(#[from] std::io::Error),
    #[error("loading broke off: {0}")]
    Task(#[from] JoinError),
    #[error("{0}")]
    Vllm(String),
    #[error("the load was called off")]
    Cancelled,
}

/// All that serving needs besides the weights, so that a cached model wakes without its source.
#[derive(Message)]
pub struct Notes {
    #[prost(bytes = "bytes", tag = "1")]
    config_json: Bytes,
    #[prost(uint32, repeated, tag = "2")]
    pub end_tokens: Vec<u32>,
    /// Every token's bytes, end to end, and the length of each.
    #[prost(bytes = "vec", tag = "3")]
    pub token_bytes: Vec<u8>,
    #[prost(uint32, repeated, tag = "4")]
    pub token_lengths: Vec<u32>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    draft_config_json: Option<Bytes>,
}

fn parse_configs(target: &[u8], draft: Option<&[u8]>, quantization: Quantization) -> Result<Configs, LoadError> {
    Ok(Configs::new(Config::parse(target)?, draft.map(Config::parse).transpose()?, quantization)?)
}

pub struct Packed {
    pub configs: Configs,
    pub notes: Arc<Notes>,
    /// As [`Image`] lays them out.
    pub weights: Bytes,
    /// The cache entry that `weights` is a mapping of, if it is one.
    pub entry: Option<Entry>,
}

impl Packed {
    /// It blocks.
    pub fn from_cache<B: Backend>(
        backend: &B,
        cache: &Cache,
        recipe: &Recipe,
        upload: Option<&Upload<B>>,
    ) -> Option<Self> {
        let sink = |total, offset, piece: &[u8]| drop(upload.map(|upload| upload.write(total, offset, piece)));
        let open = |packing: String| Some((cache.stream(&recipe.id(), &packing, &sink)?, packing));
        let (entry, packing) = Image::packings(backend).find_map(open)?;
        let (notes, weights) = (Notes::decode(entry.notes()).ok()?, entry.weights());
        let configs =
            parse_configs(&notes.config_json, notes.draft_config_json.as_deref(), recipe.quantization).ok()?;
        let images = Image::all(backend, &configs);
        let fits = Image::packing::<B>(&images) == packing && Image::bytes(&images) == weights.len();
        fits.then(|| Self { configs, notes: Arc::new(notes), weights, entry: Some(entry) })
    }

    /// When it returns, cancelled or not, it holds no memory but the result's.
    pub async fn from_source<B: Backend>(
        backend: &B,
        model: &str,
        Recipe { revision, draft, quantization, .. }: Recipe,
        access: &Access,
        upload: Option<Upload<B>>,
        cancel: &CancellationToken,
    ) -> Result<(Self, Option<Upload<B>>), LoadError> {
        let survey = async |revision: Revision| {
            let checkpoint = Checkpoint::open(revision, access).await?;
            let (json, index) = tokio::try_join!(checkpoint.config_json(), TensorIndex::read(&checkpoint))?;
            Ok::<_, LoadError>(((Arc::new(checkpoint), index), json))
        };
        let surveys = async {
            tokio::try_join!(survey(revision), async { OptionFuture::from(draft.map(survey)).await.transpose() })
        };
        let ((target, json), draft) = cancel.run_until_cancelled(surveys).await.ok_or(LoadError::Cancelled)??;
        let (checkpoint, (draft, draft_json)) = (target.0.clone(), draft.unzip());
        let configs = parse_configs(&json, draft_json.as_deref(), quantization)?;

        let (stop, label, images) = (cancel.child_token(), format!("loading {model}"), Image::all(backend, &configs));
        let weights = spawn_blocking({
            let (sources, stop) = ([target].into_iter().chain(draft).collect::<Vec<_>>(), stop.clone());
            move || pipeline::run(&sources, &images, upload.as_ref(), label, &stop).map(|it| (it, upload))
        });
        let notes = read_notes(&checkpoint, json, draft_json, &configs.target);
        let notes = stop.run_until_cancelled(notes).await;
        if let Some(Err(_)) = notes {
            stop.cancel();
        }
        let weights = weights.await?;
        let (notes, (weights, upload)) = (notes.transpose()?, weights?);
        Ok((Self { configs, notes: Arc::new(notes.ok_or(LoadError::Cancelled)?), weights, entry: None }, upload))
    }
}

async fn read_notes(
    checkpoint: &Checkpoint,
    config_json: Bytes,
    draft_config_json: Option<Bytes>,
    config: &Config,
) -> Result<Notes, LoadError> {
    let tokens =
        if config.is_encoder() { Notes::default() } else { read_tokens(checkpoint, config.vocab_size).await? };
    Ok(Notes { config_json, draft_config_json, ..tokens })
}

/// Notes without the configs.
pub async fn read_tokens(checkpoint: &Checkpoint, vocab_size: usize) -> Result<Notes, LoadError> {
    let (tokenizer, settings) = tokio::try_join!(checkpoint.tokenizer(), Settings::read(checkpoint))?;
    spawn_blocking(move || {
        let vocabulary = Vocabulary::parse(&tokenizer, vocab_size)?;
        Ok(Notes {
            end_tokens: settings.end_tokens(&vocabulary),
            token_bytes: vocabulary.tokens().concat(),
            token_lengths: vocabulary.tokens().iter().map(|token| token.len() as u32).collect(),
            ..Notes::default()
        })
    })
    .await?
}
