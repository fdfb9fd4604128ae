//! What a worker loads for one model: its checkpoint, perhaps a draft model's, and how their matrices are held.

use rouse_api::rpc::{Order, Quantization, Revision, VllmOrder};

use crate::{Config, Error, Vocabulary};

/// Fine-tunes rename some spare tokens, which only costs a few drafts.
const MAX_OTHER_TOKENS_PERCENT: usize = 1;
const DRAFT_REMEDY: &str = "take a smaller model of the same family, or leave `draftSource` out";

#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub revision: Revision,
    pub draft: Option<Revision>,
    pub quantization: Quantization,
    /// Present if that is its engine, which takes the files as they are.
    pub vllm: Option<VllmOrder>,
}

impl Recipe {
    pub fn of(order: &Order) -> Self {
        let revision = order.revision.clone().unwrap_or_default();
        Self { revision, draft: order.draft.clone(), quantization: order.quantization(), vllm: order.vllm.clone() }
    }

    /// To load it.
    pub fn order(&self) -> Order {
        let Self { revision, draft, quantization, vllm } = self.clone();
        Order { revision: Some(revision), draft, quantization: quantization.into(), vllm, ..Order::default() }
    }

    /// Names its weights in the cache.
    pub fn id(&self) -> String {
        let draft = self.draft.iter().map(|draft| draft.id.as_str());
        let quantization = (self.quantization != Quantization::None).then(|| self.quantization.name());
        let form = self.vllm.as_ref().map(|_| "vllm").or(quantization);
        [self.revision.id.as_str()].into_iter().chain(draft).chain(form).collect::<Vec<_>>().join("-")
    }
}

#[derive(Clone, Debug)]
pub struct Configs {
    pub target: Config,
    /// With the target's context.
    pub draft: Option<Config>,
}

impl Configs {
    pub fn new(target: Config, draft: Option<Config>, quantization: Quantization) -> Result<Self, Error> {
        if let Some(Config { vocab_size, .. }) = draft.as_ref().filter(|draft| draft.vocab_size > target.vocab_size) {
            let what = format!("a draft model with {vocab_size} tokens for a model with {}", target.vocab_size);
            return Err(Error::Unsupported { what, remedy: DRAFT_REMEDY });
        }
        if draft.as_ref().is_some_and(|draft| draft.is_encoder() || target.is_encoder()) {
            let what = "drafting for or by an embedding model".to_owned();
            return Err(Error::Unsupported { what, remedy: DRAFT_REMEDY });
        }
        let draft =
            draft.map(|draft| Config { quantization, max_context: target.max_context, freed_window: None, ..draft });
        // The two keep their KV under the same block numbers.
        let freed_window = target.freed_window.filter(|_| draft.is_none());
        Ok(Self { target: Config { quantization, freed_window, ..target }, draft })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Config> {
        [&self.target].into_iter().chain(&self.draft)
    }
}

impl From<Config> for Configs {
    fn from(target: Config) -> Self {
        Self { target, draft: None }
    }
}

impl Vocabulary {
    pub fn check_draft(&self, draft: &Self) -> Result<(), Error> {
        let others = self.tokens().iter().zip(draft.tokens()).filter(|(own, other)| own != other).count();
        if 100 * others <= MAX_OTHER_TOKENS_PERCENT * draft.tokens().len() {
            return Ok(());
        }
        let what = format!("a draft model whose tokenizer spells {others} tokens differently");
        Err(Error::Unsupported { what, remedy: DRAFT_REMEDY })
    }
}
