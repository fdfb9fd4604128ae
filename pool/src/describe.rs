//! Reads what gateways and the planner must know of a model, without touching its weights.

use std::collections::HashMap;
use std::num::NonZeroU32;

use bytes::Bytes;
use rouse_api::ModelSpec;
use rouse_api::rpc::{Allowance, Description, Revision};
use rouse_checkpoint::{Checkpoint, Error, MemoryPlan, Settings, Vocabulary};

pub struct Described {
    pub description: Description,
    pub revision: Revision,
    pub allowance: Allowance,
    /// The tokenizer and templates, by content hash.
    pub assets: HashMap<String, Bytes>,
}

/// `memory` is the device memory that the model may use.
pub async fn describe(spec: ModelSpec, memory: u64) -> Result<Described, Error> {
    let checkpoint = Checkpoint::resolve(&spec.source.parse()?).await?;
    let config = checkpoint.config().await?;
    let plan = MemoryPlan::new(&config, spec.max_context.map(NonZeroU32::get), spec.max_batch.get());
    let allowance = plan.fit(memory)?;
    if allowance.max_context < plan.context() {
        let (context, full) = (allowance.max_context, plan.context());
        tracing::warn!(model = %spec.name, "memory limits the context to {context} of {full} tokens; raise --memory for more");
    }

    let (tokenizer, settings) = tokio::try_join!(checkpoint.tokenizer(), Settings::read(&checkpoint))?;
    // Found here, a damaged tokenizer fails the description, and the next request reads it afresh.
    let (content, size) = (tokenizer.clone(), config.vocab_size);
    let check = tokio::task::spawn_blocking(move || Vocabulary::parse(&content, size).map(drop));
    check.await.expect("parsing does not panic")?;

    let mut assets = HashMap::new();
    let mut keep = |content: Bytes| {
        let hash = blake3::hash(&content).to_string();
        assets.insert(hash.clone(), content);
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
    Ok(Described { description, revision: checkpoint.revision().clone(), allowance, assets })
}
