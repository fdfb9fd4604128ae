//! What the chart tells the operator.

use std::collections::BTreeMap;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use rouse_api::ModelName;
use serde::Deserialize;
use serde_json::Value;

use crate::allowed::Allowed;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    pub namespace: String,
    /// What the names of its objects begin with.
    pub name: String,
    /// The chart's objects that own what the operator makes, so that uninstalling takes that along.
    pub deployment: String,
    pub cluster_role: String,
    /// Where workers reach the operator, and clients the gateway.
    pub pool_url: String,
    pub public_url: String,
    /// Whether the host of `public_url` is a domain under which each model has a host.
    pub has_domain: bool,
    /// What every worker's pod is made from.
    pub worker: PodTemplateSpec,
    /// For the models whose engine is vLLM, unless they name their own.
    pub vllm_image: String,
    /// The specs of the `GpuPool`s that it is to keep, by name. The chart cannot hold them itself, since
    /// their kind is unknown until it has been installed.
    pub pools: BTreeMap<String, Value>,
    pub(crate) allowed: Allowed,
    pub certificate: Option<CertificateSettings>,
    pub keys: Option<KeySettings>,
    pub usage_folder: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CertificateSettings {
    pub secret: String,
    pub authority_secret: String,
    pub names: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct KeySettings {
    pub secret: String,
    pub first_key_secret: String,
}

impl Settings {
    /// What a client takes as its base URL.
    pub(crate) fn url_of(&self, model: &str) -> String {
        match ModelName::host_label(model).filter(|_| self.has_domain) {
            Some(label) => format!("{}/v1", self.public_url.replacen("://", &format!("://{label}."), 1)),
            None => format!("{}/models/{model}/v1", self.public_url),
        }
    }
}
