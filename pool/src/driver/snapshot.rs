//! The machines' state as gateways and users see it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rouse_api::ModelSpec;
use rouse_api::rpc::{Catalogue, Handling, ModelEntry, Route, Stay, WorkerEntry};

use super::{Driver, Tracked, Unit};
use crate::machine::{Replica, State, Worker};
use crate::process::worker_name;
use crate::{Snapshot, Standing};

fn state(replica: &Replica) -> &'static str {
    match replica.state {
        State::Serving => "serving",
        State::Fetching | State::Parked if replica.is_staged => "staging",
        State::Loading | State::Fetching => "loading",
        _ if replica.is_active() => "waiting",
        State::Parking => "parking",
        State::Parked => "parked",
        State::Planned | State::Leaving { .. } => "leaving",
    }
}

impl Driver {
    pub(super) fn publish(&self) {
        let mut all: (Vec<_>, Vec<_>) =
            self.models.values().map(|tracked| (self.entry(tracked), self.standing(tracked))).unzip();
        all.extend(self.adapter_entries(&all.0, &all.1));
        let (models, standings) = all;
        let workers =
            self.units.iter().enumerate().flat_map(|(unit, it)| it.machine.workers().map(move |worker| (unit, worker)));
        let (workers, prices) =
            workers.map(|(unit, worker)| (self.worker_entry(unit, worker), self.price(unit, worker))).unzip();
        let (catalogue, always_on) = (Catalogue { models, workers }, self.always_on());
        let latest = Arc::new(Snapshot { catalogue, standings, prices, always_on });
        self.books.observe(&latest);
        self.pool.snapshots.send_if_modified(|published| {
            let before = published.replace(latest.clone());
            log_changes(before.as_ref().map_or(&[], |it| &it.catalogue.models), &latest.catalogue.models);
            before != *published
        });
    }

    fn always_on(&self) -> (u32, f64) {
        let servable = self.models.values().filter(|it| self.model_at(it.home).allowance.is_some());
        servable.fold((0, 0.0), |(devices, price), tracked| {
            let (group, scaling) = (&self.units[tracked.home.unit].group, &tracked.definition.spec.scaling);
            let workers = scaling.min_replicas.max(1);
            (
                workers.saturating_mul(group.devices()).saturating_add(devices),
                price + f64::from(workers) * group.price_per_hour,
            )
        })
    }

    fn price(&self, unit: usize, worker: &Worker) -> Option<f64> {
        (!worker.waits_for_device()).then_some(self.units[unit].group.price_per_hour)
    }

    /// Why a model's requests may not go to the one that its `feature` names.
    fn check_helper(&self, spec: &ModelSpec, feature: &str, name: &str) -> Option<String> {
        let helper = self.models.get(name).map(|tracked| &tracked.definition.spec);
        let helper = helper.or_else(|| self.adapters.get(name).map(|adapted| &adapted.definition.spec));
        let Some(helper) = helper.filter(|helper| helper.namespace == spec.namespace) else {
            return Some(format!("its {feature} is off, since its namespace has no model `{name}`; define that"));
        };
        (!spec.may_use(helper)).then(|| {
            format!(
                "its {feature} is off, since `{name}` may be served outside its regions; give that the same `regions`"
            )
        })
    }

    /// What is in force of its spec, and why the rest is not.
    pub(super) fn handling(&self, spec: &ModelSpec) -> (Handling, Option<String>) {
        let (mut handling, mut warnings) = (Handling::clone(&spec.handling), Vec::new());
        let mut is_off =
            |feature, name: &str| self.check_helper(spec, feature, name).map(|it| warnings.push(it)).is_some();
        handling.cascade.take_if(|cascade| is_off("cascade", &cascade.model));
        handling.routing.take_if(|routing| is_off("routing", &routing.model));
        (handling, (!warnings.is_empty()).then(|| warnings.join("; ")))
    }

    fn entry(&self, tracked: &Tracked) -> ModelEntry {
        let (unit, id, model) = (tracked.home.unit, tracked.home.id, self.model_at(tracked.home));
        let Unit { machine, group } = &self.units[unit];
        let route = |(worker, replica): (&Worker, &Replica)| {
            Some(Route {
                placement: replica.placement,
                address: self.workers.get(&(unit, worker.id))?.address.clone(),
                capacity: replica.allowance.max_batch,
                usage: replica.usage,
                wake: Some(replica.wake),
            })
        };
        let update_failure = match tracked.next_home {
            Some(seat) => self.model_at(seat).failure.clone().or_else(|| self.units[seat.unit].group.stall.clone()),
            None => model.update.failure.clone(),
        };
        let (handling, warning) = self.handling(&model.spec);
        ModelEntry {
            handling: Some(handling),
            warning,
            name: model.spec.name.to_string(),
            base: None,
            min_replicas: tracked.definition.spec.scaling.min_replicas,
            aliases: model.spec.aliases.clone(),
            tier: machine.tier(id).into(),
            max_wait_ms: rouse_api::milliseconds(model.spec.scaling.max_wait),
            description: tracked.version(model.allowance).map(|it| it.described.description.clone()),
            routes: machine.replicas(id).filter(|(_, it)| it.state == State::Serving).filter_map(route).collect(),
            failures: model.failures.wrapping_add(tracked.failure_shift),
            failure: model.failure.clone(),
            load_failures: model.load_failures,
            backoff_seconds: model.backoff().as_secs_f32(),
            wake_seconds: machine.wake_seconds(id) as f32,
            rates: model.rates,
            lacks_room: model.lacks_room(),
            update_failure,
            speculates: model.spec.speculates,
            max_prefill_chunk: model.spec.max_prefill_chunk.map(Into::into),
            stall: group.stall.clone().filter(|_| model.lacks_room() || self.has_no_worker(unit)),
        }
    }

    fn has_no_worker(&self, unit: usize) -> bool {
        self.units[unit].group.is_hopeless && !self.units[unit].machine.has_open_worker()
    }

    fn standing(&self, tracked: &Tracked) -> Standing {
        let (model, Unit { machine, group }) = (self.model_at(tracked.home), &self.units[tracked.home.unit]);
        let replicas = || machine.replicas(tracked.home.id).map(|(_, replica)| replica);
        Standing {
            stamp: tracked.definition.stamp.clone(),
            pool: group.pool.clone(),
            pinned: tracked.pinned.clone(),
            predicted_bytes: tracked.needs.as_ref().map(|needs| needs.bytes(group)),
            is_too_large: group.fleet.device_bytes > 0
                && tracked.needs.as_ref().is_some_and(|it| it.is_too_large(group)),
            is_updating: model.update.is_under_way() || tracked.next_home.is_some(),
            is_waking: replicas().any(Replica::is_active),
            is_stranded: self.has_no_worker(tracked.home.unit) && replicas().next().is_none(),
        }
    }

    fn worker_entry(&self, unit: usize, worker: &Worker) -> WorkerEntry {
        let (Unit { machine, group }, hired) = (&self.units[unit], self.workers.get(&(unit, worker.id)));
        let stay = |it: &Replica| Stay {
            model: machine.models()[it.model.0].spec.name.to_string(),
            state: state(it).to_owned(),
            bytes: if it.state.holds_device() { it.bytes } else { 0 },
        };
        let (pid, pod) = hired.map(|it| (it.pid.load(Ordering::Relaxed), it.pod.clone())).unwrap_or_default();
        WorkerEntry {
            id: if pod.is_empty() { worker_name(group.vllm_gpus, worker.id.number) } else { pod.clone() },
            pid,
            pod,
            pool: group.pool.clone(),
            devices: group.devices(),
            device_bytes: group.fleet.device_bytes,
            device_bytes_used: worker.held_bytes().min(group.fleet.device_bytes),
            host_bytes: group.fleet.host_bytes,
            host_bytes_used: worker.parked_bytes(),
            device: hired.and_then(|it| it.device.clone()),
            stays: worker.replicas.iter().map(stay).collect(),
        }
    }
}

fn log_changes(before: &[ModelEntry], after: &[ModelEntry]) {
    let before: BTreeMap<&str, &ModelEntry> = before.iter().map(|entry| (entry.name.as_str(), entry)).collect();
    for new in after {
        let old = before.get(new.name.as_str());
        if let Some(warning) = new.warning.as_ref().filter(|_| old.is_none_or(|old| old.warning != new.warning)) {
            tracing::warn!(model = new.name, "{warning}");
        }
        let Some(old) = old else { continue };
        if new.load_failures > old.load_failures {
            match (&new.failure, &new.update_failure) {
                (None, Some(cause)) if new.update_failure != old.update_failure => {
                    tracing::error!(model = new.name, "it stays as it was: {cause}");
                }
                (Some(cause), _) if new.failure != old.failure => tracing::error!(model = new.name, "{cause}"),
                _ => {}
            }
        } else if new.tier != old.tier || new.routes.len() != old.routes.len() {
            tracing::info!(model = new.name, replicas = new.routes.len(), "is now {}", new.tier().label());
        }
    }
}
