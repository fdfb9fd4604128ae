//! One request's way through vLLM.
//!
//! vLLM is given the grammar, but can neither take it up in the middle of a reply nor count members. So the worker's own
//! matcher has the last word. A token that it forbids is drawn again from those that it allows, and from there on, as in a
//! reply that another worker has begun, vLLM writes without a grammar.

use std::sync::{Arc, Mutex, PoisonError};

use futures::StreamExt;
use rouse_api::TRIAL_TOKENS;
use rouse_api::rpc::{Allowance, Finish, GenerateRequest, GeneratedToken, Usage};
use rouse_grammar::{Grammar, Matcher, limited, loosened};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::Host;
use super::client::{Client, Constraint, Event, Events, Fault};
use crate::admission::Admission;
use crate::grammars::{Grammars, refused};
use crate::load::Notes;
use crate::meter::Meter;
use crate::service::{Replies, TRIAL_DELAY};

/// On a GPU, vLLM ends if a request allows more tokens than this by name, or biases more.
const MAX_LISTED: usize = 1024;
/// Where more are allowed, those that are not are ruled out as they come. After this many, the first that are must do.
const MAX_RULED_OUT: usize = 24;

pub struct Door {
    pub admission: Admission,
    pub load: watch::Sender<Load>,
    client: Client,
    grammars: Arc<Grammars>,
    notes: Arc<Notes>,
}

#[derive(Default)]
pub struct Load {
    requests: u32,
    meter: Meter,
}

impl Load {
    pub fn usage(&self, allowance: &Allowance) -> Usage {
        Usage {
            needed_bytes: allowance.device_bytes,
            requests: self.requests,
            rates: self.meter.rates(),
            ..Usage::default()
        }
    }
}

impl Door {
    pub fn new(allowance: &Allowance, client: Client, notes: Arc<Notes>, grammars: Arc<Grammars>) -> Self {
        let admission = Admission::new(allowance, notes.token_lengths.len(), false);
        Self { admission, load: watch::Sender::default(), client, grammars, notes }
    }
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// A matcher, and the output that it has taken.
struct Judge {
    grammar: Arc<Grammar>,
    /// `None` if it must start from the beginning.
    matcher: Option<Matcher>,
    output: Vec<u32>,
}

impl Judge {
    /// Takes the token, or else gives all that it would.
    fn offer(&mut self, token: u32) -> Result<Option<Vec<u32>>, rouse_grammar::Error> {
        let anew = || {
            let mut matcher = self.grammar.matcher()?;
            self.output.iter().try_for_each(|token| matcher.accept(*token)).map(|()| matcher)
        };
        let mut matcher = self.matcher.take().map_or_else(anew, Ok)?;
        if matcher.accept(token).is_ok() {
            self.output.push(token);
            self.matcher = Some(matcher);
            return Ok(None);
        }
        // The matcher is not kept, since it may have refused for want of time, and then be spoilt.
        let mask = matcher.mask()?;
        Ok(Some((0..32 * mask.len() as u32).filter(|it| mask[*it as usize / 32] >> (it % 32) & 1 == 1).collect()))
    }

    async fn judge(judge: &Arc<Mutex<Self>>, token: u32) -> Result<Option<Vec<u32>>, Status> {
        let judge = judge.clone();
        let offer = move || limited(move || judge.lock().unwrap_or_else(PoisonError::into_inner).offer(token));
        let outcome = spawn_blocking(offer).await.map_err(|error| Status::internal(error.to_string()))?;
        outcome
            .map_err(refused)?
            .map_err(|it| Status::invalid_argument(format!("the output has left its grammar: {it}")))
    }
}

struct Relay {
    host: Arc<Host>,
    door: Arc<Door>,
    request: GenerateRequest,
    judge: Option<Arc<Mutex<Judge>>>,
    /// For the next call.
    constraint: Constraint,
    call: Option<Call>,
}

struct Call {
    events: Events,
    has_grammar: bool,
    is_redraw: bool,
    has_given: bool,
}

impl Call {
    async fn event(&mut self, host: &Host) -> Option<Result<Event, Fault>> {
        let pulse = &host.pulse;
        pulse.send_modify(|it| it.waiting += 1);
        let _waiting = OnDrop(|| pulse.send_modify(|it| it.waiting -= 1));
        self.events.next().await.inspect(|_| pulse.send_modify(|it| it.last_answer = Some(Instant::now())))
    }
}

impl Relay {
    fn tokens_left(&self) -> usize {
        let GenerateRequest { prompt, generated, max_tokens, .. } = &self.request;
        (*max_tokens as usize).min(self.door.admission.max_context - prompt.len()) - generated.len()
    }

    fn end_tokens(&self) -> &[u32] {
        if self.request.ignore_eos && self.judge.is_none() { &[] } else { &self.door.notes.end_tokens }
    }

    fn begin_call(&mut self) -> Call {
        let constraint = std::mem::replace(&mut self.constraint, Constraint::None);
        Call {
            has_grammar: matches!(constraint, Constraint::Grammar(_)),
            is_redraw: matches!(constraint, Constraint::OneOf(_)),
            has_given: false,
            events: self.door.client.complete(&self.request, self.tokens_left(), self.end_tokens(), constraint),
        }
    }

    async fn next(&mut self) -> Result<GeneratedToken, Status> {
        let mut ruled_out = Vec::new();
        loop {
            let mut call = self.call.take().unwrap_or_else(|| self.begin_call());
            let mut token = match call.event(&self.host).await {
                Some(Ok(Event::Token(token))) => token,
                None | Some(Ok(Event::CachedTokens(_))) if call.has_given => continue,
                None | Some(Ok(Event::CachedTokens(_))) => return Err(Status::internal("vLLM has given no token")),
                Some(Err(Fault::Broken(cause))) if !self.door.client.is_healthy().await => {
                    return self.host.fail(format!("vLLM has failed: {cause}")).await;
                }
                Some(Err(_)) if call.has_grammar => {
                    tracing::warn!("vLLM cannot follow a grammar, so the worker keeps the reply to it, more slowly");
                    continue;
                }
                Some(Err(Fault::Refused(cause))) => {
                    return Err(Status::invalid_argument(format!("vLLM refuses: {cause}")));
                }
                Some(Err(Fault::Broken(cause))) => return Err(Status::internal(format!("vLLM has failed: {cause}"))),
            };
            if let Some(judge) = &self.judge
                && let Some(mut allowed) = Judge::judge(judge, token.token).await?
            {
                if call.is_redraw || allowed.is_empty() {
                    return Err(Status::internal("vLLM can give no token that the grammar allows"));
                }
                ruled_out.push(token.token);
                self.constraint = if allowed.len() > MAX_LISTED && ruled_out.len() <= MAX_RULED_OUT {
                    Constraint::NoneOf(ruled_out.clone())
                } else {
                    allowed.truncate(MAX_LISTED);
                    Constraint::OneOf(allowed)
                };
                continue;
            }
            self.request.generated.push(token.token);
            token.set_finish(match self.tokens_left() {
                _ if self.end_tokens().contains(&token.token) => Finish::Stop,
                0 => Finish::Length,
                _ => Finish::None,
            });
            if token.finish() != Finish::None
                && let Some(Ok(Event::CachedTokens(count))) = call.event(&self.host).await
            {
                // A later call finds what the first has computed.
                token.late_cached_tokens = Some(count).filter(|count| (*count as usize) < self.request.prompt.len());
            }
            self.call = Some(Call { has_given: true, ..call });
            return Ok(token);
        }
    }
}

pub async fn start(host: Arc<Host>, door: Arc<Door>, mut request: GenerateRequest) -> Result<Replies, Status> {
    let place = door.admission.admit(&request)?;
    if request.sampling.as_ref().is_some_and(|it| it.logit_bias.len() > MAX_LISTED - MAX_RULED_OUT) {
        let most = MAX_LISTED - MAX_RULED_OUT;
        return Err(Status::invalid_argument(format!("`logit_bias` has more than the {most} tokens that vLLM takes")));
    }
    let (mut judge, mut constraint) = (None, Constraint::None);
    if let Some(text) = request.grammar.take() {
        // So vLLM meets only grammars that compile within the limits.
        let grammar = door.grammars.get(text.clone())?.await?;
        judge = Some(Arc::new(Mutex::new(Judge { grammar, matcher: None, output: request.generated.clone() })));
        let plain = request.generated.is_empty().then(|| serde_json::from_str(&text).ok()).flatten();
        constraint = plain.map_or(constraint, |grammar| Constraint::Grammar(loosened(grammar).to_string()));
    }
    let mut alone = Some(host.trial.clone().lock_owned().await).filter(|_| request.runs_alone);
    let mut relay = Relay { host, door: door.clone(), request, judge, constraint, call: None };
    let replies = async_stream::try_stream! {
        door.load.send_modify(|it| it.requests += 1);
        let _counted = (place, OnDrop(|| door.load.send_modify(|it| it.requests -= 1)));
        if alone.is_some() {
            sleep(TRIAL_DELAY).await;
        }
        let (started, mut first) = (Instant::now(), None);
        for count in 1.. {
            let token = relay.next().await?;
            let (first, is_last) = (*first.get_or_insert_with(Instant::now), token.finish() != Finish::None);
            alone.take_if(|_| count >= TRIAL_TOKENS);
            if is_last {
                let computed = relay.request.prompt.len() - token.late_cached_tokens.unwrap_or_default() as usize;
                door.load.send_modify(|it| it.meter.whole_request(computed, first - started, count, first.elapsed()));
            }
            yield token;
            if is_last {
                break;
            }
        }
    };
    Ok(replies.boxed())
}
