//! Of many tools, a model is shown those whose embeddings are nearest to its user's messages.
//!
//! The choice follows from the request alone, and a later message only ever adds to it. So every gateway makes the same
//! one, and a conversation keeps its prefix until it turns to something new.

use std::sync::Arc;
use std::time::Duration;

use rouse_api::FOREVER;
use rouse_api::rpc::Routing;
use serde::Serialize;

use super::Turn;
use super::embeddings::{Embedding, embed};
use crate::blocking;
use crate::error::ApiError;
use crate::request::{Catalogue, Order, Tool};
use crate::telemetry::Stage;

#[derive(Serialize)]
pub struct Choice {
    offered: usize,
    /// All are if there is an error.
    #[serde(skip_serializing_if = "Option::is_none")]
    shown: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'static str>,
}

/// The names of those to show. A later question whose best match is shown already changes nothing.
fn select(tools: Vec<Tool>, of_tools: &[Embedding], questions: &[Embedding], top_tools: usize) -> Vec<String> {
    let mut is_near = vec![false; tools.len()];
    for (index, question) in questions.iter().enumerate() {
        let nearness = |tool: &Embedding| tool.iter().zip(question.iter()).map(|(a, b)| a * b).sum::<f32>();
        let mut ranked: Vec<(usize, f32)> = of_tools.iter().map(nearness).enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let best = ranked[0].0;
        if index == 0 || !is_near[best] && tools[best].mentioned_by.is_none_or(|by| by > index) {
            ranked.iter().take(top_tools).for_each(|(place, _)| is_near[*place] = true);
        }
    }
    let name = |(tool, is_near): (Tool, bool)| (is_near || tool.mentioned_by.is_some()).then_some(tool.name);
    tools.into_iter().zip(is_near).filter_map(name).collect()
}

async fn shown(turn: &Turn, routing: &Routing, order: &Order, catalogue: Catalogue) -> Result<Vec<String>, ApiError> {
    let Catalogue { tools, questions } = catalogue;
    let summaries: Vec<&String> = tools.iter().map(|tool| &tool.summary).collect();
    let max_wait = Duration::from_millis(turn.state.queues.find(&turn.model, &turn.key)?.max_wait_ms).min(FOREVER);
    let embeddings = embed(turn, &routing.model, &order.pass, &summaries, &questions);
    let late = |_| ApiError::new(hyper::StatusCode::SERVICE_UNAVAILABLE, "queue_timeout", "routing takes too long");
    let embeddings = tokio::time::timeout(max_wait / 2, embeddings).await.map_err(late)??;
    let (own_turn, top_tools) = (order.pass.turn(tools.len() * questions.len()).await, routing.top_tools as usize);
    blocking(move || {
        let (_turn, (of_tools, of_questions)) = (own_turn, embeddings.split_at(tools.len()));
        Ok(select(tools, of_tools, of_questions, top_tools))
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
        let tool = |(name, mentioned_by): (&str, _)| Tool { name: name.into(), summary: String::new(), mentioned_by };
        for (questions, last_mentioned_by, want) in [
            (&[5.0][..], None, "ab"),
            (&[5.0, 24.0], None, "ab"),
            (&[5.0, 26.0], None, "abc"),
            (&[5.0, 24.0, 150.0], None, "abde"),
            (&[5.0, 150.0], Some(0), "abe"),
            (&[5.0, 150.0], Some(2), "abde"),
            (&[150.0], Some(0), "de"),
        ] {
            let tools = [("a", None), ("b", None), ("c", None), ("d", None), ("e", last_mentioned_by)].map(tool).into();
            let shown = select(tools, &at(&[0.0, 20.0, 30.0, 100.0, 120.0]), &at(questions), 2);
            assert_eq!(shown.concat(), want, "{questions:?}");
        }
    }
}
