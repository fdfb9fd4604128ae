//! The embeddings that routing compares, kept by tenant, the embedding model's revision, and text.

use std::sync::Arc;

use rouse_api::keys::Key;
use rouse_api::rpc::Description;
use tokio::sync::Mutex;

use super::Turn;
use crate::admission::Pass;
use crate::blocking;
use crate::embedding::Embedder;
use crate::error::ApiError;
use crate::memo::{self, Memo};
use crate::request::{Inputs, Text};

const MAX_KEPT_BYTES: usize = 32 << 20;
const MAX_CATALOGUES: usize = 1024;

pub type Embedding = Arc<[f32]>;

pub struct Embeddings {
    known: Memo<Embedding>,
    /// Of requests that bring the same new catalogue, one embeds it and the others wait.
    turns: Memo<Arc<Mutex<()>>>,
}

impl Embeddings {
    pub fn new() -> Self {
        Self { known: Memo::new(MAX_KEPT_BYTES), turns: Memo::new(MAX_CATALOGUES) }
    }

    fn turns_at(&self, tools: &[blake3::Hash]) -> Arc<Mutex<()>> {
        let key = blake3::hash(&tools.iter().flat_map(|key| *key.as_bytes()).collect::<Vec<_>>());
        self.turns.get(&key).unwrap_or_else(|| {
            let new = Arc::<Mutex<()>>::default();
            self.turns.keep(key, new.clone(), 1);
            new
        })
    }
}

/// Those of the tools, and then those of the questions. The model is asked, and woken, only for those that are not known.
pub async fn embed(
    turn: &Turn,
    model: &str,
    pass: &Pass,
    tools: &[&String],
    questions: &[String],
) -> Result<Vec<Embedding>, ApiError> {
    let (state, known) = (&turn.state, &turn.state.embeddings.known);
    let texts: Vec<&String> = tools.iter().copied().chain(questions).collect();
    let keys_for = |model: &Description| -> Vec<_> {
        let scope = format!("{} {} {}", model.revision, model.max_context, turn.key.scope());
        texts.iter().map(|text| memo::key(&scope, text.as_bytes())).collect()
    };
    // The key's right to the model that it asked for covers this one.
    let entry = state.queues.find(model, &Key::default())?;
    if let Some(all) = entry.description.as_ref().and_then(|it| keys_for(it).iter().map(|key| known.get(key)).collect())
    {
        return Ok(all);
    }

    let embedder = Embedder::new(state, state.queues.ticket(&entry, &turn.key)).await?;
    let (frontend, description) = (embedder.frontend.clone(), embedder.description.clone());
    let keys = keys_for(&description);
    let has_new_tools = || keys[..tools.len()].iter().any(|key| known.get(key).is_none());
    let mut first = None;
    if has_new_tools() {
        first = Some(state.embeddings.turns_at(&keys[..tools.len()]).lock_owned().await).filter(|_| has_new_tools());
    }
    let mut found: Vec<_> = keys.iter().map(|key| known.get(key)).collect();
    let missing: Vec<usize> = (0..texts.len()).filter(|place| found[*place].is_none()).collect();
    let own_turn = pass.turn(missing.iter().map(|place| texts[*place].len()).sum()).await;
    let texts = missing.iter().map(|place| Text::Plain(texts[*place].clone())).collect();
    let inputs = Inputs { texts, cut_at: Some(usize::MAX), is_base64: false };
    let tokens = blocking(move || inputs.encode(&frontend, &description).inspect(|_| drop(own_turn))).await?;
    let mut places = missing.iter();
    let keep = |values: Vec<f32>| {
        let (place, bytes) = (*places.next().expect("there is one for each text"), size_of_val(&*values));
        known.keep(keys[place], found[place].insert(values.into()).clone(), bytes);
        pass.hold_body(bytes)
    };
    embedder.run(state, pass, tokens, keep).await?;
    drop(first);
    found.into_iter().collect::<Option<_>>().ok_or_else(|| ApiError::unavailable(model, "its files have changed"))
}
