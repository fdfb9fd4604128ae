//! What API keys have used at each gateway, which the pool only passes on.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rouse_api::rpc::KeyUses;

/// A gateway that has said nothing for this long has gone.
const LIFETIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Tallies(Mutex<HashMap<String, (Instant, KeyUses)>>);

impl Tallies {
    /// Takes one gateway's, and gives the sum of the others'.
    pub fn exchange(&self, own: KeyUses, now: Instant) -> KeyUses {
        let (mut all, mut others) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), KeyUses::default());
        all.retain(|gateway, (heard, _)| *gateway != own.gateway && now < *heard + LIFETIME);
        for (key, part) in all.values().flat_map(|(_, uses)| &uses.keys) {
            let sum = others.keys.entry(key.clone()).or_default();
            sum.requests += part.requests;
            sum.tokens += part.tokens;
            sum.concurrency += part.concurrency;
        }
        all.insert(own.gateway.clone(), (now, own));
        others
    }
}

#[cfg(test)]
mod tests {
    use rouse_api::rpc::KeyUse;

    use super::*;

    #[test]
    fn a_gateway_hears_the_latest_of_the_others_that_are_still_there() {
        let (tallies, start) = (Tallies::default(), Instant::now());
        for (second, gateway, own, want) in
            [(0, "a", 1, 0), (1, "b", 2, 1), (2, "a", 4, 2), (3, "c", 8, 6), (6, "c", 8, 4)]
        {
            let keys = [("k".to_owned(), KeyUse { concurrency: own, ..KeyUse::default() })].into();
            let others =
                tallies.exchange(KeyUses { gateway: gateway.into(), keys }, start + Duration::from_secs(second));
            assert_eq!(others.keys.get("k").map_or(0, |it| it.concurrency), want, "at {second} s");
        }
    }
}
