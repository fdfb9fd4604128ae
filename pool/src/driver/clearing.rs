//! Room for a worker that no node takes, because the other groups of its pool hold the devices.
//!
//! One node at a time is cleared, of the workers that are cheapest to lose. What else holds devices there is not known.
//! So if the worker still waits once they have gone, more follow, and then another node is tried.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Driver, WorkerKey};
use crate::machine::{Condition, Event, Retirement, Worker};
use crate::{Clearing, Group};

/// How often it looks while a worker waits, since others become ready to go as time passes.
const PERIOD: Duration = Duration::from_millis(250);
/// Kubernetes tries a pod again within ten seconds.
const SCHEDULING: Duration = Duration::from_secs(15);
/// A node that was cleared in vain is left alone for this long.
const RESPITE: Duration = Duration::from_secs(300);
/// And after this many, so are all, since the worker is then likely to lack something else.
const MAX_IN_VAIN: usize = 2;

struct Attempt {
    waiter: WorkerKey,
    priority: i32,
    node: String,
    leaving: BTreeSet<WorkerKey>,
    /// When the last of those was seen.
    seen_at: Instant,
}

#[derive(Default)]
pub struct Clearer {
    attempt: Option<Attempt>,
    /// By group and node.
    in_vain: Vec<(usize, String, Instant)>,
    pub due: Option<Instant>,
}

impl Clearer {
    /// The group's word on a worker, unless its device is wanted.
    pub fn condition(&self, group: &Group, key @ (_, id): WorkerKey) -> Condition {
        let mut condition = group.conditions.get(&id.number).copied().unwrap_or_default();
        if self.attempt.as_ref().is_some_and(|it| it.leaving.contains(&key)) {
            condition.retirement =
                condition.retirement.filter(|it| *it == Retirement::AtOnce).or(Some(Retirement::Displaced));
        }
        condition
    }
}

/// The cheapest that free `missing` places, and their cost. Each is a worker, its places, and its cost.
fn cheapest<T>(mut all: Vec<(T, usize, f64)>, missing: usize) -> Option<(Vec<T>, f64)> {
    all.sort_by(|a, b| (a.2 / a.1 as f64).total_cmp(&(b.2 / b.1 as f64)));
    let (mut freed, mut chosen) = (0, Vec::new());
    for worker in all {
        if freed < missing {
            freed += worker.1;
            chosen.push(worker);
        }
    }
    // A large one that came last may make the small ones before it needless.
    chosen.retain(|(_, places, _)| {
        let is_needed = freed - places < missing;
        freed -= if is_needed { 0 } else { *places };
        is_needed
    });
    let cost = chosen.iter().map(|it| it.2).sum();
    (freed >= missing).then(|| (chosen.into_iter().map(|it| it.0).collect(), cost))
}

impl Driver {
    fn waits(&self, key @ (unit, id): WorkerKey) -> bool {
        self.workers.contains_key(&key) && self.units[unit].group.unplaced.contains(&id.number)
    }

    /// The workers that wait for places on behalf of a model that has nowhere else to go, the most urgent first.
    fn waiters(&self) -> Vec<(WorkerKey, i32)> {
        let units = self.units.iter().enumerate().filter(|(_, it)| !it.group.unplaced.is_empty());
        let waiters = units.filter_map(|(unit, it)| {
            let priority = it.machine.homeless().iter().map(|id| it.machine.models()[id.0].spec.priority).max()?;
            Some((it.machine.workers().map(|worker| (unit, worker.id)).find(|key| self.waits(*key))?, priority))
        });
        let mut waiters: Vec<_> = waiters.collect();
        waiters.sort_by_key(|(_, priority)| std::cmp::Reverse(*priority));
        waiters
    }

    /// Who must leave a node, and at what cost.
    fn to_clear(&self, waiter: usize, priority: i32, node: &str) -> Option<(Vec<WorkerKey>, f64)> {
        let own = &self.units[waiter].group;
        let (mut free, mut candidates) = (*own.nodes.get(node).filter(|places| **places >= own.places)?, Vec::new());
        for (unit, it) in self.units.iter().enumerate().filter(|(_, it)| it.group.pool == own.pool) {
            let is_here = |worker: &Worker| it.group.hosts.get(&worker.id.number).is_some_and(|host| host == node);
            for worker in it.machine.workers().filter(|worker| is_here(worker)) {
                free = free.saturating_sub(it.group.places);
                let cost = it.machine.cost_of_ending(worker, priority, is_here).filter(|_| unit != waiter);
                candidates.extend(cost.map(|cost| ((unit, worker.id), it.group.places, cost)));
            }
        }
        cheapest(candidates, own.places.saturating_sub(free).max(1))
    }

    pub(super) fn make_room(&mut self) {
        let (now, waiters) = (Instant::now(), self.waiters());
        let before = self.clearer.attempt.as_ref().map(|it| it.leaving.clone()).unwrap_or_default();
        self.clearer.in_vain.retain(|(.., until)| *until > now);
        let mut attempt = self.clearer.attempt.take().filter(|it| self.waits(it.waiter));
        if let Some(it) = &mut attempt {
            if it.leaving.iter().any(|key| self.workers.contains_key(key)) {
                it.seen_at = now;
            } else if now > it.seen_at + SCHEDULING {
                match self.to_clear(it.waiter.0, it.priority, &it.node) {
                    Some((more, _)) => it.leaving.extend(more),
                    None => self.clearer.in_vain.extend(attempt.take().map(|it| (it.waiter.0, it.node, now + RESPITE))),
                }
            }
        }
        let begin = |&(waiter @ (unit, _), priority): &(WorkerKey, i32)| {
            let tried: Vec<&String> = self.clearer.in_vain.iter().filter(|it| it.0 == unit).map(|it| &it.1).collect();
            let is_open = |node: &&String| tried.len() < MAX_IN_VAIN && !tried.contains(node);
            let nodes = self.units[unit].group.nodes.keys().filter(is_open);
            let offers = nodes.filter_map(|node| Some((node, self.to_clear(unit, priority, node)?)));
            let (node, (leaving, _)) =
                offers.min_by(|a, b| a.1.1.total_cmp(&b.1.1).then(a.1.0.len().cmp(&b.1.0.len())))?;
            tracing::info!(
                node,
                workers = leaving.len(),
                "making room for a worker of `{}`",
                self.units[unit].group.name
            );
            Some(Attempt { waiter, priority, node: node.clone(), leaving: leaving.into_iter().collect(), seen_at: now })
        };
        let attempt = attempt.or_else(|| waiters.iter().find_map(begin));

        let clearing = attempt.as_ref().map(|Attempt { waiter: (unit, id), node, .. }| {
            let Group { pool, name, .. } = &self.units[*unit].group;
            Clearing { pool: pool.clone(), node: node.clone(), group: name.clone(), number: id.number }
        });
        self.pool.clearing.send_if_modified(|old| std::mem::replace(old, clearing) != *old);
        let after = attempt.as_ref().map(|it| it.leaving.clone()).unwrap_or_default();
        self.clearer.due = (attempt.is_some() || !waiters.is_empty()).then_some(now + PERIOD);
        self.clearer.attempt = attempt;
        let changed: Vec<WorkerKey> = before.symmetric_difference(&after).copied().collect();
        for keys in changed.chunk_by(|a, b| a.0 == b.0) {
            let (unit, group) = (keys[0].0, &self.units[keys[0].0].group);
            let conditions = keys.iter().map(|key| (key.1, self.clearer.condition(group, *key)));
            self.tell(unit, Event::Conditions(conditions.collect()));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_cheapest_workers_go_and_no_more_than_are_needed() {
        let all = vec![("dear", 1, 9.0), ("idle", 1, 0.0), ("large", 4, 8.0), ("quiet", 1, 1.0)];
        for (missing, want) in [(1, "idle"), (2, "idle quiet"), (4, "large"), (6, "idle quiet large"), (8, "")] {
            assert_eq!(super::cheapest(all.clone(), missing).unwrap_or_default().0.join(" "), want);
        }
    }
}
