//! What a trace would cost and how long its requests would wait: under Rouse, and under two baselines.

mod chart;
mod trace;
mod traffic;

use std::time::Duration;

use rouse_api::rpc::Tier;

pub use chart::{Point, chart};
pub use trace::{Trace, TraceError};
pub use traffic::{Selection, Traffic};

use crate::machine::{Fleet, Speeds, prefetch};
use crate::sim::{Arrivals, Faults, Outcome, Profile, Violation, World};

/// `profiles` are in the order of [`Traffic::clients`].
pub fn rouse(fleet: Fleet, profiles: &[Profile], traffic: &Traffic<'_>) -> Result<Outcome, Violation> {
    World::new(fleet, profiles, traffic.length(), Faults::NONE, 0).run(traffic.requests())
}

/// Each model has a pod with a whole device, which takes any number of requests at full speed. With an
/// `idle_timeout` the pod is deleted, and the next request starts one that reads the source. Without,
/// it is always on. This shares no code with the pool, so it checks the traffic independently.
pub fn pod_per_model(
    idle_timeout: Option<Duration>,
    speeds: &Speeds,
    profiles: &[Profile],
    traffic: &Traffic<'_>,
) -> Outcome {
    #[derive(Clone, Copy, Default)]
    struct Pod {
        started: Duration,
        ready: Duration,
        idle: Duration,
    }
    let (length, mut outcome) = (traffic.length(), Outcome::default());
    let end = |pod: &Pod| idle_timeout.map_or(Duration::MAX, |timeout| pod.idle.saturating_add(timeout));
    let lifetime = |pod: Pod| end(&pod).min(length).saturating_sub(pod.started);
    let mut pods = vec![idle_timeout.is_none().then(Pod::default); profiles.len()];
    let mut requests = Arrivals::new(traffic.requests());
    while let Some(request) = requests.pop() {
        if let [.., Some(soon)] = requests.models() {
            prefetch(&pods[soon]);
            prefetch(&profiles[soon].prefill_tokens_per_second);
            prefetch(&profiles[soon].step_seconds);
        }
        let (profile, slot, now) = (&profiles[request.model], &mut pods[request.model], request.at);
        outcome.device_time += slot.take_if(|pod| end(pod) < now).map(lifetime).unwrap_or_default();
        let pod = slot.get_or_insert_with(|| {
            outcome.wakes[Tier::Remote as usize] += 1;
            let load = Duration::from_secs_f64(speeds.load_seconds(Tier::Remote, profile.allowance.weights_bytes));
            Pod { started: now, ready: now + speeds.worker_start + load, idle: now }
        });
        let wait = pod.ready.saturating_sub(now);
        let prefill = f64::from(request.input_tokens) / profile.prefill_tokens_per_second;
        let decode = f64::from(request.output_tokens.saturating_sub(1)) * profile.step_seconds;
        let latency = wait + Duration::from_secs_f64(prefill + decode);
        pod.idle = pod.idle.max(now + latency);
        outcome.answered += 1;
        outcome.cold += u64::from(!wait.is_zero());
        outcome.waits.record(wait);
        outcome.latencies.record(latency);
    }
    outcome.device_time += pods.into_iter().flatten().map(lifetime).sum::<Duration>();
    outcome
}
