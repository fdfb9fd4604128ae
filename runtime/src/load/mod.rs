//! Brings a model into host memory, packed for the back end: from the node's cache, or else from its
//! source. A model that is to serve goes on to the device as it comes.

mod image;
mod pipeline;
mod upload;

use std::sync::Arc;

use prost::Message;
use rouse_api::rpc::{Access, Revision};
use rouse_backend::{Backend, Bytes, DeviceError};
use rouse_checkpoint::{Cache, Checkpoint, Config, Entry, Layout, Settings, TensorIndex, Vocabulary};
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
}

pub struct Packed {
    pub config: Config,
    pub notes: Arc<Notes>,
    /// As [`Image`] lays them out.
    pub weights: Bytes,
    /// The cache entry that `weights` is a mapping of, if it is one.
    pub entry: Option<Entry>,
}

impl Packed {
    /// It blocks.
    pub fn from_cache<B: Backend>(cache: &Cache, revision: &str, upload: Option<&Upload<B>>) -> Option<Self> {
        let sink = |total, offset, piece: &[u8]| drop(upload.map(|upload| upload.write(total, offset, piece)));
        let entry = cache.stream(revision, B::PACKING, &sink)?;
        let notes = Notes::decode(entry.notes()).ok()?;
        let (config, weights) = (Config::parse(&notes.config_json).ok()?, entry.weights());
        let is_whole = Image::of::<B>(&Layout::of(&config)).bytes == weights.len();
        is_whole.then(|| Self { config, notes: Arc::new(notes), weights, entry: Some(entry) })
    }

    /// When it returns, cancelled or not, it holds no memory but the result's.
    pub async fn from_source<B: Backend>(
        model: &str,
        revision: Revision,
        access: &Access,
        upload: Option<Upload<B>>,
        cancel: &CancellationToken,
    ) -> Result<(Self, Option<Upload<B>>), LoadError> {
        let survey = async {
            let checkpoint = Checkpoint::open(revision, access).await?;
            let (json, index) = tokio::try_join!(checkpoint.config_json(), TensorIndex::read(&checkpoint))?;
            Ok::<_, LoadError>((Arc::new(checkpoint), Config::parse(&json)?, json, index))
        };
        let (checkpoint, config, json, index) =
            cancel.run_until_cancelled(survey).await.ok_or(LoadError::Cancelled)??;

        let (stop, label, layout) = (cancel.child_token(), format!("loading {model}"), Layout::of(&config));
        let weights = spawn_blocking({
            let (checkpoint, stop) = (checkpoint.clone(), stop.clone());
            move || pipeline::run(&checkpoint, &index, &layout, upload.as_ref(), label, &stop).map(|it| (it, upload))
        });
        let notes = stop.run_until_cancelled(read_notes(&checkpoint, json, config.vocab_size)).await;
        if let Some(Err(_)) = notes {
            stop.cancel();
        }
        let weights = weights.await?;
        let (notes, (weights, upload)) = (notes.transpose()?, weights?);
        Ok((Self { config, notes: Arc::new(notes.ok_or(LoadError::Cancelled)?), weights, entry: None }, upload))
    }
}

async fn read_notes(checkpoint: &Checkpoint, config_json: Bytes, vocab_size: usize) -> Result<Notes, LoadError> {
    let (tokenizer, settings) = tokio::try_join!(checkpoint.tokenizer(), Settings::read(checkpoint))?;
    spawn_blocking(move || {
        let vocabulary = Vocabulary::parse(&tokenizer, vocab_size)?;
        Ok(Notes {
            config_json,
            end_tokens: settings.end_tokens(&vocabulary),
            token_bytes: vocabulary.tokens().concat(),
            token_lengths: vocabulary.tokens().iter().map(|token| token.len() as u32).collect(),
        })
    })
    .await?
}
