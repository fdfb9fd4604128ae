//! Whom each second of a worker's life is charged to. It does no I/O, and is told the time.
//!
//! A worker's time goes to the models on its device in proportion to their memory, or else to those that are parked. A
//! model's time goes to the keys in proportion to the time that their requests have waited or run, and the rest is idle.
//! An adapter's requests take part in its base's time, and are charged under its own name.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use rouse_api::rpc::{Counts, KeyReport, MeterReport, Savings, Stay};

use super::{Account, Amounts};
use crate::Snapshot;

/// No name of a model or a key has parentheses.
const NONE: &str = "(none)";
const IDLE: &str = "(idle)";
/// Gateways report this often, so a model that none has named for the second is idle.
const REPORT_SECONDS: f64 = 1.0;
const PATIENCE: Duration = Duration::from_millis(2500);
const MAX_GATEWAYS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// What a model has had of one pool: seconds, and their cost.
type Use = [f64; 2];

/// A model's time that has not been charged yet.
struct Open {
    since: Instant,
    by_pool: BTreeMap<String, Use>,
    /// By the model that was asked for, and the key.
    request_seconds: BTreeMap<(String, String), f64>,
}

pub struct Ledger {
    at: Instant,
    /// For each second from `at` on, by model and pool.
    rates: BTreeMap<(String, String), Use>,
    /// Each model's pool.
    homes: HashMap<String, String>,
    /// Each adapter's base.
    bases: HashMap<String, String>,
    open: BTreeMap<String, Open>,
    charged: BTreeMap<Account, Amounts>,
    last_reports: LruCache<String, u64>,
    /// For each second too.
    always_on: Use,
    savings: Savings,
}

fn add(sum: &mut Use, more: Use, times: f64) {
    *sum = [sum[0] + more[0] * times, sum[1] + more[1] * times];
}

fn open<'a>(all: &'a mut BTreeMap<String, Open>, model: &str, since: Instant) -> &'a mut Open {
    all.entry(model.to_owned()).or_insert_with(|| Open { since, by_pool: [].into(), request_seconds: [].into() })
}

impl Ledger {
    pub fn new(at: Instant) -> Self {
        let last_reports = LruCache::sparse(MAX_GATEWAYS);
        Self {
            at,
            rates: [].into(),
            homes: [].into(),
            bases: [].into(),
            open: [].into(),
            charged: [].into(),
            last_reports,
            always_on: [0.0; 2],
            savings: Savings::default(),
        }
    }

    fn accrue(&mut self, now: Instant) {
        let since = std::mem::replace(&mut self.at, now);
        let (seconds, savings) = ((now - since).as_secs_f64(), &mut self.savings);
        for ((model, pool), rate) in &self.rates {
            add(open(&mut self.open, model, since).by_pool.entry(pool.clone()).or_default(), *rate, seconds);
            savings.device_seconds += rate[0] * seconds;
            savings.cost += rate[1] * seconds;
        }
        savings.seconds += seconds;
        savings.always_on_device_seconds += self.always_on[0] * seconds;
        savings.always_on_cost += self.always_on[1] * seconds;
    }

    pub fn savings(&mut self, now: Instant) -> Savings {
        self.accrue(now);
        self.savings
    }

    /// How things are from now on.
    pub fn observe(&mut self, now: Instant, Snapshot { catalogue, standings, prices, always_on }: &Snapshot) {
        self.accrue(now);
        self.always_on = [always_on.0.into(), always_on.1 / 3600.0];
        let models: HashMap<_, _> = catalogue.models.iter().zip(standings).map(|(it, of)| (&it.name, of)).collect();
        let size = |stay: &&Stay| models.get(&stay.model).and_then(|it| it.predicted_bytes).unwrap_or(1) as f64;
        self.rates.clear();
        for (worker, price) in catalogue.workers.iter().zip(prices).filter_map(|(it, price)| Some((it, (*price)?))) {
            let (resting, on_device): (Vec<_>, Vec<_>) =
                worker.stays.iter().partition(|stay| ["parked", "staging", "waiting"].contains(&&*stay.state));
            let payers = if on_device.is_empty() { resting } else { on_device };
            let total: f64 = payers.iter().map(size).sum();
            let shares = payers.iter().map(|stay| (stay.model.as_str(), size(stay) / total));
            for (model, share) in shares.chain(payers.is_empty().then_some((NONE, 1.0))) {
                let rate = [worker.devices.into(), price / 3600.0];
                add(self.rates.entry((model.into(), worker.pool.clone())).or_default(), rate, share);
            }
        }
        // A model that has left its worker may still have reports to come, and one that is removed is forgotten.
        self.homes.retain(|model, _| models.contains_key(model));
        self.homes.extend(self.rates.keys().cloned());
        self.bases = catalogue.models.iter().filter_map(|it| Some((it.name.clone(), it.base.clone()?))).collect();
    }

    /// One that has been taken before counts for nothing.
    pub fn report(&mut self, now: Instant, MeterReport { gateway, sequence, keys }: MeterReport) {
        let last = self.last_reports.get_or_insert_mut(gateway, || 0);
        if std::mem::replace(last, sequence.max(*last)) >= sequence {
            return;
        }
        self.accrue(now);
        for KeyReport { model, key, counts, request_seconds } in keys {
            let key = if key.is_empty() { NONE.into() } else { key };
            let (host, asker) = (self.bases.get(&model).unwrap_or(&model), (model.clone(), key.clone()));
            *open(&mut self.open, host, now).request_seconds.entry(asker).or_default() += request_seconds;
            if let Some(counts) = counts.filter(|counts| *counts != Counts::default()) {
                let pool = self.homes.get(host).map_or(NONE, String::as_str).to_owned();
                *self.charged.entry(Account { model, key, pool }).or_default() += counts.into();
            }
        }
    }

    /// Gives what has been charged since the last call. If it `is_last`, nothing is left to wait for a report.
    pub fn settle(&mut self, now: Instant, is_last: bool) -> BTreeMap<Account, Amounts> {
        self.accrue(now);
        let is_due =
            |_: &String, it: &mut Open| is_last || !it.request_seconds.is_empty() || now - it.since >= PATIENCE;
        for (model, Open { since, by_pool, request_seconds }) in Vec::from_iter(self.open.extract_if(.., is_due)) {
            let (busy, window) = (request_seconds.values().sum::<f64>(), (now - since).as_secs_f64());
            let whole = busy.max(window);
            // Reports are not in step with this, so one window has two of them and the next has none.
            let surplus = (busy - window).min(REPORT_SECONDS);
            if surplus > 0.0 {
                let carried = request_seconds.iter().map(|(key, seconds)| (key.clone(), seconds * surplus / busy));
                open(&mut self.open, &model, now).request_seconds = carried.collect();
            }
            let shares = request_seconds.into_iter().chain([((model, IDLE.to_owned()), whole - busy)]);
            for ((model, key), part) in shares.filter(|(_, part)| *part > 0.0) {
                for (pool, [seconds, cost]) in &by_pool {
                    let account = Account { model: model.clone(), key: key.clone(), pool: pool.clone() };
                    let amounts = self.charged.entry(account).or_default();
                    amounts.device_seconds += seconds * part / whole;
                    amounts.cost += cost * part / whole;
                }
            }
        }
        std::mem::take(&mut self.charged)
    }
}

#[cfg(test)]
mod tests {
    use rouse_api::rpc::{Catalogue, ModelEntry, WorkerEntry};

    use super::*;
    use crate::Standing;

    /// A worker's price for a second, unless it has no node, and its models with their states.
    type Priced<'a> = (Option<f64>, &'a [(&'a str, &'a str)]);

    /// `a` is three times as large as `b`.
    fn snapshot(workers: &[Priced<'_>]) -> Snapshot {
        let stay = |(model, state): &(&str, &str)| Stay { model: (*model).into(), state: (*state).into(), bytes: 0 };
        let worker = |stays: &[_]| WorkerEntry {
            pool: "p".into(),
            devices: 1,
            stays: stays.iter().map(stay).collect(),
            ..Default::default()
        };
        Snapshot {
            always_on: (3, 3.0 * 3600.0),
            catalogue: Catalogue {
                models: ["a", "b"].map(|name| ModelEntry { name: name.into(), ..Default::default() }).into(),
                workers: workers.iter().map(|(_, stays)| worker(stays)).collect(),
            },
            standings: [3, 1].map(|bytes| Standing { predicted_bytes: Some(bytes), ..Default::default() }).into(),
            prices: workers.iter().map(|(price, _)| price.map(|it| it * 3600.0)).collect(),
        }
    }

    #[test]
    fn every_second_of_a_worker_is_charged_once_and_a_repeated_report_not_at_all() {
        let start = Instant::now();
        let (mut ledger, at) = (Ledger::new(start), |second| start + Duration::from_secs(second));
        ledger.observe(
            at(0),
            &snapshot(&[(Some(2.0), &[("a", "serving"), ("b", "serving")]), (None, &[("b", "waiting")])]),
        );
        let counts = Some(Counts { requests: 1, ..Counts::default() });
        let used =
            |key: &str, request_seconds| KeyReport { model: "a".into(), key: key.into(), counts, request_seconds };
        let report = MeterReport { gateway: "g".into(), sequence: 1, keys: vec![used("k", 4.0), used("l", 2.0)] };
        (0..2).for_each(|_| ledger.report(at(8), report.clone()));
        let mut settle = |second, next: &[Priced<'_>], is_last| {
            ledger.observe(at(second), &snapshot(next));
            let line = |(Account { model, key, .. }, it): (_, Amounts)| {
                format!("{model} {key}: {} {} {}", it.requests, it.device_seconds, it.cost)
            };
            ledger.settle(at(second), is_last).into_iter().map(line).collect::<Vec<_>>()
        };
        let first = settle(8, &[(Some(1.0), &[("a", "parked"), ("b", "loading")])], false);
        assert_eq!(first, ["a (idle): 0 1.5 3", "a k: 1 3 6", "a l: 1 1.5 3", "b (idle): 0 2 4"]);
        assert!(settle(9, &[(Some(1.0), &[("a", "parked")])], false).is_empty());
        assert!(settle(10, &[(Some(1.0), &[])], false).is_empty());
        assert_eq!(settle(11, &[], true), ["(none) (idle): 0 1 1", "a (idle): 0 1 1", "b (idle): 0 1 1"]);
        let (always_on_device_seconds, always_on_cost) = (36.0, 36.0);
        let want =
            Savings { seconds: 12.0, device_seconds: 11.0, cost: 19.0, always_on_device_seconds, always_on_cost };
        assert_eq!(ledger.savings(at(12)), want);
    }

    #[test]
    fn an_adapter_pays_for_its_part_of_its_bases_time() {
        let start = Instant::now();
        let (mut ledger, end) = (Ledger::new(start), start + Duration::from_secs(8));
        let mut snapshot = snapshot(&[(Some(1.0), &[("a", "serving")])]);
        snapshot.catalogue.models[1].base = Some("a".into());
        ledger.observe(start, &snapshot);
        let counts = Some(Counts { requests: 1, ..Counts::default() });
        let used =
            |model: &str, request_seconds| KeyReport { model: model.into(), key: "k".into(), counts, request_seconds };
        ledger
            .report(end, MeterReport { gateway: "g".into(), sequence: 1, keys: vec![used("a", 1.0), used("b", 5.0)] });
        let line = |(Account { model, key, pool }, it): (_, Amounts)| {
            format!("{model} {key} {pool}: {} {}", it.requests, it.cost)
        };
        let lines: Vec<_> = ledger.settle(end, true).into_iter().map(line).collect();
        assert_eq!(lines, ["a (idle) p: 0 2", "a k p: 1 1", "b k p: 1 5"]);
    }

    #[test]
    fn a_key_that_is_never_idle_pays_for_nearly_all_although_its_reports_are_out_of_step() {
        let start = Instant::now();
        let (mut ledger, mut paid) = (Ledger::new(start), 0.0);
        ledger.observe(start, &snapshot(&[(Some(1.0), &[("a", "serving")])]));
        for tenth in 1..=600 {
            let now = start + Duration::from_millis(100 * tenth);
            if tenth % 10 == 0 {
                let used = KeyReport { model: "a".into(), key: "k".into(), counts: None, request_seconds: 1.0 };
                ledger.report(now, MeterReport { gateway: "g".into(), sequence: tenth, keys: vec![used] });
            }
            let charged = if tenth % 12 == 0 { ledger.settle(now, false) } else { [].into() };
            paid += charged.iter().filter(|(account, _)| account.key == "k").map(|(_, it)| it.cost).sum::<f64>();
        }
        assert!((58.0..=60.01).contains(&paid), "{paid}");
    }
}
