//! The machine's state as gateways and users see it.

use std::collections::BTreeMap;

use rouse_api::rpc::{Catalogue, ModelEntry, Route, Stay, WorkerEntry};

use crate::describe::Described;
use crate::machine::{Fleet, Machine, Model, ModelId, Replica, State, Worker, WorkerId};
use crate::process::Process;

fn state(replica: &Replica) -> &'static str {
    match replica.state {
        State::Serving => "serving",
        State::Loading | State::Fetching => "loading",
        _ if replica.is_active() => "waiting",
        State::Parking => "parking",
        State::Parked => "parked",
        State::Planned | State::Leaving { .. } => "leaving",
    }
}

pub fn catalogue(
    machine: &Machine,
    fleet: &Fleet,
    described: &BTreeMap<ModelId, Described>,
    processes: &BTreeMap<WorkerId, Process>,
) -> Catalogue {
    let entry = |(id, model): (ModelId, &Model)| {
        let route = |(worker, replica): (&Worker, &Replica)| {
            Some(Route {
                placement: replica.placement,
                address: processes.get(&worker.id)?.address.clone(),
                capacity: replica.allowance.max_batch,
                usage: replica.usage,
                wake: Some(replica.wake),
            })
        };
        ModelEntry {
            name: model.spec.name.to_string(),
            aliases: model.spec.aliases.clone(),
            tier: machine.tier(id).into(),
            max_wait_ms: model.spec.scaling.max_wait.as_millis().try_into().unwrap_or(u64::MAX),
            description: model.allowance.and(described.get(&id)).map(|it| it.description.clone()),
            routes: machine.replicas(id).filter(|(_, it)| it.state == State::Serving).filter_map(route).collect(),
            failures: model.failures,
            failure: model.failure.clone(),
            load_failures: model.load_failures,
            backoff_seconds: model.backoff().as_secs_f32(),
            wake_seconds: machine.wake_seconds(id) as f32,
            rates: model.rates,
            lacks_room: model.lacks_room(),
        }
    };
    let worker = |worker: &Worker| {
        let stay = |it: &Replica| Stay {
            model: machine.models()[it.model.0].spec.name.to_string(),
            state: state(it).to_owned(),
        };
        WorkerEntry {
            id: format!("worker-{}", worker.id.number),
            pid: processes.get(&worker.id).map_or(0, |process| process.pid),
            device_bytes: fleet.device_bytes,
            device_bytes_used: worker.held_bytes().min(fleet.device_bytes),
            host_bytes: fleet.host_bytes,
            host_bytes_used: worker.parked_bytes(),
            stays: worker.replicas.iter().map(stay).collect(),
        }
    };
    let models = (0..).map(ModelId).zip(machine.models()).filter(|(_, model)| model.is_defined);
    Catalogue { models: models.map(entry).collect(), workers: machine.workers().map(worker).collect() }
}

pub fn log_changes(before: &Catalogue, after: &Catalogue) {
    let before: BTreeMap<&str, &ModelEntry> = before.models.iter().map(|entry| (entry.name.as_str(), entry)).collect();
    for new in &after.models {
        let Some(old) = before.get(new.name.as_str()) else { continue };
        if new.load_failures > old.load_failures {
            tracing::error!(model = new.name, "{}", new.failure());
        } else if new.tier != old.tier || new.routes.len() != old.routes.len() {
            tracing::info!(model = new.name, replicas = new.routes.len(), "is now {}", new.tier().label());
        }
    }
}
