//! The Secrets that `Model`s refer to. Each is fetched by name, so the operator needs no right to list
//! or watch any, and holds only the settings that it knows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use rouse_api::rpc::Access;

use crate::cluster::{PARALLEL_CALLS, call, explain, has_status};

const REFRESH_PERIOD: Duration = Duration::from_secs(30);
/// For one that is missing, or of no use.
const RETRY_PERIOD: Duration = Duration::from_secs(3);

/// A Secret's namespace and name.
pub type Reference = (String, String);

#[derive(Default)]
pub struct Credentials(BTreeMap<Reference, (Instant, Result<Access, String>)>);

fn read(name: &str, secret: Secret) -> Result<Access, String> {
    let data = secret.data.unwrap_or_default();
    // `echo` leaves a line's end in many a Secret.
    let setting = |key: &str| Some((key.to_owned(), str::from_utf8(&data.get(key)?.0).ok()?.trim().to_owned()));
    let access = Access { settings: Access::NAMES.into_iter().filter_map(setting).collect() };
    if access.settings.is_empty() {
        Err(format!("the Secret `{name}` has no key that Rouse reads; use any of {}", Access::NAMES.join(", ")))
    } else if access.get("AWS_ACCESS_KEY_ID").is_some() != access.get("AWS_SECRET_ACCESS_KEY").is_some() {
        Err(format!("the Secret `{name}` has only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; add the other"))
    } else {
        Ok(access)
    }
}

impl Credentials {
    pub fn get(&self, reference: &Reference) -> Result<Access, String> {
        self.0.get(reference).map_or_else(|| Err("its Secret has not been read yet".into()), |(_, found)| found.clone())
    }

    /// Fetches those that are new or due, and forgets those that are not wanted. Returns whether it fetched any.
    pub async fn refresh(&mut self, client: &Client, wanted: BTreeSet<Reference>) -> bool {
        self.0.retain(|reference, _| wanted.contains(reference));
        let is_due = |reference: &Reference| self.0.get(reference).is_none_or(|(due, _)| *due <= Instant::now());
        let fetch = |reference: Reference| {
            let api = Api::<Secret>::namespaced(client.clone(), &reference.0);
            async move { (call(api.get(&reference.1)).await, reference) }
        };
        let due: Vec<_> = wanted.into_iter().filter(is_due).map(fetch).collect();
        let is_any_due = !due.is_empty();
        let mut fetched = futures::stream::iter(due).buffer_unordered(PARALLEL_CALLS);
        while let Some((outcome, reference)) = fetched.next().await {
            let (namespace, name) = &reference;
            let found = match outcome {
                Ok(secret) => read(name, secret),
                Err(error) if has_status(&error, 404) => Err(format!(
                    "there is no Secret `{name}` in the namespace `{namespace}`; create it, or change `secretRef`"
                )),
                Err(error) if has_status(&error, 403) => Err(format!(
                    "the operator may not read Secrets in `{namespace}`; add it to the chart's `secretNamespaces`"
                )),
                Err(error) => self.get(&reference).map_err(|_| explain(&error)),
            };
            let due = Instant::now() + if found.is_ok() { REFRESH_PERIOD } else { RETRY_PERIOD };
            self.0.insert(reference, (due, found));
        }
        is_any_due
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    fn read_keys(keys: &[&str]) -> Result<Access, String> {
        let data = keys.iter().map(|key| (key.to_string(), ByteString(b"hush\n".into()))).collect();
        read("s", Secret { data: Some(data), ..Secret::default() })
    }

    #[test]
    fn a_secret_s_fault_is_named_and_its_values_never_are() {
        for (key, mention) in [("accessKey", "no key that Rouse reads"), ("AWS_ACCESS_KEY_ID", "add the other")] {
            let complaint = read_keys(&[key]).unwrap_err();
            assert!(complaint.contains(mention) && !complaint.contains("hush"), "{complaint}");
        }
        let access = read_keys(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]).unwrap();
        assert_eq!(access.redact("`hush` is unknown".into()), "`[hidden]` is unknown");
    }
}
