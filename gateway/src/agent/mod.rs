//! A request as one turn of an agent's loop: what it brings back, which models answer it, and who is expected next.

mod cascade;
mod embeddings;
mod recall;
mod results;
mod routing;
mod stem;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rouse_api::keys::Key;
use rouse_api::rpc::{Handling, ModelEntry};
use serde_json::{Map, Value, json};
use tokio::sync::OnceCell;

use crate::State;
use crate::error::ApiError;
use crate::generation::generate;
use crate::output::Delta;
use crate::queue::Return;
use crate::request::{Body, Order};
use crate::telemetry::Timing;
pub use embeddings::Embeddings;
pub use results::Results;
pub use stem::Stem;

pub type Deltas = BoxStream<'static, Result<Delta, ApiError>>;

/// What was done to a request because its model asks for that.
#[derive(Default)]
pub struct Applied {
    pub has_slimmed_schemas: bool,
    pub routing: Option<routing::Choice>,
    /// Of the latest round.
    pub cascade: Option<cascade::Verdict>,
    pub remembered_calls: Vec<Value>,
}

impl Applied {
    pub fn to_json(&self) -> Option<Value> {
        let fields = [
            ("slimmed_schemas", self.has_slimmed_schemas.then_some(true.into())),
            ("routing", self.routing.as_ref().map(|choice| json!(choice))),
            ("cascade", self.cascade.as_ref().map(|verdict| json!(verdict))),
            ("remembered_calls", (!self.remembered_calls.is_empty()).then(|| json!(self.remembered_calls))),
        ];
        let fields: Map<_, _> = fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        (!fields.is_empty()).then(|| fields.into())
    }
}

pub struct Turn {
    pub state: Arc<State>,
    pub id: String,
    pub key: Arc<Key>,
    /// The one that was asked for.
    pub model: String,
    pub handling: Handling,
    timing: Timing,
    stem: Stem,
    back: Option<Return>,
    /// Whose results it may be given, if any.
    scope: Option<blake3::Hash>,
    applied: Mutex<Applied>,
    chosen: OnceCell<Option<Arc<[String]>>>,
}

impl Turn {
    /// Takes note of the results that `body` brings. Only if it `is_single`, with one chat reply, can another model or a
    /// remembered result have a part in it.
    pub fn begin(
        state: Arc<State>,
        id: &str,
        key: Arc<Key>,
        model: &ModelEntry,
        body: &Body,
        is_single: bool,
        timing: Timing,
    ) -> Arc<Self> {
        let (mut handling, results) = (model.handling.clone().unwrap_or_default(), body.results());
        let back = results.iter().find_map(|it| state.queues.take_return(&key, Stem::of(it.call_id)?));
        let caches = !handling.result_lifetimes_ms.is_empty();
        let scope = caches.then(|| results::scope(&key, &model.name, body.peek("user")));
        scope.iter().for_each(|scope| state.results.learn(scope, &handling, &results));

        let may_only_call = is_single && body.may_only_call();
        handling.routing.take_if(|_| !body.has_tools());
        handling.cascade.take_if(|_| !may_only_call);
        // Going on would force a further call, which nobody has asked for.
        let choice = body.peek("tool_choice");
        let is_free = choice.is_null() || choice == "auto" || choice["allowed_tools"]["mode"] == "auto";
        let scope = scope.filter(|_| may_only_call && is_free);
        let (id, model, stem) = (id.to_owned(), model.name.clone(), Stem::random());
        let (applied, chosen) = Default::default();
        Arc::new(Self { state, id, key, model, handling, timing, stem, back, scope, applied, chosen })
    }

    pub fn applied(&self) -> MutexGuard<'_, Applied> {
        self.applied.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn stem(&self, choice: usize) -> Stem {
        self.stem.of_choice(choice)
    }

    /// The model that writes the reply.
    pub fn author(&self) -> String {
        let applied = self.applied();
        applied.cascade.as_ref().filter(|it| it.answered).map_or(&self.model, |it| &it.model).clone()
    }

    /// The time that the caller's tools took, if it got their calls from this gateway.
    pub fn tool_time(&self) -> Option<Duration> {
        self.back.as_ref().map(|back| back.away)
    }

    /// The names of the tools to show, unless all are. Every choice, round and model of the turn has the same.
    pub async fn chosen_tools(&self, order: &Order) -> Option<Arc<[String]>> {
        let routing = self.handling.routing.as_ref()?;
        Box::pin(self.chosen.get_or_init(|| routing::choose(self, routing, order))).await.clone()
    }

    /// Only the first choice is timed.
    fn ask(self: &Arc<Self>, model: &ModelEntry, order: Arc<Order>, choice: usize) -> Deltas {
        let mut ticket = self.state.queues.ticket(model, &self.key);
        ticket.home = self.back.as_ref().and_then(|back| back.home(&model.name));
        if choice == 0 {
            ticket.timing = self.timing.clone();
        }
        generate(self.clone(), ticket, order, choice).boxed()
    }

    /// One of the reply's choices.
    pub fn answer(self: &Arc<Self>, model: &ModelEntry, order: Arc<Order>, choice: usize) -> Deltas {
        let deltas = match self.scope {
            Some(scope) => recall::answer(self.clone(), scope, order),
            None if self.handling.cascade.is_some() => cascade::answer(self.clone(), order),
            None => self.ask(model, order, choice),
        };
        let turn = self.clone();
        let expect = move |delta: &Delta| {
            if let Some(end) = delta.end.filter(|end| end.has_calls()) {
                let within = Duration::from_millis(turn.handling.tool_wait_ms);
                turn.state.queues.expect(&turn.key, turn.stem(choice), turn.author(), end.placement, within);
            }
        };
        deltas.inspect_ok(expect).boxed()
    }
}
