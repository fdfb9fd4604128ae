//! The Secret of API keys, which holds the file that gateways mount.

use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use rouse_api::keys::{Key, new_key, with_key};
use serde_json::json;

use crate::Error;
use crate::cluster::{Cluster, apply, call, has_status};

const FILE: &str = "keys.yaml";

/// Where there is no Secret of keys, it makes one with a first key, and leaves that key in another.
pub async fn provide(cluster: &Cluster) -> Result<(), Error> {
    let (api, Some(settings)) = (cluster.api::<Secret>(), &cluster.settings.keys) else { return Ok(()) };
    if call(api.get_opt(&settings.secret)).await?.is_none() {
        let key = new_key();
        let file = with_key(b"", &Key { name: "first".into(), ..Key::default() }, &key)?;
        for (name, data) in [(&settings.first_key_secret, json!({"key": key})), (&settings.secret, json!({FILE: file}))]
        {
            apply(&api, name, json!({"apiVersion": "v1", "kind": "Secret", "stringData": data})).await?;
        }
    }
    Ok(())
}

pub async fn add_key(namespace: Option<String>, secret: &str, entry: &Key, key: &str) -> Result<(), Error> {
    let client = Client::try_default().await?;
    let api = Api::<Secret>::namespaced(client.clone(), namespace.as_deref().unwrap_or(client.default_namespace()));
    loop {
        let old = call(api.get(secret)).await?;
        let file = with_key(old.data.as_ref().and_then(|data| data.get(FILE)).map_or(&[], |file| &file.0), entry, key)?;
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": old.resource_version()}, "stringData": {FILE: file}}));
        match call(api.patch(secret, &PatchParams::default(), &patch)).await {
            Err(error) if has_status(&error, 409) => {}
            outcome => return Ok(outcome.map(drop)?),
        }
    }
}
