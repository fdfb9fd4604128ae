//! Reads what gateways and the planner must know of a model, without touching its weights.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use rouse_api::ModelSpec;
use rouse_api::rpc::{Allowance, Description, Revision};
use rouse_checkpoint::{Checkpoint, Error, MemoryPlan, Settings, Vocabulary};
use tokio::sync::Semaphore;

/// Each takes some tens of megabytes while its tokenizer is checked.
static PARALLEL_READINGS: Semaphore = Semaphore::const_new(16);

pub struct Described {
    pub description: Description,
    pub revision: Revision,
    pub allowance: Allowance,
    /// Keeps its tokenizer and templates among the [`Assets`].
    _assets: Vec<Arc<Bytes>>,
}

/// Tokenizers and templates by content hash. Fine-tunes of one base share theirs.
#[derive(Default)]
pub struct Assets(Mutex<HashMap<String, Weak<Bytes>>>);

impl Assets {
    pub fn get(&self, hash: &str) -> Option<Bytes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(hash)?.upgrade().as_deref().cloned()
    }

    /// The content's hash, and what keeps it here.
    fn keep(&self, content: Bytes) -> (String, Arc<Bytes>) {
        let hash = blake3::hash(&content).to_string();
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, asset| asset.strong_count() > 0);
        let asset = all.get(&hash).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(content));
        all.insert(hash.clone(), Arc::downgrade(&asset));
        (hash, asset)
    }
}

/// `memory` is the device memory of a worker.
pub async fn describe(spec: ModelSpec, memory: u64, assets: Arc<Assets>) -> Result<Described, Error> {
    let checkpoint = Checkpoint::resolve(&spec.source.parse()?).await?;
    let config = checkpoint.config().await?;
    let plan = MemoryPlan::new(&config, spec.max_context.map(NonZeroU32::get), spec.max_batch.get());
    let allowance = plan.fit(&checkpoint.revision().id, memory)?;
    if allowance.max_context < plan.context() {
        let (context, full) = (allowance.max_context, plan.context());
        tracing::warn!(model = %spec.name, "memory limits the context to {context} of {full} tokens; raise --memory for more");
    }

    let _turn = PARALLEL_READINGS.acquire().await;
    let (tokenizer, settings) = tokio::try_join!(checkpoint.tokenizer(), Settings::read(&checkpoint))?;
    // Found here, a damaged tokenizer fails the description, and the next request reads it afresh.
    let (content, size) = (tokenizer.clone(), config.vocab_size);
    let check = tokio::task::spawn_blocking(move || Vocabulary::parse(&content, size).map(drop));
    check.await.expect("parsing does not panic")?;

    let mut kept = Vec::new();
    let mut keep = |content: Bytes| {
        let (hash, asset) = assets.keep(content);
        kept.push(asset);
        hash
    };
    let description = Description {
        revision: checkpoint.revision().id.clone(),
        max_context: allowance.max_context,
        vocab_size: config.vocab_size as u32,
        predicted_bytes: plan.total_bytes(),
        tokenizer: keep(tokenizer),
        chat_template: settings.chat_template.map(|text| keep(text.into())),
        tool_template: settings.tool_template.map(|text| keep(text.into())),
        special_tokens: settings.special_tokens,
        sampling: Some(settings.sampling),
    };
    Ok(Described { description, revision: checkpoint.revision().clone(), allowance, _assets: kept })
}
