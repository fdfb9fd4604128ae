//! Writes the status that has changed, and the events that go with it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{DynamicObject, Patch};
use kube::core::ApiResource;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use rouse_pool::Snapshot;
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;

use crate::cluster::{Cluster, PARALLEL_CALLS, RETRY_PAUSE, applying, call, explain, has_status};
use crate::crd::{Model, ModelStatus};
use crate::models::Verdict;
use crate::status;

/// However fast models come and go, a status is written no more often than this.
const PERIOD: Duration = Duration::from_millis(250);
/// The reasons of false conditions that are part of every model's life, and worth no event.
const ORDINARY: [&str; 4] = ["Asleep", "NotReady", "Reading", "Waking"];
/// Those that are worth one, but no warning.
const HARMLESS: [&str; 2] = ["Updating", "WaitingForRoom"];

pub struct Writer {
    cluster: Arc<Cluster>,
    recorder: Recorder,
}

impl Writer {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        let reporter = Reporter { controller: "rouse.dev/operator".into(), instance: Some(cluster.identity.clone()) };
        Self { recorder: Recorder::new(cluster.client.clone(), reporter), cluster }
    }

    /// Returns whether there is no need to try again.
    pub async fn write_status(&self, resource: &ApiResource, object: &ObjectReference, status: impl Serialize) -> bool {
        let (client, name) = (self.cluster.client.clone(), object.name.as_deref().unwrap_or_default());
        let api: Api<DynamicObject> = match &object.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, resource),
            None => Api::all_with(client, resource),
        };
        let patch = Patch::Apply(json!({"apiVersion": resource.api_version, "kind": resource.kind, "status": status}));
        let error =
            call(api.patch_status(name, &applying(), &patch)).await.err().filter(|error| !has_status(error, 404));
        error.inspect(|error| tracing::warn!(name, "cannot write a status: {}", explain(error))).is_none()
    }

    async fn write_events(&self, object: &ObjectReference, before: &[Condition], after: &[Condition]) {
        for new in after.iter().filter(|new| new.status == "False" && !ORDINARY.contains(&new.reason.as_str())) {
            if before.iter().any(|old| (&old.type_, &old.reason) == (&new.type_, &new.reason)) {
                continue;
            }
            let type_ = if HARMLESS.contains(&new.reason.as_str()) { EventType::Normal } else { EventType::Warning };
            let (reason, note) = (new.reason.clone(), Some(new.message.clone()));
            let event = Event { type_, reason, note, action: "Serve".into(), secondary: None };
            if let Err(error) = call(self.recorder.publish(&event, object)).await {
                tracing::warn!(name = object.name, "cannot write an event: {}", explain(&error));
            }
        }
    }

    /// Never ends.
    pub async fn follow_models(
        &self,
        mut verdicts: watch::Receiver<Vec<Verdict>>,
        mut snapshots: watch::Receiver<Option<Arc<Snapshot>>>,
    ) {
        // By UID. The copies that the watch brings lag behind.
        let mut written: HashMap<Option<String>, ModelStatus> = HashMap::new();
        let resource = &ApiResource::erase::<Model>(&());
        loop {
            let (snapshot, mut changes) = (snapshots.borrow_and_update().clone().unwrap_or_default(), Vec::new());
            let entries = snapshot.catalogue.models.iter().zip(&snapshot.standings);
            let by_name: HashMap<&str, _> = entries.map(|found| (found.0.name.as_str(), found)).collect();
            let mut earlier = std::mem::take(&mut written);
            for verdict @ Verdict { object, .. } in verdicts.borrow_and_update().iter() {
                let before = earlier.remove(&object.uid).or_else(|| verdict.status.clone()).unwrap_or_default();
                let found = by_name.get(object.name.as_deref().unwrap_or_default()).copied();
                let after = status::render(&self.cluster.settings, verdict, found, &before, Timestamp::now());
                changes.extend(
                    after
                        .filter(|after| *after != before)
                        .map(|after| (object.clone(), before.conditions.clone(), after)),
                );
                written.insert(object.uid.clone(), before);
            }

            let write = |(object, before, after): (ObjectReference, Vec<Condition>, ModelStatus)| async move {
                self.write_status(resource, &object, &after).await.then_some(())?;
                self.write_events(&object, &before, &after.conditions).await;
                Some((object.uid, after))
            };
            let outcomes: Vec<_> =
                futures::stream::iter(changes).map(write).buffer_unordered(PARALLEL_CALLS).collect().await;
            let has_failed = outcomes.contains(&None);
            written.extend(outcomes.into_iter().flatten());
            tokio::time::sleep(if has_failed { RETRY_PAUSE } else { PERIOD }).await;
            if !has_failed {
                tokio::select! { _ = verdicts.changed() => {}, _ = snapshots.changed() => {} }
            }
        }
    }
}
