//! What the chart leaves to the operator, so that it renders the same every time: the certificates, the
//! first API key, and the pools of its values.

use std::time::Duration;

use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{DeleteParams, ListParams};
use kube::core::DeserializeGuard;
use kube::{Api, Resource, ResourceExt};
use rouse_api::peers::Identity;
use serde_json::json;
use tokio::sync::watch;

use crate::cluster::{Cluster, RETRY_PAUSE, apply, call};
use crate::crd::GpuPool;
use crate::{Error, certificate, keys, pod};

/// How often it looks whether anything is missing, or due for renewal.
const PERIOD: Duration = Duration::from_secs(60);
/// An annotation with a hash of the values that a pool was made from.
const VALUES: &str = "rouse.dev/values";

/// Returns whether all is there.
pub async fn once(cluster: &Cluster) -> bool {
    let (certificate, keys, pools) =
        tokio::join!(certificate::provide(cluster), keys::provide(cluster), provide_pools(cluster));
    let outcomes = [("the certificate", certificate), ("the API keys", keys), ("the chart's pools", pools)];
    let failures = outcomes.into_iter().filter_map(|(what, outcome)| Some((what, outcome.err()?)));
    failures.inspect(|(what, error)| tracing::error!("cannot provide {what}: {error}")).count() == 0
}

/// Tries until the parts have their certificates, and returns the operator's.
pub async fn identity(cluster: &Cluster) -> Identity {
    loop {
        match certificate::provide_peers(cluster).await {
            Ok(identity) => return identity,
            Err(error) => tracing::error!("cannot provide the certificates of gateways and workers: {error}"),
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// Never ends.
pub async fn keep(cluster: &Cluster, mut is_provided: bool, own: &watch::Sender<Identity>) {
    loop {
        tokio::time::sleep(if is_provided { PERIOD } else { RETRY_PAUSE }).await;
        is_provided = once(cluster).await;
        own.send_replace(identity(cluster).await);
    }
}

async fn provide_pools(Cluster { client, settings, .. }: &Cluster) -> Result<(), Error> {
    let api = Api::<DeserializeGuard<GpuPool>>::all(client.clone());
    let made = call(api.list(&ListParams::default().labels(&format!("{}={}", pod::OPERATOR, settings.name)))).await?;
    // An object outside any namespace can be owned only by another such.
    let owner = call(Api::<ClusterRole>::all(client.clone()).get(&settings.cluster_role)).await?.owner_ref(&());
    let mut outcome = Ok(());
    for (name, spec) in &settings.pools {
        let hash = blake3::hash(json!([spec, owner]).to_string().as_bytes()).to_hex()[..16].to_owned();
        if made.iter().any(|pool| pool.name_any() == *name && pool.annotations().get(VALUES) == Some(&hash)) {
            continue;
        }
        let metadata = json!({"labels": {pod::OPERATOR: settings.name}, "annotations": {VALUES: hash}, "ownerReferences": [owner]});
        let pool = json!({"apiVersion": GpuPool::api_version(&()), "kind": GpuPool::kind(&()), "metadata": metadata, "spec": spec});
        outcome = outcome.and(apply(&api, name, pool).await.map(drop));
    }
    // One that replaces another must be there before that goes.
    outcome?;
    for pool in made.iter().filter(|pool| !settings.pools.contains_key(&pool.name_any())) {
        call(api.delete(&pool.name_any(), &DeleteParams::default())).await?;
    }
    Ok(())
}
