//! Whether a request is taken at all: its key's limits, and the memory that all requests share.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hyper::StatusCode;
use rouse_api::keys::Key;
use rouse_api::rpc::KeyUse;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use crate::error::ApiError;
use crate::turns::Turns;

/// What a request counts for without its body: its connection's buffers, and its tasks.
const REQUEST_BYTES: usize = 24 << 10;
/// A body is held as it came, as tokens and as a grammar.
const COPIES: usize = 3;
/// A key may hold this many times the memory that is left, so that there is always some for another.
const GREED: usize = 8;

struct Account {
    key: Arc<Key>,
    bytes: usize,
    turns: Turns,
    used: KeyUse,
    /// When `used` was last drained.
    at: Instant,
}

impl Account {
    /// Each gateway drains its own part of the whole, so together they drain at the limit's rate.
    fn drain(&mut self, elsewhere: &KeyUse) {
        let minutes = std::mem::replace(&mut self.at, Instant::now()).elapsed().as_secs_f64() / 60.0;
        let drain = |own: &mut f64, others: f64, limit: Option<NonZeroU32>| {
            let left = |limit: NonZeroU32| *own - minutes * f64::from(limit.get()) * *own / (*own + others);
            *own = limit.map_or(0.0, left).max(0.0);
        };
        drain(&mut self.used.requests, elsewhere.requests, self.key.requests_per_minute);
        drain(&mut self.used.tokens, elsewhere.tokens, self.key.tokens_per_minute);
    }

    fn check(&self, elsewhere: &KeyUse) -> Result<(), ApiError> {
        let (Key { name, requests_per_minute, tokens_per_minute, max_concurrency, .. }, own) = (&*self.key, &self.used);
        for (field, limit, used, is_rate) in [
            ("requestsPerMinute", requests_per_minute, own.requests + elsewhere.requests, true),
            ("tokensPerMinute", tokens_per_minute, own.tokens + elsewhere.tokens, true),
            ("maxConcurrency", max_concurrency, (own.concurrency + elsewhere.concurrency).into(), false),
        ] {
            let Some(limit) = limit.map(|it| f64::from(it.get())).filter(|limit| used + 1.0 > *limit) else { continue };
            let message = format!("the key `{name}` has reached its `{field}` of {limit}; wait, or have that raised");
            let seconds = if is_rate { 60.0 * (used + 1.0 - limit) / limit } else { 1.0 };
            return Err(
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message).retry_after(seconds)
            );
        }
        Ok(())
    }
}

#[derive(Default)]
struct Ledger {
    /// Both by the keys' names.
    accounts: HashMap<String, Account>,
    elsewhere: BTreeMap<String, KeyUse>,
    bytes: usize,
}

pub struct Admission {
    ledger: Mutex<Ledger>,
    max_bytes: usize,
    /// More than one key can hold.
    turns: Turns,
}

impl Admission {
    pub fn new(max_bytes: usize) -> Arc<Self> {
        Arc::new(Self { ledger: Mutex::default(), max_bytes, turns: Turns::for_keys(2) })
    }

    fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn admit(self: &Arc<Self>, key: Arc<Key>) -> Result<Pass, ApiError> {
        {
            let Ledger { accounts, elsewhere, .. } = &mut *self.lock();
            let new = || Account {
                key: key.clone(),
                bytes: 0,
                turns: Turns::for_keys(1),
                used: KeyUse::default(),
                at: Instant::now(),
            };
            let account = accounts.entry(key.name.clone()).or_insert_with(new);
            let elsewhere = elsewhere.get(&key.name).copied().unwrap_or_default();
            account.drain(&elsewhere);
            account.key = key.clone();
            account.check(&elsewhere)?;
            account.used.requests += 1.0;
            account.used.concurrency += 1;
        }
        let pass = Pass { admission: self.clone(), key, bytes: 0.into() };
        pass.hold(REQUEST_BYTES).map(|()| pass)
    }

    /// What the other gateways must know. It also forgets the keys that have nothing against them.
    pub fn uses(&self) -> BTreeMap<String, KeyUse> {
        let Ledger { accounts, elsewhere, .. } = &mut *self.lock();
        accounts.retain(|name, account| {
            account.drain(&elsewhere.get(name).copied().unwrap_or_default());
            account.used != KeyUse::default()
        });
        accounts.iter().map(|(name, account)| (name.clone(), account.used)).collect()
    }

    pub fn set_uses_elsewhere(&self, uses: BTreeMap<String, KeyUse>) {
        self.lock().elsewhere = uses;
    }

    pub fn bytes(&self) -> usize {
        self.lock().bytes
    }
}

/// One request's standing, until it is dropped.
pub struct Pass {
    admission: Arc<Admission>,
    pub key: Arc<Key>,
    bytes: AtomicUsize,
}

impl Pass {
    fn account<T>(&self, change: impl FnOnce(&mut Account, &mut usize) -> T) -> T {
        let Ledger { accounts, bytes, .. } = &mut *self.admission.lock();
        change(accounts.get_mut(&self.key.name).expect("an account lasts while it has a pass"), bytes)
    }

    fn hold(&self, bytes: usize) -> Result<(), ApiError> {
        self.account(|account, total| {
            if *total + bytes + (account.bytes + bytes) / GREED > self.admission.max_bytes {
                let message = "requests fill the gateway's memory for them; try again later, or raise --queue-memory";
                return Err(ApiError::queue_full(message).retry_after(1.0));
            }
            (account.bytes, *total) = (account.bytes + bytes, *total + bytes);
            self.bytes.fetch_add(bytes, Ordering::Relaxed);
            Ok(())
        })
    }

    /// For each part of the body, as it arrives.
    pub fn hold_body(&self, bytes: usize) -> Result<(), ApiError> {
        self.hold(COPIES * bytes)
    }

    /// To parse or prepare a body of that size. It waits behind its own key's requests first, and not all of another's.
    pub async fn turn(&self, bytes: usize) -> [OwnedSemaphorePermit; 2] {
        let own = self.account(|account, _| account.turns.clone());
        [own.take(bytes).await, self.admission.turns.take(bytes).await]
    }

    /// A request that has begun is never stopped for its tokens. Its key's next ones wait the longer.
    pub fn spend(&self, tokens: usize) {
        if self.key.tokens_per_minute.is_some() {
            self.account(|account, _| account.used.tokens += tokens as f64);
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let bytes = *self.bytes.get_mut();
        self.account(|account, total| {
            (account.bytes, *total) = (account.bytes - bytes, *total - bytes);
            account.used.concurrency -= 1;
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;
    use tokio::task::unconstrained;
    use tokio::time::advance;

    use super::*;

    fn key(name: &str) -> Key {
        Key { name: name.into(), ..Key::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn gateways_that_hear_of_each_other_keep_to_one_rate_together() {
        let key = Arc::new(Key { requests_per_minute: NonZeroU32::new(600), ..key("k") });
        let (gateways, mut taken) = ([0, 1].map(|_| Admission::new(usize::MAX)), 0);
        for _ in 0..600 {
            for (own, other, asked) in [(0, 1, 30), (1, 0, 10)] {
                taken += (0..asked).filter(|_| gateways[own].admit(key.clone()).is_ok()).count();
                gateways[other].set_uses_elsewhere(gateways[own].uses());
            }
            advance(Duration::from_secs(1)).await;
        }
        // A minute's worth at once, and then ten minutes at the rate.
        assert!((6400..=6700).contains(&taken), "{taken}");
    }

    #[tokio::test(start_paused = true)]
    async fn tokens_beyond_the_limit_are_waited_off() {
        let (admission, key) =
            (Admission::new(usize::MAX), Arc::new(Key { tokens_per_minute: NonZeroU32::new(60), ..key("k") }));
        admission.admit(key.clone()).unwrap().spend(59);
        admission.admit(key.clone()).unwrap().spend(20);
        assert_eq!(admission.admit(key.clone()).err().unwrap().retry_after, Some(20));
        advance(Duration::from_secs(21)).await;
        assert!(admission.admit(key).is_ok());
        advance(Duration::from_secs(60)).await;
        assert!(admission.uses().is_empty());
    }

    #[tokio::test]
    async fn a_key_that_holds_all_the_turns_that_it_may_leaves_some_for_another() {
        let admission = Admission::new(usize::MAX);
        let [flood, other] = ["a", "b"].map(|name| admission.admit(key(name).into()).unwrap());
        for bytes in [1, 8 << 20] {
            let held: Vec<_> = std::iter::from_fn(|| unconstrained(flood.turn(bytes)).now_or_never()).collect();
            assert!(held.len() >= 2 && other.turn(bytes).now_or_never().is_some());
        }
    }

    #[tokio::test]
    async fn a_key_that_takes_all_the_memory_that_it_may_leaves_some_for_another() {
        let admission = Admission::new(90 * REQUEST_BYTES);
        let flood = |name| (0..100).filter_map(|_| admission.admit(key(name).into()).ok()).collect::<Vec<_>>();
        let passes = [flood("a"), flood("b")];
        assert_eq!(passes.each_ref().map(Vec::len), [80, 8]);
        assert_eq!(passes[1][0].hold_body(REQUEST_BYTES).unwrap_err().code, "queue_full");
        drop(passes);
        assert_eq!(admission.bytes(), 0);
    }
}
