//! A request's place in its model's queue, from arrival to end.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use rouse_api::FOREVER;
use rouse_api::keys::Key;
use rouse_api::rpc::{Description, ModelEntry, Route};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::Queues;
use super::lane::Lane;
use super::line::Waiter;
use crate::error::ApiError;
use crate::telemetry::{Stage, Timing};

impl Queues {
    pub fn ticket(self: &Arc<Self>, model: &ModelEntry, key: &Arc<Key>) -> Ticket {
        self.issue(model.name.clone(), key.clone(), Duration::from_millis(model.max_wait_ms).min(FOREVER), false)
    }

    fn issue(self: &Arc<Self>, model: String, key: Arc<Key>, max_wait: Duration, was_queued: bool) -> Ticket {
        let mut inner = self.lock();
        inner.tickets_issued += 1;
        let (number, deadline) = (inner.tickets_issued, Instant::now() + max_wait);
        Ticket {
            queues: self.clone(),
            lane: inner.lane_of(&model).to_owned(),
            model,
            key,
            number,
            max_wait,
            deadline,
            was_queued,
            shunned: Vec::new(),
            home: None,
            timing: Timing::default(),
        }
    }
}

pub struct Ticket {
    queues: Arc<Queues>,
    pub model: String,
    /// Where it waits for a replica: at its model, or at that one's base.
    lane: String,
    pub(super) key: Arc<Key>,
    number: u64,
    pub max_wait: Duration,
    deadline: Instant,
    was_queued: bool,
    shunned: Vec<u64>,
    /// The replica that it prefers to any other.
    pub home: Option<u64>,
    pub timing: Timing,
}

impl Ticket {
    /// Gives further tickets for the same request, which a full queue does not refuse.
    pub fn issuer(&self) -> impl Fn() -> Ticket + use<> {
        let (queues, model, key, max_wait) = (self.queues.clone(), self.model.clone(), self.key.clone(), self.max_wait);
        let (home, timing) = (self.home, self.timing.clone());
        move || {
            let mut ticket = queues.issue(model.clone(), key.clone(), max_wait, true);
            (ticket.home, ticket.timing) = (home, timing.clone());
            ticket
        }
    }

    /// Waits until the pool has read the model's checkpoint. This wakes nothing.
    pub async fn description(&self) -> Result<Description, ApiError> {
        // Only demand for a base has that read again after a failure.
        if self.lane != self.model && self.queues.lock().lane_of(&self.model) == self.lane {
            self.description_of(&self.lane).await?;
        }
        self.description_of(&self.model).await
    }

    async fn description_of(&self, model: &str) -> Result<Description, ApiError> {
        let (answer, answered) = oneshot::channel();
        self.change_at(model, |lane| {
            lane.was_asked = true;
            let admitted = if self.was_queued { Ok(()) } else { lane.check_room(&self.key) };
            admitted.map(|()| drop(lane.describing.insert(self.number, answer)))
        })??;
        self.wait(answered).await
    }

    /// Follows a change of its model's base. Returns whether that model is an adapter that has left `revision` behind.
    fn catch_up(&mut self, revision: &str) -> Result<bool, ApiError> {
        let (lane, is_outdated) = {
            let inner = self.queues.lock();
            let own = &inner.lanes.get(&self.model).ok_or_else(|| self.removed())?.entry;
            let is_adapter = own.base.is_some() || !Description::split_revision(revision).1.is_empty();
            let has_moved_on = own.description.as_ref().map_or(own.failure.is_some(), |it| it.revision != revision);
            (inner.lane_of(&self.model).to_owned(), is_adapter && has_moved_on)
        };
        if is_outdated || lane != self.lane {
            self.leave(&self.lane);
            self.lane = lane;
        }
        Ok(is_outdated)
    }

    fn leave(&self, model: &str) {
        self.change_at(model, |lane| {
            lane.describing.remove(&self.number);
            lane.line.remove(&self.key, self.number);
        })
        .ok();
    }

    /// Waits for a replica with room, or gives `None` once the model is of another revision. Called
    /// again, it gives up that place, and waits ahead of all who arrived later.
    pub async fn route(&mut self, revision: &str, affinity: u64) -> Result<Option<Route>, ApiError> {
        if self.catch_up(revision)? {
            return Ok(None);
        }
        let ((answer, answered), began) = (oneshot::channel(), Instant::now());
        self.timing.enter(Stage::Queue);
        self.change(|lane| {
            if !self.was_queued {
                lane.check_room(&self.key)?;
            } else if began >= self.deadline {
                return Err(self.timed_out("is not taking requests"));
            }
            lane.line.add(
                &self.key,
                self.number,
                Waiter {
                    revision: Description::split_revision(revision).0.to_owned(),
                    affinity,
                    home: self.home,
                    shunned: self.shunned.clone(),
                    answer,
                },
            );
            (lane.queued_total, lane.was_asked) = (lane.queued_total + 1, true);
            Ok(())
        })??;
        self.was_queued = true;
        let outcome = self.wait(answered).await;
        let (wake, awake) =
            outcome.iter().flatten().next().map_or((None, began), |(route, since)| (route.wake, *since));
        self.timing.explain_wait(awake.saturating_duration_since(began), &wake.unwrap_or_default());
        Ok(outcome?.map(|(route, _)| route))
    }

    /// Waits a little for the pool to come back, unless the deadline has passed.
    pub async fn await_pool(&self, pause: Duration) -> Result<(), ApiError> {
        tokio::time::sleep(pause).await;
        if Instant::now() < self.deadline {
            Ok(())
        } else {
            Err(self.timed_out("has a tokenizer that the pool does not supply"))
        }
    }

    /// The pool may take a while to learn that a worker has died with its node.
    pub fn shun(&mut self, placement: u64) {
        if !self.shunned.contains(&placement) {
            self.shunned.push(placement);
        }
    }

    /// How much of `max_wait` has passed.
    pub fn waited(&self) -> Duration {
        self.max_wait.saturating_sub(self.deadline.saturating_duration_since(Instant::now()))
    }

    /// Time spent generating is not time in the queue.
    pub fn restart_deadline(&mut self) {
        self.deadline = Instant::now() + self.max_wait;
    }

    async fn wait<T>(&self, answered: oneshot::Receiver<Result<T, ApiError>>) -> Result<T, ApiError> {
        match timeout_at(self.deadline, answered).await {
            Ok(answer) => answer.unwrap_or_else(|_| Err(self.removed())),
            Err(_) => {
                Err(self.change(|lane| self.timed_out(&lane.condition()).retry_after(lane.backlog_seconds(&self.key)))?)
            }
        }
    }

    pub fn timed_out(&self, condition: &str) -> ApiError {
        let message = format!(
            "waited {:?} for `{}`, which {condition}; try again, or raise --max-wait (`maxWait` in a manifest)",
            self.max_wait, self.model
        );
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "queue_timeout", message)
    }

    fn removed(&self) -> ApiError {
        ApiError::unavailable(&self.model, "it has been removed")
    }

    fn change<T>(&self, change: impl FnOnce(&mut Lane) -> T) -> Result<T, ApiError> {
        self.change_at(&self.lane, change)
    }

    fn change_at<T>(&self, model: &str, change: impl FnOnce(&mut Lane) -> T) -> Result<T, ApiError> {
        let mut inner = self.queues.lock();
        let lane = inner.lanes.get_mut(model).ok_or_else(|| self.removed())?;
        let (before, outcome) = (lane.waiters(), change(lane));
        lane.dispatch();
        self.queues.demand_changed.send_replace(());
        self.queues.waiter_added.send_if_modified(|()| lane.waiters() > before);
        Ok(outcome)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.leave(&self.lane);
        if self.lane != self.model {
            self.leave(&self.model);
        }
    }
}
