//! Has a model's files read, and tells its machine the outcome.

use rouse_api::rpc::Access;
use rouse_api::{ModelName, ModelSpec};
use rouse_checkpoint::Error;
use tokio::task::Id;

use super::{Driver, Read};
use crate::describe::{Assets, Described};
use crate::machine::{Event, ModelId};
use crate::needs::Needs;
use crate::{Definition, Pinned};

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

impl Version {
    pub fn pinned(&self, group: &str) -> Pinned {
        let Described { spec, recipe, .. } = &self.described;
        let ModelSpec { source, max_context, max_batch, quantization, draft_source, vllm, .. } = spec.clone();
        let (group, exact_source) = (group.to_owned(), recipe.revision.source.clone());
        let exact_draft_source = recipe.draft.as_ref().map(|draft| draft.source.clone());
        Pinned {
            group,
            source,
            max_context,
            max_batch,
            quantization,
            draft_source,
            vllm,
            exact_source,
            exact_draft_source,
        }
    }
}

impl Pinned {
    fn is_of(&self, spec: &ModelSpec) -> bool {
        (&self.source, &self.draft_source) == (&spec.source, &spec.draft_source)
    }

    fn spec(&self, latest: &ModelSpec) -> ModelSpec {
        ModelSpec {
            source: self.source.clone(),
            max_context: self.max_context,
            max_batch: self.max_batch,
            quantization: self.quantization,
            draft_source: self.draft_source.clone(),
            vllm: self.vllm.clone(),
            ..latest.clone()
        }
    }
}

/// The pinned version if that can be had and fits, and else the spec's.
async fn read(
    assets: &Assets,
    spec: ModelSpec,
    pinned: Option<Pinned>,
    access: &Access,
    fits: impl Fn(&Needs) -> bool,
) -> Result<Described, Error> {
    if let Some(pinned) = pinned {
        let draft = pinned.exact_draft_source.as_deref();
        match assets.describe(pinned.spec(&spec), &pinned.exact_source, draft, access).await {
            Ok(described) if fits(&described.needs) => return Ok(described),
            // A passing fault is no reason to follow a branch that has moved.
            Err(error) if error.may_pass() && pinned.is_of(&spec) => return Err(error),
            _ => {}
        }
    }
    assets.describe(spec.clone(), &spec.source, spec.draft_source.as_deref(), access).await
}

impl Driver {
    pub(super) fn start_reading(&mut self, unit: usize, id: ModelId) {
        let (model, group) = (&self.units[unit].machine.models()[id.0], self.units[unit].group.clone());
        let (spec, assets) = (model.spec.clone(), self.assets.clone());
        let Some(tracked) = self.models.get_mut(&spec.name) else { return };
        let Definition { access, problem, .. } = tracked.definition.clone();
        // If the spec's own files have failed to load, its branch may have been mended since.
        let is_of_use = |it: &Pinned| model.allowance.is_none() && !(model.has_failed_to_load && it.is_of(&spec));
        let pinned = tracked.pinned.clone().filter(is_of_use);
        // vLLM's settings go with the image and the GPUs that they were for.
        let pinned = pinned.filter(|it| it.group == group.name || it.vllm.is_none() && group.vllm_gpus.is_none());
        let task = self.readers.spawn(async move {
            let (name, fits) = (spec.name.clone(), |needs: &Needs| group.fits(Some(needs)));
            let outcome = match problem {
                Some(problem) => Err(problem),
                None => read(&assets, spec, pinned, &access, fits).await.map_err(|it| access.redact(it.to_string())),
            };
            let outcome = outcome.map(|described| Version { described, access });
            Read::Model(Box::new(Reading { name, unit, outcome }))
        });
        tracked.readings.insert(unit, task).inspect(|older| older.abort());
    }

    pub(super) fn take_reading(&mut self, task: Id, Reading { name, unit, outcome }: Reading) {
        let is_latest = |tracked: &&mut super::Tracked| tracked.readings.get(&unit).is_some_and(|it| it.id() == task);
        let Some(tracked) = self.models.get_mut(&name).filter(is_latest) else { return };
        tracked.readings.remove(&unit);
        (self.must_scan, self.must_publish) = (true, true);
        let is_former = outcome.as_ref().is_ok_and(|it| !it.described.spec.loads_as(&tracked.definition.spec));
        if let Some(version) = outcome.as_ref().ok().filter(|_| !is_former || tracked.needs.is_none()) {
            tracked.needs = Some(version.described.needs.clone());
        }
        // The plan may show that it belongs elsewhere, and then this group has nothing to refuse.
        let group = self.units[unit].group.clone();
        let unknown_size = group.stall.clone().filter(|_| group.fleet.device_bytes == 0);
        if !group.fits(tracked.needs.as_ref()) {
            self.settle_home(&name);
        }
        let tracked = self.tracked(&name);
        let Some(seat) = tracked.seats().find(|seat| seat.unit == unit) else { return };

        let outcome = outcome.and_then(|mut version| {
            let Described { needs, recipe, description, .. } = &mut version.described;
            let allowance = needs.grant(&group, recipe);
            let allowance = allowance.map_err(|error| unknown_size.unwrap_or_else(|| error.to_string()))?;
            let (context, full) = (allowance.max_context, needs.context(&group));
            if context < full && !tracked.versions.contains_key(&allowance.version) {
                tracing::warn!(model = %name, "memory limits the context to {context} of {full} tokens; raise --memory for more");
            }
            (description.max_context, description.predicted_bytes) = (context, needs.bytes(&group));
            tracked.versions.insert(allowance.version, version);
            Ok(allowance)
        });
        self.tell(unit, Event::Described(seat.id, outcome));
        if is_former {
            self.tell(unit, Event::Update(seat.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_pin_leads_to_the_same_draft_model_and_weights_whatever_the_spec_says_now() {
        let (assets, access) = (Assets::new(), Access::default());
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/granite");
        let spec = ModelSpec {
            source: folder.into(),
            draft_source: Some("/has/moved".into()),
            quantization: rouse_api::rpc::Quantization::Int8,
            ..ModelSpec::default()
        };
        let described = assets.describe(spec.clone(), folder, Some(folder), &access).await.unwrap();
        assert_eq!(described.description.revision, format!("{}-int8", described.recipe.revision.id));
        let (want, pinned) = (described.recipe.id(), Version { described, access: access.clone() }.pinned(""));
        assert_eq!(read(&assets, spec.clone(), Some(pinned), &access, |_| true).await.unwrap().recipe.id(), want);
        assert!(matches!(read(&assets, spec, None, &access, |_| true).await, Err(Error::Draft(_))));
    }
}
