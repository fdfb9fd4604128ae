//! Models that are adapters of another. No machine knows of them: their requests count as their base's, and each order for
//! the base tells its worker which ones it may load.

mod entry;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_api::ModelName;
use rouse_api::rpc::{AdapterOrder, Demand, WorkerState};
use rouse_checkpoint::Error;
use tokio::task::{AbortHandle, Id};

use super::reading::Version;
use super::{Driver, Read, Tracked, WorkerKey};
use crate::Definition;
use crate::describe::DescribedAdapter;
use crate::machine::Event;
use crate::needs::Needs;

/// After a failure, between two readings.
const PAUSE: Duration = Duration::from_secs(1);

pub type Reading = (ModelName, Result<Arc<DescribedAdapter>, String>);

/// The files that are served, and what they take beside the base.
struct Fit {
    files: Arc<DescribedAdapter>,
    device_bytes: u64,
    max_context: u32,
}

/// What an adapter was last judged by: its base's version and the size of its device, if those are known, or else why it
/// has no base.
type Grounds = Result<Option<(u64, u64)>, String>;

#[derive(Default)]
pub struct Adapted {
    pub definition: Definition,
    reading: Option<AbortHandle>,
    /// What the last reading gave, and when.
    latest: Option<(Result<Arc<DescribedAdapter>, String>, Instant)>,
    /// The last files that fitted. They are served for as long as newer ones do not.
    proven: Option<Arc<DescribedAdapter>>,
    grounds: Option<Grounds>,
    fit: Option<Fit>,
    /// Why it is not served, or if it has a fit, why not as its spec says.
    failure: Option<String>,
    /// Rises each time that its waiters are to be failed.
    failures: u64,
    load_failures: u64,
    is_cached: bool,
}

impl Drop for Adapted {
    fn drop(&mut self) {
        self.reading.iter().for_each(AbortHandle::abort);
    }
}

impl Adapted {
    fn order_for(&self, base: &ModelName) -> Option<AdapterOrder> {
        let files = &self.fit.as_ref().filter(|_| self.definition.spec.base.as_ref() == Some(base))?.files;
        Some(AdapterOrder { revision: Some(files.revision.clone()), access: Some(files.access.clone()) })
    }

    fn has_id(&self, id: &str) -> bool {
        self.fit.as_ref().is_some_and(|fit| fit.files.revision.id == id)
    }

    /// Where its files were last found, unless the spec has moved on.
    fn pinned_source(&self) -> Option<String> {
        let own = self.proven.as_ref().map(|it| (&it.spec.source, &it.revision.source));
        let pinned = own.or(self.definition.pinned.as_ref().map(|it| (&it.source, &it.exact_source)));
        pinned.filter(|(source, _)| **source == self.definition.spec.source).map(|(_, exact)| exact.clone())
    }
}

impl Driver {
    pub(super) fn define_adapters(&mut self, definitions: Vec<Definition>) {
        let mut before = std::mem::take(&mut self.adapters);
        for definition in definitions {
            let name = definition.spec.name.clone();
            // A name that passes to another namespace takes nothing along.
            let known = before.remove(&name).filter(|it| it.definition.spec.namespace == definition.spec.namespace);
            let adapted = self.adapters.entry(name.clone()).or_insert(known.unwrap_or_default());
            let (old, new) = (std::mem::replace(&mut adapted.definition, definition), &adapted.definition);
            if (&old.spec, &old.access, &old.problem) != (&new.spec, &new.access, &new.problem) {
                adapted.grounds = None;
                let pinned = adapted.pinned_source();
                self.read_adapter(&name, pinned, false);
            }
        }
        before.values().for_each(|removed| self.reorder(removed.definition.spec.base.as_ref()));
    }

    /// If it `follows_failure`, it waits out the pause first.
    fn read_adapter(&mut self, name: &ModelName, pinned: Option<String>, follows_failure: bool) {
        let (Some(adapted), assets) = (self.adapters.get_mut(name), self.assets.clone()) else { return };
        let Definition { spec, access, problem, .. } = adapted.definition.clone();
        let start =
            adapted.latest.as_ref().filter(|_| follows_failure).map_or_else(Instant::now, |(_, at)| *at + PAUSE);
        let task = self.readers.spawn(async move {
            tokio::time::sleep_until(start.into()).await;
            if let Some(problem) = problem {
                return Read::Adapter((spec.name, Err(problem)));
            }
            let mut outcome = assets.describe_adapter(&spec, pinned.as_ref().unwrap_or(&spec.source), &access).await;
            // A passing fault is no reason to follow a branch that has moved.
            if pinned.is_some_and(|it| it != spec.source) && outcome.as_ref().is_err_and(|error| !error.may_pass()) {
                outcome = assets.describe_adapter(&spec, &spec.source, &access).await;
            }
            Read::Adapter((spec.name, outcome.map(Arc::new).map_err(|error| access.redact(error.to_string()))))
        });
        adapted.reading.replace(task).inspect(|older| older.abort());
    }

    pub(super) fn take_adapter_reading(&mut self, task: Id, (name, outcome): Reading) {
        let is_latest = |it: &&mut Adapted| it.reading.as_ref().is_some_and(|it| it.id() == task);
        let Some(adapted) = self.adapters.get_mut(&name).filter(is_latest) else { return };
        (adapted.reading, adapted.latest, adapted.grounds) = (None, Some((outcome, Instant::now())), None);
        self.must_publish = true;
    }

    /// Whoever asks for one that has failed has it read again, which finds files that have been mended.
    pub(super) fn note_adapter_demand(&mut self, demand: &Demand) {
        for asked in demand.models.iter().filter(|it| it.describing > 0) {
            let has_failed =
                |it: &&Adapted| it.failure.is_some() && it.reading.is_none() && it.failures == asked.failures_seen;
            if let Some(adapted) = self.adapters.get(asked.model.as_str()).filter(has_failed) {
                let pinned = adapted.pinned_source().filter(|_| adapted.proven.is_none());
                self.read_adapter(&adapted.definition.spec.name.clone(), pinned, true);
            }
        }
    }

    /// So does a worker that could not load one, since its files may have changed.
    pub(super) fn note_adapters(&mut self, key: WorkerKey, state: &WorkerState) {
        let Some(worker) = self.workers.get_mut(&key) else { return };
        let held = state.residents.iter().flat_map(|it| &it.adapters).cloned().collect();
        let failures = state.residents.iter().flat_map(|it| it.adapter_failures.clone()).collect();
        if (&held, &failures) == (&worker.adapters, &worker.adapter_failures) {
            return;
        }
        let before = std::mem::replace(&mut worker.adapter_failures, failures);
        (worker.adapters, self.must_publish, self.must_scan) = (held, true, true);
        let mut doubted = Vec::new();
        for (name, adapted) in &mut self.adapters {
            // Of a disk on another machine, no more is known.
            adapted.is_cached |= worker.adapters.iter().any(|id| adapted.has_id(id));
            if worker.adapter_failures.difference(&before).any(|(id, _)| adapted.has_id(id))
                && adapted.reading.is_none()
            {
                doubted.push(name.clone());
            }
        }
        doubted.iter().for_each(|name| self.read_adapter(name, None, true));
    }

    pub(super) fn adapter_orders(&self, base: &ModelName) -> Vec<AdapterOrder> {
        self.adapters.values().filter_map(|it| it.order_for(base)).collect()
    }

    fn reorder(&mut self, base: Option<&ModelName>) {
        let seats = base.and_then(|base| self.models.get(base)).map(Tracked::seats);
        seats.into_iter().flatten().for_each(|seat| self.tell(seat.unit, Event::Reorder(seat.id)));
    }

    fn base_of(&self, adapted: &Adapted) -> Result<&Tracked, String> {
        let spec = &adapted.definition.spec;
        let name = spec.base.as_ref().expect("an adapter has a base");
        let base = self.models.get(name).filter(|base| base.definition.spec.namespace == spec.namespace);
        match base {
            None => Err(format!("its namespace has no `{name}` that is a whole model; define that, or change `base`")),
            Some(base) if !spec.may_use(&base.definition.spec) => {
                Err(format!("its base `{name}` may be served outside its regions; give that the same `regions`"))
            }
            Some(base) => Ok(base),
        }
    }

    fn version_of<'a>(&self, base: &'a Tracked) -> Option<&'a Version> {
        base.version(self.model_at(base.home).allowance)
    }

    fn grounds(&self, adapted: &Adapted) -> Grounds {
        let base = self.base_of(adapted)?;
        let (model, size) = (self.model_at(base.home), self.units[base.home.unit].group.fleet.device_bytes);
        match (model.allowance.filter(|_| self.version_of(base).is_some()), &model.failure) {
            (None, Some(cause)) => Err(format!("its base cannot be served: {cause}")),
            (allowance, _) => Ok(allowance.map(|it| (it.version, size))),
        }
    }

    fn fit(&self, adapted: &Adapted, files: &Arc<DescribedAdapter>) -> Result<Fit, String> {
        let base = self.base_of(adapted)?;
        let (described, group) =
            (&self.version_of(base).ok_or("its base is being read")?.described, &self.units[base.home.unit].group);
        let (Needs::Native(plans), Some(config)) = (&described.needs, &described.config) else {
            return Err("its base has `engine: vllm`, which takes no adapter; merge the two, and serve that".into());
        };
        let device_bytes = files.adapter.fit(config).map_err(|it| it.to_string())?.device_bytes(group.device);
        let (plan, available) = (plans.on(group.device), group.fleet.device_bytes);
        let needed = plan.total_bytes() + device_bytes;
        if needed > available {
            return Err(Error::AdapterDoesNotFit { needed, available }.to_string());
        }
        let room = plan.room_tokens(available - device_bytes).try_into().unwrap_or(u32::MAX);
        Ok(Fit { files: files.clone(), device_bytes, max_context: described.description.max_context.min(room) })
    }

    /// What is served, and why not the latest.
    fn judge(&self, adapted: &Adapted, grounds: &Grounds) -> (Option<Fit>, Option<String>) {
        let latest = match (grounds, &adapted.latest) {
            (Err(cause), _) => return (None, Some(adapted.definition.problem.as_ref().unwrap_or(cause).clone())),
            (Ok(None), _) | (_, None) => return (None, None),
            (Ok(Some(_)), Some((latest, _))) => latest.clone().and_then(|files| self.fit(adapted, &files)),
        };
        match latest {
            Ok(fit) => (Some(fit), None),
            Err(cause) => (adapted.proven.as_ref().and_then(|files| self.fit(adapted, files).ok()), Some(cause)),
        }
    }

    /// Judges anew each adapter whose files or base have changed.
    pub(super) fn settle_adapters(&mut self) {
        let changed = self.adapters.iter().filter_map(|(name, adapted)| {
            let grounds = Some(self.grounds(adapted)).filter(|it| adapted.grounds.as_ref() != Some(it))?;
            Some((name.clone(), self.judge(adapted, &grounds), grounds))
        });
        let mut bases = std::collections::BTreeSet::new();
        for (name, (fit, failure), grounds) in changed.collect::<Vec<_>>() {
            let adapted = self.adapters.get_mut(&name).expect("it was just looked at");
            // While it is read, a failure is of an earlier spec.
            let counts = u64::from(failure.is_some() && adapted.reading.is_none());
            adapted.load_failures += counts;
            adapted.failures += if fit.is_none() { counts } else { 0 };
            adapted.is_cached &= fit.as_ref().is_some_and(|it| adapted.has_id(&it.files.revision.id));
            adapted.proven = fit.as_ref().map(|it| it.files.clone()).or(adapted.proven.take());
            (adapted.fit, adapted.failure, adapted.grounds) = (fit, failure, Some(grounds));
            bases.extend(adapted.definition.spec.base.clone());
            self.must_scan = true;
        }
        bases.iter().for_each(|base| self.reorder(Some(base)));
    }
}
