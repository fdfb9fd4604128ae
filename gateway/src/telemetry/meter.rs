//! What each key has used of each model, until the pool has taken that into its books.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rouse_api::keys::Key;
use rouse_api::rpc::pool_client::PoolClient;
use rouse_api::rpc::{Counts, KeyReport, MeterReport, Savings, SpendingRequest, Spent};
use tokio::time::timeout;
use tonic::transport::Channel;

use crate::output::End;

const PERIOD: Duration = Duration::from_secs(1);

/// A model and a key.
type Account = (String, String);

struct Running {
    counts: Counts,
    request_seconds: f64,
    /// The tabs that have been open since `at`.
    open: u32,
    at: Instant,
}

impl Running {
    fn up_to_now(&mut self) -> &mut Self {
        let since = std::mem::replace(&mut self.at, Instant::now());
        self.request_seconds += f64::from(self.open) * (self.at - since).as_secs_f64();
        self
    }
}

pub struct Meter {
    pool: PoolClient<Channel>,
    running: Mutex<HashMap<Account, Running>>,
    /// It has keys until it has been answered.
    report: tokio::sync::Mutex<MeterReport>,
}

/// One generation, which is counted as it is dropped, finished or not.
pub struct Tab {
    meter: Arc<Meter>,
    account: Account,
    /// A request and its prompt count only with that.
    is_first_choice: bool,
    pub totals: End,
}

impl Meter {
    pub fn new(pool: PoolClient<Channel>) -> Arc<Self> {
        let report = MeterReport { gateway: crate::new_id(""), ..MeterReport::default() }.into();
        Arc::new(Self { pool, running: Mutex::default(), report })
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Account, Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(self: &Arc<Self>, model: &str, key: &Key, is_first_choice: bool) -> Tab {
        let account = (model.to_owned(), key.name.clone());
        let new = || Running { counts: Counts::default(), request_seconds: 0.0, open: 0, at: Instant::now() };
        self.lock().entry(account.clone()).or_insert_with(new).up_to_now().open += 1;
        Tab { meter: self.clone(), account, is_first_choice, totals: End::default() }
    }

    fn take(&self) -> Vec<KeyReport> {
        let mut reports = Vec::new();
        self.lock().retain(|(model, key), running| {
            let Running { counts, request_seconds, open, .. } = running.up_to_now();
            let (counts, request_seconds) = (Some(std::mem::take(counts)), std::mem::take(request_seconds));
            reports.push(KeyReport { model: model.clone(), key: key.clone(), counts, request_seconds });
            *open > 0
        });
        reports
    }

    async fn send(&self) {
        let mut report = self.report.lock().await;
        if report.keys.is_empty() {
            (report.keys, report.sequence) = (self.take(), report.sequence + 1);
        }
        if !report.keys.is_empty()
            && matches!(timeout(PERIOD, self.pool.clone().meter(report.clone())).await, Ok(Ok(_)))
        {
            report.keys.clear();
        }
    }

    /// Never ends. While the pool is away, counts add up here.
    pub async fn run(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PERIOD).await;
            self.send().await;
        }
    }

    /// Sends an unanswered report, and then the rest.
    pub async fn close(&self) {
        self.send().await;
        self.send().await;
    }

    pub async fn savings(&self) -> Option<Savings> {
        Some(timeout(PERIOD, self.pool.clone().get_savings(SpendingRequest {})).await.ok()?.ok()?.into_inner())
    }

    /// Nothing, if the pool is away.
    pub async fn spending(&self) -> Vec<Spent> {
        let answer = timeout(PERIOD, self.pool.clone().get_spending(SpendingRequest {})).await;
        answer.ok().and_then(Result::ok).map(|it| it.into_inner().rows).unwrap_or_default()
    }
}

impl Drop for Tab {
    fn drop(&mut self) {
        let End { prompt_tokens, cached_tokens, completion_tokens, .. } = self.totals;
        let once = u64::from(self.is_first_choice && prompt_tokens > 0);
        if let Some(running) = self.meter.lock().get_mut(&self.account) {
            running.up_to_now().open -= 1;
            running.counts += Counts {
                requests: once,
                prompt_tokens: once * prompt_tokens as u64,
                cached_tokens: once * cached_tokens as u64,
                completion_tokens: completion_tokens as u64,
            };
        }
    }
}
