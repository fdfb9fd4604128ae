//! One request's grammar, as the engine sees it: the mask for the next token is ready, or it is not yet.
//!
//! The engine never waits for one. A grammar compiles elsewhere while the prompt is prefilled, and a mask that proves
//! slow is filled elsewhere too, while other sequences go on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use rouse_api::rpc::GrammarCost;
use rouse_grammar::{Allowance, Grammar, Matcher, limited};
use tokio::runtime::Handle;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tonic::Status;

use crate::grammars::{Compiling, refused};

/// The most that a mask may take of the engine's thread. An ordinary one takes a hundredth of it.
const INLINE: Allowance = Allowance { time: Duration::from_millis(10), mebibytes: 16 };
/// After a mask that took longer, the next is filled elsewhere from the start.
const SLOW: Duration = Duration::from_millis(2);

/// Makes the engine look at its sequences again.
pub type Nudge = Arc<dyn Fn() + Send + Sync>;

/// A matcher, and how far through the output it is.
struct Follower {
    grammar: Arc<Grammar>,
    /// `None` if it must start from the beginning.
    matcher: Option<Matcher>,
    /// The tokens of output that the matcher has taken. After those it has taken a draft's.
    followed: usize,
    /// For the token after the output, and after each of the draft's.
    masks: Vec<Vec<u32>>,
    is_slow: bool,
    cost: GrammarCost,
}

impl Follower {
    fn new(grammar: Arc<Grammar>, waited: Duration) -> Self {
        let cost = GrammarCost { compile_seconds: Some(waited.as_secs_f32()), mask_seconds: 0.0 };
        Self { grammar, matcher: None, followed: 0, masks: Vec::new(), is_slow: false, cost }
    }

    fn follow(&mut self, output: &[u32]) -> Result<(), rouse_grammar::Error> {
        let (started, masks) = (Instant::now(), std::mem::take(&mut self.masks));
        let (mut matcher, followed) = match self.matcher.take() {
            Some(mut matcher) => matcher.roll_back(masks.len() - 1).map(|()| (matcher, self.followed))?,
            None => (self.grammar.matcher()?, 0),
        };
        self.followed = output.len();
        self.advance(&mut matcher, &output[followed..], started).map(|()| self.matcher = Some(matcher))
    }

    fn advance(&mut self, matcher: &mut Matcher, tokens: &[u32], started: Instant) -> Result<(), rouse_grammar::Error> {
        tokens.iter().try_for_each(|token| matcher.accept(*token))?;
        self.masks.push(matcher.mask()?.to_vec());
        self.is_slow = started.elapsed() > SLOW;
        self.cost.mask_seconds += started.elapsed().as_secs_f32();
        Ok(())
    }

    async fn follow_elsewhere(self, output: Vec<u32>) -> Result<Self, Status> {
        let follow = move || {
            let own = Arc::new(std::sync::Mutex::new(self));
            let lent = own.clone();
            let followed =
                limited(move || lent.lock().expect("a panic ends the task").follow(&output)).map_err(refused)?;
            followed.map_err(|error| Status::invalid_argument(format!("the output has left its grammar: {error}")))?;
            Ok(Arc::into_inner(own).expect("the work is dropped").into_inner().expect("a panic ends the task"))
        };
        tokio::task::spawn_blocking(follow).await.map_err(|error| Status::internal(error.to_string()))?
    }
}

enum State {
    Here(Follower),
    Away(oneshot::Receiver<Result<Follower, Status>>),
    Broken(Status),
}

pub struct Guide {
    state: State,
    /// Whether a step has found the mask missing that is being made.
    has_missed: bool,
    runtime: Handle,
    nudge: Nudge,
}

impl Guide {
    /// `output` is what the request has generated on other workers.
    pub fn new(grammar: Compiling, output: Vec<u32>, nudge: Nudge) -> Self {
        let (started, known) = (Instant::now(), grammar.clone().now_or_never());
        let mut guide =
            Self { state: State::Broken(Status::ok("")), has_missed: false, runtime: Handle::current(), nudge };
        guide.state = match known {
            Some(Ok(known)) if output.is_empty() => State::Here(Follower::new(known, Duration::ZERO)),
            _ => guide
                .away(async move { Follower::new(grammar.await?, started.elapsed()).follow_elsewhere(output).await }),
        };
        guide
    }

    fn away(&self, work: impl Future<Output = Result<Follower, Status>> + Send + 'static) -> State {
        let ((sender, receiver), nudge) = (oneshot::channel(), self.nudge.clone());
        self.runtime.spawn(async move {
            sender.send(work.await).ok();
            nudge();
        });
        State::Away(receiver)
    }

    /// Takes up what has been done elsewhere.
    pub fn refresh(&mut self) -> Result<(), Status> {
        if let State::Away(receiver) = &mut self.state {
            match receiver.try_recv() {
                Ok(outcome) => self.state = outcome.map_or_else(State::Broken, State::Here),
                Err(TryRecvError::Closed) => self.state = State::Broken(Status::unavailable("the worker is stopping")),
                Err(TryRecvError::Empty) => {}
            }
        }
        if let State::Broken(status) = &self.state { Err(status.clone()) } else { Ok(()) }
    }

    /// Until it has missed a step, a mask is expected by the end of the next.
    pub fn is_late(&self) -> bool {
        self.has_missed && !matches!(self.state, State::Here(_))
    }

    /// Starts on the mask that comes after `output`, if it is likely to be slow.
    pub fn look_ahead(&mut self, output: &[u32]) {
        if matches!(self.state, State::Here(Follower { is_slow: true, .. })) {
            self.send_away(output);
        }
    }

    fn send_away(&mut self, output: &[u32]) {
        if let State::Here(follower) = std::mem::replace(&mut self.state, State::Broken(Status::ok(""))) {
            self.state = self.away(follower.follow_elsewhere(output.to_vec()));
        }
    }

    /// Returns whether the mask that comes after `output` is ready.
    pub fn prepare(&mut self, output: &[u32]) -> bool {
        self.has_missed = true;
        let (Ok(()), State::Here(follower)) = (self.refresh(), &mut self.state) else { return false };
        let is_ready = follower.followed == output.len() && !follower.masks.is_empty()
            || matches!(INLINE.bound(|| follower.follow(output)), Ok(Ok(())));
        if !is_ready {
            self.send_away(output);
        }
        self.has_missed = !is_ready;
        is_ready
    }

    /// Goes on by a draft's token. Returns whether the mask after it is ready.
    pub fn extend(&mut self, token: u32) -> bool {
        let State::Here(follower @ Follower { is_slow: false, .. }) = &mut self.state else { return false };
        let (Some(mut matcher), ready) = (follower.matcher.take(), follower.masks.len()) else { return false };
        match INLINE.bound(|| follower.advance(&mut matcher, &[token], Instant::now())) {
            Ok(Ok(())) => follower.matcher = Some(matcher),
            _ => follower.masks.truncate(ready),
        }
        follower.matcher.is_some()
    }

    /// The mask that has been prepared for after this many tokens of a draft.
    pub fn mask(&self, drafted: usize) -> &[u32] {
        let State::Here(follower) = &self.state else { unreachable!("the mask has been prepared") };
        &follower.masks[drafted]
    }

    /// Since it was last asked.
    pub fn take_cost(&mut self) -> Option<GrammarCost> {
        let State::Here(follower) = &mut self.state else { return None };
        Some(std::mem::take(&mut follower.cost))
    }
}
