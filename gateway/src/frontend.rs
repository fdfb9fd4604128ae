//! What turns one model's text into tokens and back. It is fetched from the pool on first use, so a
//! gateway needs no storage credentials.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use lru::LruCache;
use rouse_api::rpc::pool_client::PoolClient;
use rouse_api::rpc::{AssetRequest, Description};
use rouse_checkpoint::Vocabulary;
use tokio::sync::OnceCell;
use tonic::transport::Channel;

use crate::blocking;
use crate::dialect::{self, Dialect};
use crate::error::ApiError;
use crate::prompt::{Template, Tokenizer};

/// A tokenizer takes some tens of megabytes. Beyond this many, the stalest is built again when needed.
const MAX_FRONTENDS: NonZeroUsize = NonZeroUsize::new(32).unwrap();

pub struct Frontend {
    pub tokenizer: Tokenizer,
    pub vocabulary: Vocabulary,
    pub template: Template,
    /// `None` if the model has no known way to call tools.
    pub dialect: Option<&'static dyn Dialect>,
}

pub struct Frontends {
    pool: PoolClient<Channel>,
    by_revision: Mutex<LruCache<String, Arc<OnceCell<Arc<Frontend>>>>>,
}

impl Frontends {
    pub fn new(pool: PoolClient<Channel>) -> Self {
        Self { pool, by_revision: Mutex::new(LruCache::new(MAX_FRONTENDS)) }
    }

    pub async fn get(&self, model: &str, description: &Description) -> Result<Arc<Frontend>, ApiError> {
        let cell = {
            let mut cache = self.by_revision.lock().unwrap_or_else(PoisonError::into_inner);
            cache.get_or_insert(description.revision.clone(), Arc::default).clone()
        };
        cell.get_or_try_init(|| self.build(model, description)).await.cloned()
    }

    async fn build(&self, model: &str, description: &Description) -> Result<Arc<Frontend>, ApiError> {
        let tokenizer = self.asset(model, &description.tokenizer).await?;
        let chat = self.text(model, description.chat_template.as_deref()).await?;
        let tool = self.text(model, description.tool_template.as_deref()).await?;
        let (model, description) = (model.to_owned(), description.clone());
        blocking(move || {
            let vocabulary = Vocabulary::parse(&tokenizer, description.vocab_size as usize);
            let vocabulary = vocabulary.map_err(|error| ApiError::unavailable(&model, error))?;
            let tokenizer = Tokenizer::new(&tokenizer).map_err(|error| {
                ApiError::unavailable(
                    &model,
                    format!("tokenizer.json is damaged: {error}; replace it, then restart Rouse"),
                )
            })?;
            let dialect = tool.as_ref().or(chat.as_ref()).and_then(|template| dialect::detect(template, &vocabulary));
            Ok(Arc::new(Frontend {
                tokenizer,
                vocabulary,
                template: Template::new(chat, tool, description.special_tokens),
                dialect,
            }))
        })
        .await
    }

    async fn asset(&self, model: &str, hash: &str) -> Result<Bytes, ApiError> {
        match self.pool.clone().get_asset(AssetRequest { hash: hash.to_owned() }).await {
            Ok(asset) => Ok(asset.into_inner().content),
            Err(status) => Err(ApiError::unavailable(model, format!("{}; try again", status.message()))),
        }
    }

    async fn text(&self, model: &str, hash: Option<&str>) -> Result<Option<String>, ApiError> {
        let Some(hash) = hash else { return Ok(None) };
        Ok(Some(String::from_utf8_lossy(&self.asset(model, hash).await?).into_owned()))
    }
}
