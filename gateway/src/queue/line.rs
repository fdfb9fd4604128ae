//! Who waits for a model's replicas, who runs where, and whose turn is next.
//!
//! Each key's requests go in order of arrival. Between keys, the higher priority goes first, then the one with fewer
//! requests running, and then the one that was served longer ago.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use rouse_api::keys::Key;
use rouse_api::rpc::Route;
use tokio::time::Instant;

use super::lane::Answer;

/// A request goes to the replica that has its prefix, unless that one has this many more than another.
const AFFINITY_SLACK: usize = 2;
/// For a conversation whose KV is known to be there, it is this many.
const HOME_SLACK: usize = 8;
/// A key is expected back for this long.
const MEMORY: Duration = Duration::from_secs(60);

pub struct Waiter {
    /// What it was tokenized for.
    pub revision: String,
    /// A hash of its tenant and the start of its prompt.
    pub affinity: u64,
    /// The placement that wrote its last turn.
    pub home: Option<u64>,
    /// The placements that it could not reach, or lost. It goes to them only if there is no other.
    pub shunned: Vec<u64>,
    /// The replica, and since when it serves. `None` if the model's files have changed meanwhile.
    pub answer: Answer<Option<(Route, Instant)>>,
}

/// One key's requests, by the numbers of their tickets, which count up.
struct Share {
    key: Arc<Key>,
    waiting: BTreeMap<u64, Waiter>,
    /// The placement that each was sent to. Counting here never lags behind dispatch.
    running: HashMap<u64, u64>,
    last_turn: u64,
    last_seen: Instant,
}

impl Share {
    fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }
}

fn priority(key: &Key) -> i32 {
    key.priority.unwrap_or_default()
}

#[derive(Default)]
pub struct Line {
    /// By the keys' names.
    shares: BTreeMap<String, Share>,
    turns: u64,
}

impl Line {
    pub fn waiting(&self) -> usize {
        self.shares.values().map(|share| share.waiting.len()).sum()
    }

    pub fn running(&self) -> usize {
        self.shares.values().map(|share| share.running.len()).sum()
    }

    pub fn waiting_of(&self, key: &Key) -> usize {
        self.shares.get(&key.name).map_or(0, |share| share.waiting.len())
    }

    /// About how many would go before one more request of this key.
    pub fn ahead_of(&self, key: &Key) -> usize {
        let own = self.waiting_of(key);
        let ahead = |share: &Share| match priority(&share.key).cmp(&priority(key)) {
            std::cmp::Ordering::Greater => share.waiting.len(),
            std::cmp::Ordering::Equal => share.waiting.len().min(own + 1),
            std::cmp::Ordering::Less => 0,
        };
        self.shares.values().map(ahead).sum()
    }

    /// Each key that has waiters, with the number of its first.
    pub fn firsts(&self) -> impl Iterator<Item = (&Key, u64)> {
        self.shares.values().filter_map(|share| Some((&*share.key, *share.waiting.first_key_value()?.0)))
    }

    /// In place of whatever that ticket had.
    pub fn add(&mut self, key: &Arc<Key>, number: u64, waiter: Waiter) {
        let now = Instant::now();
        self.shares.retain(|_, share| !share.is_empty() || now < share.last_seen + MEMORY);
        let share = self.shares.entry(key.name.clone()).or_insert_with(|| Share {
            key: key.clone(),
            waiting: BTreeMap::new(),
            running: HashMap::new(),
            last_turn: 0,
            last_seen: now,
        });
        share.key = key.clone();
        share.running.remove(&number);
        share.waiting.insert(number, waiter);
    }

    pub fn remove(&mut self, key: &Key, number: u64) {
        if let Some(share) = self.shares.get_mut(&key.name) {
            share.waiting.remove(&number);
            share.running.remove(&number);
            share.last_seen = Instant::now();
        }
    }

    pub fn take_waiters(&mut self) -> impl Iterator<Item = Waiter> {
        self.shares.values_mut().flat_map(|share| std::mem::take(&mut share.waiting).into_values())
    }

    /// The waiter whose turn it is, and its replica: none if it is of another revision.
    pub fn next<'a>(&mut self, routes: &'a [Route], revision: &str) -> Option<(Waiter, Option<&'a Route>)> {
        self.firsts().next()?;
        let placements = || self.shares.values().flat_map(|share| share.running.values());
        let used = |route: &Route| placements().filter(|placement| **placement == route.placement).count();
        let loads: Vec<(usize, &Route)> = routes.iter().map(|route| (used(route), route)).collect();
        let (places, is_shared) = (routes.iter().map(|it| it.capacity as usize).sum::<usize>(), self.shares.len() > 1);
        let ready = self.shares.values_mut().filter_map(|share| {
            let (_, first) = share.waiting.first_key_value()?;
            let leaves_room = is_shared && 2 * share.running.len() >= places;
            let route = if first.revision == revision { Some(choose(&loads, leaves_room, first)?) } else { None };
            Some((share, route))
        });
        let (share, route) =
            ready.min_by_key(|(it, _)| (Reverse(priority(&it.key)), it.running.len(), it.last_turn))?;
        let (number, waiter) = share.waiting.pop_first()?;
        share.running.extend(route.map(|route| (number, route.placement)));
        self.turns += 1;
        share.last_turn = self.turns;
        Some((waiter, route))
    }
}

/// The places that a key with half of them leaves for others, who then wait for no request to end.
fn reserve(capacity: u32) -> u32 {
    if capacity < 4 { 0 } else { capacity.div_ceil(16) }
}

/// Each prefix ranks the replicas in its own way, so one that comes or goes moves few prefixes.
fn choose<'a>(loads: &[(usize, &'a Route)], leaves_room: bool, waiter: &Waiter) -> Option<&'a Route> {
    let is_shunned = |(_, route): &(usize, &Route)| waiter.shunned.contains(&route.placement);
    let limit = |route: &Route| route.capacity - if leaves_room { reserve(route.capacity) } else { 0 };
    let usable = loads.iter().filter(|load| !is_shunned(load) || loads.iter().all(is_shunned));
    let open = usable.filter(|(used, route)| *used < limit(route) as usize);
    let least = open.clone().map(|(used, _)| *used).min()?;
    let rank = |route: &&Route| {
        let mut hasher = DefaultHasher::new();
        (waiter.affinity, route.placement).hash(&mut hasher);
        hasher.finish()
    };
    let within = |slack| open.clone().filter(move |(used, _)| *used <= least + slack).map(|(_, route)| *route);
    let home = within(HOME_SLACK).find(|route| Some(route.placement) == waiter.home);
    home.or_else(|| within(AFFINITY_SLACK).max_by_key(rank))
}
