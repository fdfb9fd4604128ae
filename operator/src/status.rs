//! From the pool's snapshot to a `Model`'s status.

use bytesize::ByteSize;
use k8s_openapi::jiff::Timestamp;
use rouse_api::rpc::ModelEntry;
use rouse_pool::Standing;

use crate::Settings;
use crate::crd::{Finding, ModelStatus};
use crate::models::{ALIASES_ACCEPTED, NAME_TAKEN, Verdict};

fn ready(verdict: &Verdict, entry: &ModelEntry, standing: &Standing) -> Finding {
    let not = |reason, cause: &str| Finding::new("Ready", false, reason, cause);
    match (&entry.failure, &verdict.problem, &entry.stall) {
        _ if !entry.routes.is_empty() => Finding::new("Ready", true, "Available", ""),
        (Some(_), Some((reason, cause)), _) => not(reason, cause),
        (Some(cause), ..) if standing.is_too_large => not("TooLarge", cause),
        (_, _, Some(cause)) if standing.is_stranded => not("NoWorker", cause),
        (Some(cause), ..) => not("Failed", cause),
        _ if entry.description.is_none() => not("Reading", "its files are being read"),
        _ => Finding::new("Ready", true, "Available", ""),
    }
}

fn awake(entry: &ModelEntry, standing: &Standing) -> Finding {
    let (reason, message) = match &entry.stall {
        _ if !entry.routes.is_empty() => ("Serving", ""),
        Some(cause) if entry.lacks_room => ("WaitingForWorker", cause.as_str()),
        _ if entry.lacks_room => (
            "WaitingForRoom",
            "other models hold the memory that it needs; raise its `priority`, or the pool's `maxWorkers`",
        ),
        _ if standing.is_waking => ("Waking", "its worker is starting, or its weights are being loaded"),
        _ => ("Asleep", "a request wakes it"),
    };
    Finding::new("Awake", !entry.routes.is_empty(), reason, message)
}

fn up_to_date(verdict: &Verdict, entry: &ModelEntry, standing: &Standing) -> Finding {
    let not = |reason, cause: &str| Finding::new("UpToDate", false, reason, cause);
    match (&verdict.problem, &entry.update_failure) {
        _ if entry.description.is_none() => not("NotReady", ""),
        (Some((reason, cause)), _) => not(reason, cause),
        (None, Some(cause)) => not("UpdateFailed", &format!("it is served as it was: {cause}")),
        _ if standing.is_updating => not("Updating", "it is served as it was, until the new version has loaded"),
        _ => Finding::new("UpToDate", true, "Current", ""),
    }
}

/// `None` if the pool has yet to say anything new of this generation.
pub fn render(
    settings: &Settings,
    verdict: &Verdict,
    found: Option<(&ModelEntry, &Standing)>,
    before: &ModelStatus,
    now: Timestamp,
) -> Option<ModelStatus> {
    let (observed_generation, stamp) =
        (verdict.generation, |it: Finding| it.condition(&before.conditions, verdict.generation, now));
    if let Some((NAME_TAKEN, cause)) = &verdict.problem {
        let conditions = vec![stamp(Finding::new("Ready", false, NAME_TAKEN, cause))];
        return Some(ModelStatus { observed_generation, conditions, ..ModelStatus::default() });
    }
    let (entry, standing) = found.filter(|(_, standing)| standing.stamp == verdict.stamp)?;
    // What an earlier operator wrote stands while the files are read again.
    if entry.description.is_none() && entry.failure.is_none() && before.observed_generation == observed_generation {
        return None;
    }
    let aliases = verdict.alias_refusals.as_ref().map(|refusals| {
        let reason = if refusals.is_empty() { "Accepted" } else { "AliasTaken" };
        Finding::new(ALIASES_ACCEPTED, refusals.is_empty(), reason, refusals.join(". "))
    });
    let findings = [ready(verdict, entry, standing), awake(entry, standing), up_to_date(verdict, entry, standing)];
    Some(ModelStatus {
        observed_generation,
        conditions: findings.into_iter().chain(aliases).map(stamp).collect(),
        tier: Some(entry.tier().label().into()),
        replicas: entry.routes.len().try_into().ok(),
        predicted_memory: standing.predicted_bytes.map(|bytes| ByteSize(bytes).to_string()),
        predicted_bytes: standing.predicted_bytes.and_then(|bytes| bytes.try_into().ok()),
        pool: Some(standing.pool.clone()).filter(|name| !name.is_empty()),
        url: Some(settings.url_of(&entry.name)),
        revision: entry.description.as_ref().map(|it| it.revision.clone()),
        pinned: standing.pinned.as_ref().map(Into::into),
    })
}
