//! The routes that describe models and workers. None of them wakes anything.

use hyper::StatusCode;
use rouse_api::rpc::ModelEntry;
use serde_json::{Value, json};

use crate::State;
use crate::error::ApiError;

pub fn model(state: &State, entry: &ModelEntry, id: &str) -> Value {
    let context = entry.description.as_ref().map(|description| description.max_context);
    json!({"id": id, "object": "model", "created": state.started, "owned_by": "rouse", "max_model_len": context})
}

pub fn models(state: &State, entries: &[ModelEntry]) -> Value {
    json!({"object": "list", "data": entries.iter().map(|entry| model(state, entry, &entry.name)).collect::<Value>()})
}

fn round(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}

pub fn status(state: &State) -> Value {
    let (models, workers) = state.queues.status();
    let models = models.iter().map(|status| {
        let (entry, description) = (&status.entry, status.entry.description.as_ref());
        json!({
            "name": entry.name,
            "base": entry.base,
            "aliases": entry.aliases.iter().map(|alias| alias.name.as_str()).collect::<Value>(),
            "tier": entry.tier().label(),
            "revision": description.map(|it| &it.revision),
            "max_context": description.map(|it| it.max_context),
            "tool_format": description.map(|it| &it.tool_format),
            "replicas": entry.routes.len(),
            "waits_for_room": entry.lacks_room,
            "requests": {"waiting": status.waiting, "running": status.running},
            "memory": {"predicted_bytes": description.map(|it| it.predicted_bytes), "measured_bytes": status.usages().map(|it| it.measured_bytes).max()},
            "predicted": {
                "wake_seconds": description.map(|_| round(entry.wake_seconds.into())),
                "request_seconds": entry.rates.map(|rates| round(rates.seconds_for(1, 1, 1))),
            },
            "measured": entry.rates.map(|rates| json!({
                "prefill_tokens_per_second": round(rates.prefill_tokens_per_second.into()),
                "step_seconds": round(rates.step_seconds.into()),
            })),
            "error": entry.failure.as_ref().or(entry.stall.as_ref()),
            "update_error": entry.update_failure,
            "warning": entry.warning,
        })
    });
    let workers = workers.iter().map(|worker| {
        json!({
            "id": worker.id,
            "pid": (worker.pid > 0).then_some(worker.pid),
            "pod": (!worker.pod.is_empty()).then_some(&worker.pod),
            "pool": worker.pool,
            "device": worker.device.as_ref().map(|device| &device.name),
            "devices": worker.devices,
            "warnings": worker.device.as_ref().map_or(&[][..], |device| &device.warnings),
            "memory": {"limit_bytes": worker.device_bytes, "used_bytes": worker.device_bytes_used},
            "host_memory": {"limit_bytes": worker.host_bytes, "used_bytes": worker.host_bytes_used},
            "models": worker.stays.iter().map(|stay| json!({"name": stay.model, "state": stay.state, "bytes": stay.bytes})).collect::<Value>(),
        })
    });
    let wakes = state.queues.wakes().0.into_iter().map(|woken| {
        let seconds = [woken.wake.start_seconds, woken.wake.fetch_seconds, woken.wake.load_seconds];
        let [start, fetch, load] = seconds.map(|seconds| round(seconds.into()));
        json!({
            "model": woken.model,
            "at": format!("{:.3}", woken.at),
            "from": woken.wake.from().label(),
            "seconds": {"worker_start": start, "fetch": fetch, "load": load},
        })
    });
    json!({"models": models.collect::<Value>(), "workers": workers.collect::<Value>(), "wakes": wakes.collect::<Value>()})
}

pub async fn savings(state: &State) -> Result<Value, ApiError> {
    let savings = state.meter.savings().await.ok_or_else(|| {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", "the pool does not answer; try again")
    })?;
    Ok(json!({
        "seconds": round(savings.seconds),
        "used": {"device_seconds": round(savings.device_seconds), "cost": savings.cost},
        "always_on": {"device_seconds": round(savings.always_on_device_seconds), "cost": savings.always_on_cost},
    }))
}
