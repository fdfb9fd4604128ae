//! Metering: the device-seconds, cost and tokens of each model and key, as running totals and as records.

mod ledger;
mod records;

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rouse_api::rpc::{Counts, MeterReport, Savings, Spending, Spent};
use serde::{Deserialize, Serialize};

use crate::Snapshot;
use ledger::Ledger;
pub use records::{Record, RecordsError, read};

const PERIOD: Duration = Duration::from_secs(1);
/// Bounds the series in `/metrics`. The keys of further accounts are summed under the second.
const MAX_TOTALS: usize = 10_000;
const OTHERS: &str = "(others)";
/// While records cannot be written, this many hours of them are held.
const MAX_UNWRITTEN_HOURS: usize = 168;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Account {
    pub model: String,
    pub key: String,
    pub pool: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Amounts {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
    pub device_seconds: f64,
    pub cost: f64,
}

impl From<Counts> for Amounts {
    fn from(Counts { requests, prompt_tokens, cached_tokens, completion_tokens }: Counts) -> Self {
        Self { requests, prompt_tokens, cached_tokens, completion_tokens, ..Self::default() }
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.prompt_tokens = self.prompt_tokens.saturating_add(other.prompt_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.completion_tokens = self.completion_tokens.saturating_add(other.completion_tokens);
        self.device_seconds += other.device_seconds;
        self.cost += other.cost;
    }
}

/// The hours that this run may still have to write.
struct Journal {
    folder: PathBuf,
    writer: String,
    /// Each with whether its file is out of date.
    hours: BTreeMap<Timestamp, (BTreeMap<Account, Amounts>, bool)>,
    /// It never goes back, or a clock that does would have a finished file written anew.
    hour: Timestamp,
    is_failing: bool,
}

impl Journal {
    fn add(&mut self, now: Timestamp, charged: BTreeMap<Account, Amounts>) {
        let hour = Timestamp::from_second(now.as_second() / 3600 * 3600).unwrap_or(now);
        self.hour = self.hour.max(hour);
        for (account, amounts) in charged {
            let (rows, is_outdated) = self.hours.entry(self.hour).or_default();
            *rows.entry(account).or_default() += amounts;
            *is_outdated = true;
        }
        let mut outdated = self.hours.iter_mut().filter(|(_, (_, is_outdated))| *is_outdated);
        let outcome = outdated.try_for_each(|(hour, (rows, is_outdated))| {
            records::write(&self.folder, &self.writer, *hour, rows).map(|()| *is_outdated = false)
        });
        self.hours.retain(|hour, (_, is_outdated)| *is_outdated || *hour == self.hour);
        if self.hours.len() > MAX_UNWRITTEN_HOURS {
            self.hours.pop_first();
            tracing::error!("an hour of usage records is lost, since none could be written for a week");
        }
        if let (false, Err(error)) = (std::mem::replace(&mut self.is_failing, outcome.is_err()), outcome) {
            let folder = self.folder.display();
            tracing::error!("cannot write usage records to {folder}: {error}; mend that, and they will be caught up");
        }
    }
}

pub(crate) struct Books {
    ledger: Mutex<Ledger>,
    totals: Mutex<BTreeMap<Account, Amounts>>,
    journal: Mutex<Option<Journal>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Books {
    pub fn new(folder: Option<PathBuf>) -> Self {
        let writer = format!("{:016x}", rand::random::<u64>());
        let journal = |folder| Journal { folder, writer, hours: [].into(), hour: Timestamp::MIN, is_failing: false };
        Self {
            ledger: Ledger::new(Instant::now()).into(),
            totals: Mutex::default(),
            journal: folder.map(journal).into(),
        }
    }

    pub fn observe(&self, snapshot: &Snapshot) {
        lock(&self.ledger).observe(Instant::now(), snapshot);
    }

    pub fn report(&self, report: MeterReport) {
        lock(&self.ledger).report(Instant::now(), report);
    }

    pub fn savings(&self) -> Savings {
        lock(&self.ledger).savings(Instant::now())
    }

    pub fn spending(&self) -> Spending {
        let row = |(account, amounts): (&Account, &Amounts)| {
            let Account { model, key, pool } = account.clone();
            let Amounts { requests, prompt_tokens, cached_tokens, completion_tokens, device_seconds, cost } = *amounts;
            let counts = Some(Counts { requests, prompt_tokens, cached_tokens, completion_tokens });
            Spent { model, key, pool, counts, device_seconds, cost }
        };
        Spending { rows: lock(&self.totals).iter().map(row).collect() }
    }

    /// It blocks.
    fn settle(&self, is_last: bool) {
        let mut journal = lock(&self.journal);
        let charged = lock(&self.ledger).settle(Instant::now(), is_last);
        for (account, amounts) in &charged {
            let mut totals = lock(&self.totals);
            let has_room = totals.len() < MAX_TOTALS || totals.contains_key(account);
            let key = if has_room { account.key.clone() } else { OTHERS.into() };
            *totals.entry(Account { key, ..account.clone() }).or_default() += *amounts;
        }
        if let Some(journal) = &mut *journal {
            journal.add(Timestamp::now(), charged);
        }
    }

    /// Never ends.
    pub async fn keep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PERIOD).await;
            let books = self.clone();
            tokio::task::spawn_blocking(move || books.settle(false)).await.ok();
        }
    }
}

/// Writes the last records, however the pool ends.
pub(crate) struct Closing(pub Arc<Books>);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.settle(true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_caught_up_once_they_can_be_written_and_a_clock_that_goes_back_loses_none() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("usage");
        std::fs::write(&folder, "in the way").unwrap();
        let mut journal = lock(&Books::new(Some(folder.clone())).journal).take().unwrap();
        let account = Account { model: "m".into(), key: "k".into(), pool: "p".into() };
        for (index, second) in [10, 3610, 3620, 7210, 20].into_iter().enumerate() {
            if index == 2 {
                std::fs::remove_file(&folder).unwrap();
            }
            let charged = [(account.clone(), Amounts { requests: 1, ..Amounts::default() })];
            journal.add(Timestamp::from_second(second).unwrap(), charged.into());
        }
        let mut found = BTreeMap::new();
        read(&folder, |it| _ = found.insert(it.hour.as_second(), it.amounts.requests)).unwrap();
        assert_eq!((found, journal.hours.len()), ([(0, 1), (3600, 2), (7200, 2)].into(), 1));
    }
}
