//! Has a model's files read, and tells its machine the outcome.

use rouse_api::ModelName;
use rouse_api::rpc::Access;
use tokio::task::Id;

use super::Driver;
use crate::Definition;
use crate::describe::Described;
use crate::machine::{Event, ModelId};

/// All that it takes to load one version of a model, and to prepare requests for it.
pub struct Version {
    pub described: Described,
    pub access: Access,
}

pub struct Reading {
    name: ModelName,
    unit: usize,
    outcome: Result<Version, String>,
}

impl Driver {
    pub(super) fn start_reading(&mut self, unit: usize, id: ModelId) {
        let (spec, library) = (self.units[unit].machine.models()[id.0].spec.clone(), self.library.clone());
        let Some(tracked) = self.models.get_mut(&spec.name) else { return };
        let Definition { access, problem, pinned, .. } = tracked.definition.clone();
        let source = pinned.map_or_else(|| spec.source.clone(), |pinned| pinned.exact_source);
        let task = self.readers.spawn(async move {
            let name = spec.name.clone();
            let outcome = match problem {
                Some(problem) => Err(problem),
                None => {
                    library.describe(spec, &source, &access).await.map_err(|error| access.redact(error.to_string()))
                }
            };
            Reading { name, unit, outcome: outcome.map(|described| Version { described, access }) }
        });
        tracked.readings.insert(unit, task).inspect(|older| older.abort());
    }

    pub(super) fn take_reading(&mut self, task: Id, Reading { name, unit, outcome }: Reading) {
        let is_latest = |tracked: &&mut super::Tracked| tracked.readings.get(&unit).is_some_and(|it| it.id() == task);
        let Some(tracked) = self.models.get_mut(&name).filter(is_latest) else { return };
        (self.must_scan, self.must_publish) = (true, true);
        let pinned = tracked.definition.pinned.take();
        if let Ok(version) = &outcome {
            tracked.needed_bytes = Some(version.described.plan.total_bytes());
        }
        // The plan may show that it belongs elsewhere, and then this group has nothing to refuse.
        let device_bytes = self.units[unit].group.fleet.device_bytes;
        let unknown_size = self.units[unit].group.stall.clone().filter(|_| device_bytes == 0);
        if tracked.needed_bytes > Some(device_bytes) {
            self.settle_home(&name);
        }
        let tracked = self.tracked(&name);
        let Some(seat) = tracked.seats().find(|seat| seat.unit == unit) else { return };

        let outcome = outcome.and_then(|mut version| {
            let Described { plan, revision, description, .. } = &mut version.described;
            let allowance = plan.fit(&revision.id, device_bytes);
            let allowance = allowance.map_err(|error| unknown_size.unwrap_or_else(|| error.to_string()))?;
            let (context, full) = (allowance.max_context, plan.context());
            if context < full && !tracked.versions.contains_key(&allowance.version) {
                tracing::warn!(model = %name, "memory limits the context to {context} of {full} tokens; raise --memory for more");
            }
            description.max_context = context;
            tracked.versions.insert(allowance.version, version);
            Ok(allowance)
        });
        match (outcome, pinned) {
            // What an earlier pool served is gone, so the spec is all that there is.
            (Err(_), Some(_)) => {
                self.define(&name);
                self.tell(unit, Event::Retry(seat.id));
            }
            (outcome, pinned) => {
                self.tell(unit, Event::Described(seat.id, outcome));
                pinned.into_iter().for_each(|_| self.define(&name));
            }
        }
    }
}
