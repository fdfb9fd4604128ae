//! A reply whose calls all have remembered results goes on from those, as if the client had sent them.

use std::collections::HashSet;
use std::sync::Arc;

use async_stream::try_stream;
use futures::StreamExt;
use serde_json::{Value, json};

use super::{Deltas, Stem, Turn, cascade};
use crate::admission::Pass;
use crate::dialect::Piece;
use crate::output::{Delta, End};
use crate::request::Order;

/// After this many rounds with remembered results, the client gets the next one's calls.
const MAX_ROUNDS: usize = 4;
/// It gets those of a round with more than this, too.
const MAX_CALLS: usize = 16;

/// One generation, as far as it has come.
#[derive(Default)]
struct Round {
    text: String,
    /// Their names and arguments.
    calls: Vec<(String, String)>,
    /// All from its first call on, while each of those may have a result.
    held: Vec<Delta>,
}

/// What follows from a round that the client has been spared.
struct Spared {
    messages: Vec<Value>,
    shown: Vec<Value>,
}

impl Round {
    fn add(&mut self, delta: Delta) {
        for piece in &delta.pieces {
            match (piece, self.calls.last_mut()) {
                (Piece::Text(text), _) => self.text += text,
                (Piece::CallStart { name }, _) => self.calls.push((name.clone(), String::new())),
                (Piece::Arguments(text), Some((_, arguments))) => *arguments += text,
                _ => {}
            }
        }
        // One that says nothing would only send a stream's headers, before it is known which model answers.
        if !delta.pieces.is_empty() || delta.end.is_some() {
            self.held.push(delta);
        }
    }

    fn may_be_spared(&self, turn: &Turn) -> bool {
        let is_cached = |(name, _): &(String, String)| turn.handling.result_lifetimes_ms.contains_key(name);
        (1..=MAX_CALLS).contains(&self.calls.len()) && self.calls.iter().all(is_cached)
    }

    /// A model that repeats a call within one reply is going round in a circle, or polling. The client must see that.
    fn spare(
        &self,
        turn: &Turn,
        pass: &Pass,
        scope: &blake3::Hash,
        given: &mut HashSet<blake3::Hash>,
    ) -> Option<Spared> {
        let (mut calls, mut results, mut shown) = (Vec::new(), Vec::new(), Vec::new());
        for (name, arguments) in &self.calls {
            let found = turn.state.results.get(scope, &turn.handling, name, arguments)?;
            let (id, content, age) = (Stem::random().new_call_id(), &*found.content, found.since.elapsed());
            calls.push(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}));
            results.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
            shown.push(json!({"id": id, "name": name, "arguments": arguments, "result": content, "age_seconds": age.as_secs()}));
            given.insert(found.call).then_some(())?;
            // Once for the prompt, and once for the reply.
            pass.hold_body(2 * (arguments.len() + content.len())).ok()?;
        }
        let said = json!({"role": "assistant", "content": self.text, "tool_calls": calls});
        Some(Spared { messages: [vec![said], results].concat(), shown })
    }
}

fn without_calls(mut delta: Delta) -> Delta {
    delta.pieces.retain(|piece| matches!(piece, Piece::Text(_) | Piece::Reasoning(_)));
    Delta { end: None, ..delta }
}

pub fn answer(turn: Arc<Turn>, scope: blake3::Hash, mut order: Arc<Order>) -> Deltas {
    let deltas = try_stream! {
        let (mut deltas, mut earlier, mut given) = (cascade::answer(turn.clone(), order.clone()), End::default(), HashSet::new());
        for number in 0..=MAX_ROUNDS {
            let (mut round, mut end) = (Round::default(), None);
            while let Some(delta) = deltas.next().await {
                let delta = delta?;
                end = delta.end.map(|end| end.after(earlier));
                round.add(Delta { end, ..delta });
                if number == MAX_ROUNDS || !round.may_be_spared(&turn) {
                    for delta in std::mem::take(&mut round.held) {
                        yield delta;
                    }
                }
            }
            let end = end.filter(|end| end.has_calls() && !round.held.is_empty());
            let mut next = None;
            if let Some((end, spared)) = end.and_then(|end| Some((end, round.spare(&turn, &order.pass, &scope, &mut given)?))) {
                order = order.followed_by(spared.messages);
                let (verdict, mut rest) = (turn.applied().cascade.take(), cascade::answer(turn.clone(), order.clone()));
                // If the model cannot go on, as when the results overflow its context, the client gets the calls after all.
                match rest.next().await {
                    Some(first @ Ok(_)) => {
                        turn.applied().remembered_calls.extend(spared.shown);
                        (earlier, next) = (end, Some(futures::stream::iter([first]).chain(rest).boxed()));
                    }
                    _ => turn.applied().cascade = verdict,
                }
            }
            for delta in round.held {
                yield if next.is_some() { without_calls(delta) } else { delta };
            }
            let Some(next) = next else { return };
            deltas = next;
        }
    };
    deltas.boxed()
}
