//! The API server, as the operator uses it: watches in, server-side apply out.

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{Patch, PatchParams};
use kube::core::NamespaceResourceScope;
use kube::runtime::reflector::{self, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Settings;

/// After a call has failed.
pub const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// Calls that are under way at once, of one kind.
pub const PARALLEL_CALLS: usize = 16;
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const MANAGER: &str = "rouse-operator";

pub struct Cluster {
    pub client: Client,
    pub settings: Settings,
    pub identity: String,
    /// The operator's Deployment.
    pub owner: OwnerReference,
}

impl Cluster {
    /// Waits for the API server. To exit instead would mean the kubelet's ever longer pauses.
    pub async fn new(client: Client, settings: Settings, identity: String) -> Self {
        let deployments = Api::<Deployment>::namespaced(client.clone(), &settings.namespace);
        let owner = loop {
            match call(deployments.get(&settings.deployment)).await {
                Ok(deployment) => break deployment.controller_owner_ref(&()).unwrap_or_default(),
                Err(error) => tracing::warn!("cannot read its own Deployment: {}", explain(&error)),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        // Blocking its deletion would take rights over it.
        Self { client, settings, identity, owner: OwnerReference { block_owner_deletion: None, ..owner } }
    }

    /// In the operator's own namespace.
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.settings.namespace)
    }
}

/// The client's own time limits are made for watches, which last minutes.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, request).await.unwrap_or_else(|late| Err(kube::Error::Service(late.into())))
}

pub fn applying() -> PatchParams {
    PatchParams::apply(MANAGER).force()
}

pub async fn apply<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    name: &str,
    mut object: Value,
) -> kube::Result<K> {
    object["metadata"]["name"] = name.into();
    call(api.patch(name, &applying(), &Patch::Apply(object))).await
}

pub fn has_status(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

pub fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => format!("cannot reach the API server: {}", rouse_api::error_chain(other)),
    }
}

/// A copy of some objects that is kept current.
#[derive(Clone)]
pub struct Watched<K: Resource<DynamicType = ()> + 'static> {
    pub store: Store<K>,
    pub changes: watch::Receiver<()>,
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync> Watched<K> {
    /// Returns once they have been listed. `trim` drops what is not needed of each.
    pub async fn new(tasks: &mut JoinSet<()>, api: Api<K>, config: watcher::Config, trim: fn(&mut K)) -> Self {
        let ((store, writer), (changed, changes)) = (reflector::store(), watch::channel(()));
        let events = watcher(api, config).default_backoff().modify(move |object| {
            object.meta_mut().managed_fields = None;
            trim(object);
        });
        tasks.spawn(events.reflect(writer).for_each(move |event| {
            match event {
                Ok(_) => changed.send_replace(()),
                Err(error) => tracing::warn!("cannot watch {}: {error}", K::plural(&())),
            }
            std::future::ready(())
        }));
        store.wait_until_ready().await.ok();
        Self { store, changes }
    }

    pub async fn changed(&mut self) {
        if self.changes.changed().await.is_err() {
            std::future::pending().await
        }
    }
}
