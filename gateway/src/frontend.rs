//! What turns one model's text into tokens and back. It is fetched from the pool, so a gateway needs no
//! storage credentials: at once if there are few models, and else on first use.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use lru::LruCache;
use rouse_api::ToolFormat;
use rouse_api::rpc::pool_client::PoolClient;
use rouse_api::rpc::{AssetRequest, Description, Pooling};
use rouse_checkpoint::Vocabulary;
use tokio::sync::OnceCell;
use tonic::transport::Channel;

use crate::blocking;
use crate::dialect::Thinking;
use crate::error::ApiError;
use crate::prompt::{Recipe, Runners, Sandbox, Template, Tokenizer};
use crate::queue::Queues;

/// A tokenizer takes some tens of megabytes. Beyond this many, the stalest is built again when needed.
const MAX_FRONTENDS: NonZeroUsize = NonZeroUsize::new(32).unwrap();

/// With up to this many models, no first request waits for a tokenizer to be built.
const MAX_EAGER_MODELS: usize = 8;

/// All that a frontend is made from. Fine-tunes of one base usually share it.
type Key = ([Option<String>; 4], BTreeMap<String, String>, Option<usize>);

fn output_size(description: &Description) -> Option<usize> {
    (description.pooling() == Pooling::None).then_some(description.vocab_size as usize)
}

pub struct Frontend {
    /// No other has it.
    pub id: String,
    pub tokenizer: Tokenizer,
    pub vocabulary: Vocabulary,
    pub template: Template,
}

impl Frontend {
    /// The error says what is wrong with the tokenizer. `vocab_size` is that of the model's output, if it has one.
    pub fn new(tokenizer: &[u8], vocab_size: Option<usize>, template: Template) -> Result<Self, String> {
        let vocabulary = vocab_size.map(|size| Vocabulary::parse(tokenizer, size)).transpose();
        let vocabulary = vocabulary.map_err(|error| error.to_string())?.unwrap_or_default();
        let damaged = |error| format!("tokenizer.json is damaged: {error}; replace it, then restart Rouse");
        Ok(Self { id: crate::new_id(""), tokenizer: Tokenizer::new(tokenizer).map_err(damaged)?, vocabulary, template })
    }

    /// How the reply to this prompt may begin with reasoning.
    pub fn thinking_after(&self, prompt: &str) -> Option<Thinking> {
        self.template.reasoning?.after(prompt, &self.vocabulary)
    }
}

pub struct Frontends {
    pool: PoolClient<Channel>,
    runners: Arc<dyn Runners>,
    built: Mutex<LruCache<Key, Arc<OnceCell<Arc<Frontend>>>>>,
}

impl Frontends {
    pub fn new(pool: PoolClient<Channel>) -> Self {
        Self { pool, runners: Sandbox::new(), built: Mutex::new(LruCache::new(MAX_FRONTENDS)) }
    }

    /// `None` if the pool cannot supply its parts just now: it is away, or has moved on to other files.
    pub async fn get(&self, model: &str, description: &Description) -> Result<Option<Arc<Frontend>>, ApiError> {
        let cell = {
            let mut cache = self.built.lock().unwrap_or_else(PoisonError::into_inner);
            let Description { tokenizer, chat_template, tool_template, special_tokens, tool_format, .. } =
                description.clone();
            cache
                .get_or_insert(
                    (
                        [Some(tokenizer), chat_template, tool_template, Some(tool_format)],
                        special_tokens,
                        output_size(description),
                    ),
                    Arc::default,
                )
                .clone()
        };
        let fetch_and_build = async || {
            let tokenizer = self.asset(&description.tokenizer).await.ok_or(None)?;
            let chat = self.text(description.chat_template.as_deref()).await.ok_or(None)?;
            let tool = self.text(description.tool_template.as_deref()).await.ok_or(None)?;
            self.build(model, description, tokenizer, chat, tool).await.map_err(Some)
        };
        match cell.get_or_try_init(fetch_and_build).await {
            Ok(frontend) => Ok(Some(frontend.clone())),
            Err(error) => error.map_or(Ok(None), Err),
        }
    }

    /// Never ends. What fails here is left for a request to find and report.
    pub async fn build_ahead(&self, queues: &Queues) {
        let (mut catalogues, mut tried) = (queues.catalogue_changes(), Vec::new());
        loop {
            let before = std::mem::replace(&mut tried, queues.descriptions(MAX_EAGER_MODELS));
            for (model, description) in tried.iter().filter(|described| !before.contains(described)) {
                self.get(model, description).await.ok();
            }
            catalogues.changed().await.ok();
        }
    }

    async fn build(
        &self,
        model: &str,
        description: &Description,
        tokenizer: Bytes,
        chat: Option<String>,
        tool: Option<String>,
    ) -> Result<Arc<Frontend>, ApiError> {
        let (model, description, runners) = (model.to_owned(), description.clone(), self.runners.clone());
        blocking(move || {
            // A newer operator may name a format that this gateway lacks.
            let format = description.tool_format.parse().unwrap_or(ToolFormat::Generic);
            let vocab_size = output_size(&description);
            let template =
                Template::new(Recipe { chat, tool, special_tokens: description.special_tokens, format }, runners);
            let frontend = Frontend::new(&tokenizer, vocab_size, template);
            frontend.map(Arc::new).map_err(|cause| ApiError::unavailable(&model, cause))
        })
        .await
    }

    async fn asset(&self, hash: &str) -> Option<Bytes> {
        Some(self.pool.clone().get_asset(AssetRequest { hash: hash.to_owned() }).await.ok()?.into_inner().content)
    }

    async fn text(&self, hash: Option<&str>) -> Option<Option<String>> {
        let Some(hash) = hash else { return Some(None) };
        Some(Some(String::from_utf8_lossy(&self.asset(hash).await?).into_owned()))
    }
}
