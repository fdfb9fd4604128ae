//! Reads what gateways and the planner must know of a model, without touching its weights.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use futures::future::OptionFuture;
use rouse_api::rpc::{Access, Description, Pooling, Revision, VllmOrder};
use rouse_api::{ModelSpec, ToolFormat, Vllm};
use rouse_checkpoint::{Adapter, Checkpoint, Config, Configs, Error, Plans, Recipe, Settings, VllmPlan, Vocabulary};
use tokio::sync::{OnceCell, Semaphore};

use crate::needs::Needs;

/// Each has connections of its own to its store.
const PARALLEL_READINGS: usize = 32;
/// Each takes some tens of megabytes while it is checked.
const PARALLEL_TOKENIZERS: usize = 2;

pub struct Described {
    /// What it was read for.
    pub spec: ModelSpec,
    /// Its `max_context` and `predicted_bytes` are left to the device.
    pub description: Description,
    pub recipe: Recipe,
    pub needs: Needs,
    /// Unless its engine is vLLM.
    pub config: Option<Config>,
    /// These keep its tokenizer and templates among the [`Assets`].
    _tokenizer: Arc<OnceCell<Asset>>,
    _templates: Vec<Arc<Bytes>>,
}

pub struct DescribedAdapter {
    /// What it was read for, and with.
    pub spec: ModelSpec,
    pub access: Access,
    pub revision: Revision,
    pub adapter: Adapter,
    /// Where its spec sets them. The base's stand in otherwise.
    pub template: Option<Asset>,
    pub tool_format: Option<ToolFormat>,
}

/// A content's hash, and what keeps it among the assets.
type Asset = (String, Arc<Bytes>);

/// Values that last as long as somebody else holds them.
struct Shared<T>(Mutex<HashMap<String, Weak<T>>>);

impl<T> Shared<T> {
    fn get(&self, key: &str) -> Option<Arc<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(key)?.upgrade()
    }

    fn get_or_insert(&self, key: String, value: T) -> Arc<T> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Only before the map grows, so that a sweep is paid for by as many new entries.
        if all.len() == all.capacity() {
            all.retain(|_, value| value.strong_count() > 0);
            let living = all.len();
            all.reserve(living);
        }
        let value = all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(value));
        all.insert(key, Arc::downgrade(&value));
        value
    }
}

/// Tokenizers and templates. Fine-tunes of one base share theirs, which is then fetched and checked once.
pub struct Assets {
    by_hash: Shared<Bytes>,
    tokenizers: Shared<OnceCell<Asset>>,
    readings: Semaphore,
    tokenizer_readings: Semaphore,
}

impl Assets {
    pub fn new() -> Self {
        Self {
            by_hash: Shared(Mutex::default()),
            tokenizers: Shared(Mutex::default()),
            readings: Semaphore::new(PARALLEL_READINGS),
            tokenizer_readings: Semaphore::new(PARALLEL_TOKENIZERS),
        }
    }

    pub fn asset(&self, hash: &str) -> Option<Bytes> {
        self.by_hash.get(hash).as_deref().cloned()
    }

    fn keep(&self, content: Bytes) -> Asset {
        let hash = blake3::hash(&content).to_string();
        (hash.clone(), self.by_hash.get_or_insert(hash, content))
    }

    /// Found here, a damaged tokenizer fails the description, and the next request reads it afresh.
    async fn read_tokenizer(&self, checkpoint: &Checkpoint, vocab_size: usize, embeds: bool) -> Result<Asset, Error> {
        let content = checkpoint.tokenizer().await?;
        let (_turn, copy) = (self.tokenizer_readings.acquire().await, content.clone());
        let check = tokio::task::spawn_blocking(move || Vocabulary::check(&copy, vocab_size, embeds));
        check.await.expect("parsing does not panic")?;
        Ok(self.keep(content))
    }

    /// `tokenizer` is the target's.
    async fn read_draft(&self, source: &str, tokenizer: Bytes, access: &Access) -> Result<(Checkpoint, Config), Error> {
        let checkpoint = Checkpoint::resolve(&source.parse()?, access).await?;
        let config = checkpoint.config().await?;
        let (own, ()) = tokio::try_join!(checkpoint.tokenizer(), checkpoint.check_tensors(&config))?;
        if own != tokenizer {
            let _turn = self.tokenizer_readings.acquire().await;
            let parse = move |json: &[u8]| Vocabulary::parse(json, config.vocab_size);
            let check = tokio::task::spawn_blocking(move || parse(&tokenizer)?.check_draft(&parse(&own)?));
            check.await.expect("parsing does not panic")?;
        }
        Ok((checkpoint, config))
    }

    /// `source` is the spec's, or that with its files pinned.
    pub async fn describe_adapter(
        &self,
        spec: &ModelSpec,
        source: &str,
        access: &Access,
    ) -> Result<DescribedAdapter, Error> {
        let _turn = self.readings.acquire().await;
        let checkpoint = Checkpoint::resolve_adapter(&source.parse()?, access).await?;
        Ok(DescribedAdapter {
            spec: spec.clone(),
            access: access.clone(),
            revision: checkpoint.revision().clone(),
            adapter: Adapter::read(&checkpoint).await?.0,
            template: spec.chat_template.clone().map(|text| self.keep(text.into())),
            tool_format: spec.tool_format.or(spec.chat_template.as_deref().map(Settings::format_taught_by)),
        })
    }

    /// `source` and `draft` are the spec's, or those with their files pinned.
    pub async fn describe(
        &self,
        spec: ModelSpec,
        source: &str,
        draft: Option<&str>,
        access: &Access,
    ) -> Result<Described, Error> {
        let _turn = self.readings.acquire().await;
        let checkpoint = Checkpoint::resolve(&source.parse()?, access).await?;
        let footprint = OptionFuture::from(spec.vllm.as_ref().map(|_| checkpoint.footprint())).await.transpose()?;
        let config = OptionFuture::from(footprint.is_none().then(|| checkpoint.config())).await.transpose()?;
        let vocab_size = config.as_ref().map(|it| it.vocab_size).or(footprint.as_ref().map(|it| it.vocab_size));
        let (vocab_size, embeds) = (vocab_size.unwrap_or_default(), config.as_ref().is_some_and(Config::is_encoder));

        let identity = format!("{vocab_size} {embeds} {}", checkpoint.tokenizer_identity()?);
        let shared = self.tokenizers.get_or_insert(identity, OnceCell::new());
        let tokenizer = shared.get_or_try_init(|| self.read_tokenizer(&checkpoint, vocab_size, embeds));
        let tensors =
            async { OptionFuture::from(config.as_ref().map(|it| checkpoint.check_tensors(it))).await.transpose() };
        let ((tokenizer, content), settings, _) = tokio::try_join!(tokenizer, Settings::read(&checkpoint), tensors)?;
        let pooling = if embeds { checkpoint.pooling().await? } else { Pooling::None };

        let (max_context, max_batch) = (spec.max_context.map(NonZeroU32::get), spec.max_batch.get());
        let mut recipe = Recipe { revision: checkpoint.revision().clone(), ..Recipe::default() };
        let (needs, config) = match (config, footprint.zip(spec.vllm.as_deref().cloned())) {
            (Some(config), _) => {
                let draft = draft.map(|source| self.read_draft(source, Bytes::clone(content), access));
                let draft = OptionFuture::from(draft).await.transpose().map_err(|it| Error::Draft(Box::new(it)))?;
                let (draft, draft_config) = draft.map(|(files, config)| (files.revision().clone(), config)).unzip();
                (recipe.draft, recipe.quantization) = (draft, spec.quantization);
                let configs = Configs::new(config, draft_config, spec.quantization)?;
                (Needs::Native(Plans::new(&configs, max_context, max_batch)), Some(configs.target))
            }
            (None, vllm) => {
                let (footprint, Vllm { gpus, fields }) = vllm.expect("a model has one engine or the other");
                let (arguments, environment) = (fields.args.unwrap_or_default(), fields.env.unwrap_or_default());
                recipe.vllm = Some(VllmOrder { arguments, environment, kv_bytes: 0 });
                (Needs::Vllm(VllmPlan { footprint, gpus, max_context, max_batch }), None)
            }
        };

        let settings = settings.with_template(spec.chat_template.clone());
        let tool_format = spec.tool_format.unwrap_or_else(|| settings.tool_format()).name();
        let mut templates = Vec::new();
        let mut keep = |text: String| {
            let (hash, asset) = self.keep(text.into());
            templates.push(asset);
            hash
        };
        let description = Description {
            // A draft model changes no token, so a reply may go on with another.
            revision: Recipe { draft: None, ..recipe.clone() }.id(),
            max_context: 0,
            vocab_size: vocab_size as u32,
            predicted_bytes: 0,
            tokenizer: tokenizer.clone(),
            chat_template: settings.chat_template.map(&mut keep),
            tool_template: settings.tool_template.map(&mut keep),
            special_tokens: settings.special_tokens,
            sampling: Some(settings.sampling),
            tool_format,
            pooling: pooling.into(),
        };
        Ok(Described { spec, description, recipe, needs, config, _tokenizer: shared, _templates: templates })
    }
}
