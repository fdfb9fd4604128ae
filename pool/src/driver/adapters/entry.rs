//! An adapter as gateways and users see it: its base's entry, under its own name and terms.

use std::collections::BTreeSet;

use rouse_api::rpc::{Description, ModelEntry, Route, Tier};
use rouse_checkpoint::Adapter;

use super::{Adapted, Fit};
use crate::driver::Driver;
use crate::{Pinned, Standing};

impl Fit {
    fn describe(&self, base: &Description) -> Description {
        let (files, mut own) = (&self.files, base.clone());
        own.revision = Description::adapted_revision(&base.revision, &files.revision.id);
        own.max_context = files.spec.max_context.map_or(self.max_context, |it| it.get().min(self.max_context));
        own.predicted_bytes = self.device_bytes;
        if let Some((hash, _)) = &files.template {
            (own.chat_template, own.tool_template) = (Some(hash.clone()), None);
        }
        own.tool_format = files.tool_format.map_or(own.tool_format, |format| format.name());
        own
    }

    fn pinned(&self, group: &str) -> Pinned {
        let spec = &self.files.spec;
        Pinned {
            group: group.to_owned(),
            source: spec.source.clone(),
            max_context: spec.max_context,
            max_batch: spec.max_batch,
            quantization: Default::default(),
            draft_source: None,
            vllm: None,
            exact_source: self.files.revision.source.clone(),
            exact_draft_source: None,
        }
    }
}

impl Driver {
    /// `models` and `standings` are those of the whole models, in the order of their names.
    pub(in crate::driver) fn adapter_entries(
        &self,
        models: &[ModelEntry],
        standings: &[Standing],
    ) -> Vec<(ModelEntry, Standing)> {
        let nothing = (ModelEntry::default(), Standing::default());
        let one = |adapted: &Adapted| {
            let name = self.base_of(adapted).ok().map(|base| base.definition.spec.name.as_str());
            let found = name.and_then(|name| models.binary_search_by(|it| it.name.as_str().cmp(name)).ok());
            let (base, standing) = found.map_or((&nothing.0, &nothing.1), |index| (&models[index], &standings[index]));
            let own = Standing {
                stamp: adapted.definition.stamp.clone(),
                pinned: adapted.fit.as_ref().map(|it| it.pinned(&standing.pool)).or(adapted.definition.pinned.clone()),
                predicted_bytes: adapted.fit.as_ref().map(|it| it.device_bytes),
                is_updating: adapted.reading.is_some(),
                ..standing.clone()
            };
            (self.adapter_entry(adapted, base), own)
        };
        self.adapters.values().map(one).collect()
    }

    fn adapter_entry(&self, adapted: &Adapted, base: &ModelEntry) -> ModelEntry {
        let (spec, fit) = (&adapted.definition.spec, adapted.fit.as_ref());
        let (handling, warning) = self.handling(spec);
        let is_held =
            fit.is_some_and(|fit| self.workers.values().any(|it| it.adapters.contains(&fit.files.revision.id)));
        let own_tier = if is_held {
            Tier::Serving
        } else if adapted.is_cached {
            Tier::Cached
        } else {
            Tier::Remote
        };
        let routes = base.routes.iter().filter(|_| fit.is_some());
        ModelEntry {
            name: spec.name.to_string(),
            base: (!base.name.is_empty()).then(|| base.name.clone()),
            aliases: spec.aliases.clone(),
            tier: own_tier.min(base.tier()).into(),
            max_wait_ms: rouse_api::milliseconds(spec.scaling.max_wait),
            description: fit.zip(base.description.as_ref()).map(|(fit, base)| fit.describe(base)),
            routes: routes.map(|route| Route { usage: None, ..route.clone() }).collect(),
            failures: adapted.failures,
            failure: adapted.failure.clone().filter(|_| fit.is_none()),
            update_failure: adapted.failure.clone().filter(|_| fit.is_some()),
            load_failures: adapted.load_failures,
            backoff_seconds: super::PAUSE.as_secs_f32(),
            wake_seconds: base.wake_seconds,
            rates: base.rates,
            lacks_room: base.lacks_room,
            stall: base.stall.clone(),
            speculates: spec.speculates,
            max_prefill_chunk: spec.max_prefill_chunk.map(Into::into).or(base.max_prefill_chunk),
            min_replicas: 0,
            handling: Some(handling),
            warning,
        }
    }

    /// `ids` are those of all entries of a cache on this machine.
    pub(in crate::driver) fn note_cached_adapters(&mut self, ids: &BTreeSet<String>) {
        let is_cached = |adapted: &Adapted| {
            let (files, base) = (&adapted.fit.as_ref()?.files, self.version_of(self.base_of(adapted).ok()?)?);
            Some(ids.contains(&Adapter::cache_id(&files.revision, &base.described.recipe.revision)))
        };
        let found: Vec<bool> = self.adapters.values().map(|it| is_cached(it) == Some(true)).collect();
        for (adapted, is_cached) in self.adapters.values_mut().zip(found) {
            self.must_publish |= std::mem::replace(&mut adapted.is_cached, is_cached) != is_cached;
        }
    }
}
