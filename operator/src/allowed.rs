//! What the `Model`s of each namespace may read. The operator and the workers reach sources with their own identity,
//! network and volumes, so all else is refused.

use std::collections::BTreeMap;

use rouse_api::Vllm;
use rouse_api::rpc::Access;
use serde::Deserialize;

const EVERY_NAMESPACE: &str = "*";
const ENDPOINT_SETTINGS: [&str; 3] = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "HF_ENDPOINT"];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, rename_all = "camelCase")]
struct Grant {
    sources: Vec<String>,
    endpoints: Vec<String>,
    vllm_settings: bool,
}

/// By namespace.
#[derive(Default, Deserialize)]
pub struct Allowed(BTreeMap<String, Option<Grant>>);

/// Whether `source`, in its full form, is `place` or lies under it.
fn covers(place: &str, source: &str) -> bool {
    let Some(rest) = source.strip_prefix(place.strip_suffix('/').unwrap_or(place)) else { return false };
    let is_at_boundary =
        rest.is_empty() || rest.starts_with('/') || place.starts_with("hf://") && rest.starts_with('@');
    is_at_boundary && !place.is_empty() && !rest.split('/').any(|part| part == "..")
}

impl Allowed {
    fn grants(&self, namespace: &str) -> impl Iterator<Item = &Grant> {
        [namespace, EVERY_NAMESPACE].map(|name| self.0.get(name)).into_iter().flatten().flatten()
    }

    /// An image, arguments or variables are as good as any code, in a pod with the workers' identity.
    pub fn check_vllm(&self, namespace: &str, vllm: Option<&Vllm>) -> Result<(), String> {
        if vllm.is_some_and(Vllm::is_custom) && !self.grants(namespace).any(|grant| grant.vllm_settings) {
            return Err(format!(
                "`vllm` is not allowed to the namespace `{namespace}`; leave it out, or have the chart's `allowed.{namespace}.vllmSettings` set"
            ));
        }
        Ok(())
    }

    pub fn check<'a>(
        &self,
        namespace: &str,
        sources: impl IntoIterator<Item = &'a String>,
        access: &Access,
    ) -> Result<(), String> {
        let places = || self.grants(namespace).flat_map(|grant| &grant.sources);
        let refuse = |what: String, list: &str| {
            Err(format!(
                "{what} is not allowed to the namespace `{namespace}`; have it added to the chart's `allowed.{namespace}.{list}`"
            ))
        };
        if let Some(source) = sources.into_iter().find(|source| !places().any(|place| covers(place, source))) {
            return refuse(source.clone(), "sources");
        }
        let is_listed = |url: &str| {
            let mut listed = self.grants(namespace).flat_map(|grant| &grant.endpoints);
            listed.any(|it| it.trim_end_matches('/') == url.trim_end_matches('/'))
        };
        // No value of a Secret is ever shown.
        match ENDPOINT_SETTINGS.into_iter().find(|name| access.get(name).is_some_and(|url| !is_listed(url))) {
            Some(name) => refuse(format!("the {name} of its Secret"), "endpoints"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_covers_what_lies_under_it_and_no_neighbour() {
        for (place, inside, outside) in [
            ("s3://b/m", "s3://b/m/ s3://b/m/v2/", "s3://b/m-v2/ s3://b/ s3://b/m@x/ s3://b/m/../n/"),
            ("s3://b/", "s3://b/ s3://b/m/", "s3://bb/m/ /b/m"),
            ("s3://", "s3://b/m/", "hf://a/b@main /s3:/b"),
            ("hf://org", "hf://org/m@main", "hf://org2/m@main"),
            ("hf://org/m/", "hf://org/m@main", "hf://org/m2@main"),
            ("/models", "/models /models/m", "/models2 /models/../etc /etc"),
            ("/", "/etc", "s3://b/m/"),
            ("", "", "/etc"),
        ] {
            assert!(inside.split_whitespace().all(|source| covers(place, source)), "{place}");
            assert!(!outside.split_whitespace().any(|source| covers(place, source)), "{place}");
        }
    }
}
