//! Of many tools, a model is shown those whose embeddings are nearest to its user's messages.
//!
//! The choice follows from the request alone, and a later message only ever adds to it. So every gateway makes the same
//! one, and a conversation keeps its prefix until it turns to something new.

use std::sync::Arc;

use rouse_api::keys::Key;
use rouse_api::rpc::{ModelEntry, Routing};
use serde::Serialize;

use super::Turn;
use crate::blocking;
use crate::embedding::Embedder;
use crate::error::ApiError;
use crate::memo::{self, Memo};
use crate::request::{Catalogue, Inputs, Order, Text, Tool};
use crate::telemetry::Stage;

const MAX_KEPT_BYTES: usize = 32 << 20;

type Embedding = Arc<[f32]>;

/// Of tools and of messages, by tenant, the embedding model's revision, and text.
pub struct Embeddings(Memo<Embedding>);

impl Embeddings {
    pub fn new() -> Self {
        Self(Memo::new(MAX_KEPT_BYTES))
    }
}

#[derive(Serialize)]
pub struct Choice {
    offered: usize,
    /// All are if there is an error.
    #[serde(skip_serializing_if = "Option::is_none")]
    shown: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'static str>,
}

/// For each tool, whether it is shown. A question whose best match is shown already changes nothing.
fn select(tools: &[Embedding], questions: &[Embedding], top_tools: usize) -> Vec<bool> {
    let mut is_shown = vec![false; tools.len()];
    for question in questions {
        let nearness = |tool: &Embedding| tool.iter().zip(question.iter()).map(|(a, b)| a * b).sum::<f32>();
        let mut ranked: Vec<(usize, f32)> = tools.iter().map(nearness).enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        if !is_shown[ranked[0].0] {
            ranked.iter().take(top_tools).for_each(|(place, _)| is_shown[*place] = true);
        }
    }
    is_shown
}

/// The embedding model is asked, and woken, only for those that are not known.
async fn embed(turn: &Turn, model: &str, order: &Order, texts: &[&String]) -> Result<Vec<Embedding>, ApiError> {
    let (state, known) = (&turn.state, &turn.state.embeddings.0);
    // The key's right to the model that it asked for covers this one.
    let (entry, owner) = (state.queues.find(model, &Key::default())?, state.queues.find(&turn.model, &turn.key)?);
    let entry = ModelEntry { max_wait_ms: entry.max_wait_ms.min(owner.max_wait_ms / 2), ..entry };
    let embedder = Embedder::new(state, state.queues.ticket(&entry, &turn.key)).await?;
    let (frontend, description) = (embedder.frontend.clone(), embedder.description.clone());
    let scope = format!("{} {} {}", description.revision, description.max_context, turn.key.scope());
    let keys: Vec<_> = texts.iter().map(|text| memo::key(&scope, text.as_bytes())).collect();
    let mut found: Vec<_> = keys.iter().map(|key| known.get(key)).collect();
    let missing: Vec<usize> = (0..texts.len()).filter(|place| found[*place].is_none()).collect();
    if !missing.is_empty() {
        let texts = missing.iter().map(|place| Text::Plain(texts[*place].clone())).collect();
        let inputs = Inputs { texts, cut_at: Some(usize::MAX), is_base64: false };
        let (tokens, mut places) = (blocking(move || inputs.encode(&frontend, &description)).await?, missing.iter());
        let keep = |values: Vec<f32>| {
            let (place, embedding) = (*places.next().expect("there is one for each text"), Embedding::from(values));
            known.keep(keys[place], embedding.clone(), size_of_val(&*embedding));
            found[place] = Some(embedding);
            Ok(())
        };
        embedder.run(state, &order.pass, tokens, keep).await?;
    }
    found.into_iter().collect::<Option<_>>().ok_or_else(|| ApiError::unavailable(model, "its files have changed"))
}

async fn shown(turn: &Turn, routing: &Routing, order: &Order, catalogue: Catalogue) -> Result<Vec<String>, ApiError> {
    let Catalogue { tools, questions } = catalogue;
    let texts: Vec<&String> = tools.iter().map(|tool| &tool.summary).chain(&questions).collect();
    let (embeddings, top_tools) = (embed(turn, &routing.model, order, &texts).await?, routing.top_tools as usize);
    blocking(move || {
        let (of_tools, of_questions) = embeddings.split_at(tools.len());
        let name = |(tool, is_near): (Tool, bool)| (is_near || tool.is_mentioned).then_some(tool.name);
        Ok(tools.into_iter().zip(select(of_tools, of_questions, top_tools)).filter_map(name).collect())
    })
    .await
}

/// `None` if all are to be shown. No request fails for want of an embedding model.
pub async fn choose(turn: &Turn, routing: &Routing, order: &Order) -> Option<Arc<[String]>> {
    let top_tools = routing.top_tools as usize;
    let catalogue = order.with_body(move |mut body| Ok(body.catalogue(top_tools))).await.ok()??;
    turn.timing.enter(Stage::Router);
    let (offered, outcome) = (catalogue.tools.len(), shown(turn, routing, order, catalogue).await);
    turn.timing.enter(Stage::Prepare);
    let (error, shown) = (outcome.as_ref().err().map(|error| error.code), outcome.ok());
    turn.applied().routing = Some(Choice { offered, shown: shown.clone(), error });
    shown.map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_question_adds_its_tools_only_if_its_best_is_not_shown() {
        let at = |degrees: &[f32]| -> Vec<Embedding> {
            degrees.iter().map(|it| [it.to_radians().cos(), it.to_radians().sin()].into()).collect()
        };
        let tools = at(&[0.0, 20.0, 30.0, 100.0, 120.0]);
        for (questions, want) in [
            (&[5.0][..], [true, true, false, false, false]),
            (&[5.0, 24.0], [true, true, false, false, false]),
            (&[5.0, 26.0], [true, true, true, false, false]),
            (&[5.0, 24.0, 150.0], [true, true, false, true, true]),
        ] {
            assert_eq!(select(&tools, &at(questions), 2), want, "{questions:?}");
        }
    }
}
