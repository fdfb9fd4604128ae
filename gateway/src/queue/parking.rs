//! The wish to park a model is part of its demand, for as long as somebody waits for that. So it cannot overtake a
//! request, and the pool keeps nothing of it.

use std::time::Duration;

use hyper::StatusCode;
use rouse_api::rpc::{ModelEntry, Tier};

use super::{Inner, Queues};
use crate::error::ApiError;

/// For a moment at which the model has no request. Beyond it: 409.
const PATIENCE: Duration = Duration::from_secs(30);

struct Wish<'a> {
    queues: &'a Queues,
    model: &'a str,
}

impl Wish<'_> {
    fn count(&self, change: i32) {
        if let Some(lane) = self.queues.lock().lanes.get_mut(self.model) {
            (lane.parkers, lane.was_asked) = (lane.parkers.saturating_add_signed(change), true);
        }
        self.queues.demand_changed.send_replace(());
    }
}

impl Drop for Wish<'_> {
    fn drop(&mut self) {
        self.count(-1);
    }
}

impl Inner {
    /// The model's tier, once no device holds it or is about to.
    fn at_rest(&self, model: &str) -> Option<Tier> {
        let tier = self.lanes.get(model).map_or(Tier::Remote, |lane| lane.entry.tier());
        let mut stays = self.workers.iter().flat_map(|worker| &worker.stays).filter(|stay| stay.model == model);
        (tier < Tier::Serving && stays.all(|stay| ["parked", "staging"].contains(&stay.state.as_str()))).then_some(tier)
    }
}

impl Queues {
    /// Gives the tier that it has come to, which is a farther one if host memory has no room for it.
    pub async fn park(&self, model: &ModelEntry) -> Result<Tier, ApiError> {
        let name = &model.name;
        let refusal = |cause: &str| ApiError::new(StatusCode::CONFLICT, "cannot_park", format!("`{name}` {cause}"));
        if let Some(base) = &model.base {
            return Err(refusal(&format!("is an adapter, and parks with its base; park `{base}`")));
        }
        if model.min_replicas > 0 {
            return Err(refusal("is kept serving by its `minReplicas`; set that to 0"));
        }
        let (wish, mut changes) = (Wish { queues: self, model: name }, self.catalogue_changes());
        wish.count(1);
        let parked = async {
            loop {
                if let Some(tier) = self.lock().at_rest(name) {
                    return tier;
                }
                changes.changed().await.ok();
            }
        };
        let busy = |_| refusal(&format!("is still in use after {PATIENCE:?}; try again once its requests have ended"));
        tokio::time::timeout(PATIENCE, parked).await.map_err(busy)
    }
}
