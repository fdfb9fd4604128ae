//! The latest wakes that this gateway has seen.

use std::collections::VecDeque;

use jiff::Timestamp;
use rouse_api::rpc::{ModelEntry, Route, Wake};

/// Beyond it, the oldest are forgotten.
const MAX_WAKES: usize = 20;

#[derive(Clone)]
pub struct Woken {
    pub model: String,
    pub at: Timestamp,
    pub wake: Wake,
    placement: u64,
}

/// The newest first.
#[derive(Clone, Default)]
pub struct Wakes(pub VecDeque<Woken>);

impl Wakes {
    pub(super) fn note(&mut self, before: &ModelEntry, now: &ModelEntry) {
        let is_new =
            |route: &&Route| now.base.is_none() && before.routes.iter().all(|it| it.placement != route.placement);
        for route in now.routes.iter().filter(is_new) {
            let (placement, wake) = (route.placement, route.wake.unwrap_or_default());
            // A park that was called off brings a route back with the wake that it had.
            if self.0.iter().all(|it| (it.placement, it.wake) != (placement, wake)) {
                self.0.push_front(Woken { model: now.name.clone(), at: Timestamp::now(), wake, placement });
                self.0.truncate(MAX_WAKES);
            }
        }
    }
}
