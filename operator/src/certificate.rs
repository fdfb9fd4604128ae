//! The certificates that the operator makes: the API's where the user brings none, and those by which Rouse's parts know
//! each other. Each kind has an authority that lasts, under which they are renewed, so that `ca.crt` is trusted once.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, ResourceExt};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rouse_api::peers::{IDENTITY_FILES, Identity, Role};
use serde_json::{Value, json};

use crate::Error;
use crate::cluster::{Cluster, apply, call};

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 20 * 365;
const CERTIFICATE_DAYS: u32 = 365;
/// Annotations: the names that it was made for, and when it is due for renewal.
const NAMES: &str = "rouse.dev/names";
const RENEW_AT: &str = "rouse.dev/renew-at";

/// In PEM.
struct Pair {
    certificate: String,
    key: String,
}

fn params(name: &str, names: &[String], now: SystemTime, days: u32) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, name);
    // A client's clock may be behind.
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * days).into());
    Ok(params)
}

fn authority_params(now: SystemTime) -> Result<CertificateParams, rcgen::Error> {
    let mut params = params("Rouse authority", &[], now, AUTHORITY_DAYS)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn new_authority(now: SystemTime) -> Result<Pair, rcgen::Error> {
    let key = KeyPair::generate()?;
    Ok(Pair { certificate: authority_params(now)?.self_signed(&key)?.pem(), key: key.serialize_pem() })
}

fn issue(authority: &Pair, names: &[String], now: SystemTime) -> Result<Pair, rcgen::Error> {
    let (issuer, key) = (Issuer::new(authority_params(now)?, KeyPair::from_pem(&authority.key)?), KeyPair::generate()?);
    let mut params = params("Rouse", names, now, CERTIFICATE_DAYS)?;
    params.use_authority_key_identifier_extension = true;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    Ok(Pair { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
}

fn text(secret: &Secret, key: &str) -> Option<String> {
    String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok()
}

fn secret(pair: &Pair, authority: &Pair, annotations: Value) -> Value {
    let data = json!({"tls.crt": pair.certificate, "tls.key": pair.key, "ca.crt": authority.certificate});
    json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": {"annotations": annotations}, "stringData": data})
}

/// The Secret to write, unless the one that is there will do.
fn renewed(
    old: Option<&Secret>,
    authority: &Pair,
    names: &[String],
    now: SystemTime,
) -> Result<Option<Value>, rcgen::Error> {
    let is_good = |old: &Secret| {
        let renew_at = old.annotations().get(RENEW_AT).and_then(|time| time.parse::<Timestamp>().ok());
        renew_at.is_some_and(|time| now < SystemTime::from(time))
            && old.annotations().get(NAMES) == Some(&names.join(","))
            && text(old, "ca.crt").as_ref() == Some(&authority.certificate)
    };
    if old.is_some_and(is_good) {
        return Ok(None);
    }
    let renew_at = Timestamp::try_from(now + DAY * (CERTIFICATE_DAYS * 2 / 3)).unwrap_or(Timestamp::MAX);
    Ok(Some(secret(
        &issue(authority, names, now)?,
        authority,
        json!({NAMES: names.join(","), RENEW_AT: renew_at.to_string()}),
    )))
}

/// The one in the Secret of that name, or a new one.
async fn authority(api: &Api<Secret>, name: &str) -> Result<Pair, Error> {
    let stored = call(api.get_opt(name)).await?;
    if let Some(pair) =
        stored.and_then(|it| Some(Pair { certificate: text(&it, "tls.crt")?, key: text(&it, "tls.key")? }))
    {
        return Ok(pair);
    }
    let authority = new_authority(SystemTime::now()).map_err(Error::Certificate)?;
    apply(api, name, secret(&authority, &authority, json!({}))).await?;
    Ok(authority)
}

/// The Secret of that name, once it holds a good certificate.
async fn keep(api: &Api<Secret>, name: &str, authority: &Pair, names: &[String]) -> Result<Secret, Error> {
    let old = call(api.get_opt(name)).await?;
    match renewed(old.as_ref(), authority, names, SystemTime::now()).map_err(Error::Certificate)? {
        Some(new) => {
            Ok(apply(api, name, new).await.inspect(|_| tracing::info!(secret = name, "made a certificate"))?)
        }
        None => Ok(old.unwrap_or_default()),
    }
}

pub async fn provide(cluster: &Cluster) -> Result<(), Error> {
    let (api, Some(settings)) = (cluster.api::<Secret>(), &cluster.settings.certificate) else { return Ok(()) };
    keep(&api, &settings.secret, &authority(&api, &settings.authority_secret).await?, &settings.names).await.map(drop)
}

/// Returns the operator's own.
pub async fn provide_peers(cluster: &Cluster) -> Result<Identity, Error> {
    let (api, name) = (cluster.api::<Secret>(), |part: &str| format!("{}-peer-{part}", cluster.settings.name));
    let (authority, mut last) = (authority(&api, &name("authority")).await?, Secret::default());
    for role in [Role::Gateway, Role::Worker, Role::Operator] {
        last = keep(&api, &name(role.name()), &authority, &[role.host()]).await?;
    }
    let files = IDENTITY_FILES.map(|file| text(&last, file).unwrap_or_default());
    Ok(Identity::from_pem(files.each_ref().map(String::as_bytes))?)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    #[test]
    fn a_certificate_is_renewed_in_time_and_when_its_names_or_authority_change() {
        let (now, names) = (SystemTime::now(), ["a.test".to_owned(), "*.a.test".to_owned()]);
        let [authority, other] = [(); 2].map(|()| new_authority(now).unwrap());
        let mut stored: Secret =
            serde_json::from_value(renewed(None, &authority, &names, now).unwrap().unwrap()).unwrap();
        let data = stored.string_data.take().unwrap().into_iter();
        stored.data = Some(data.map(|(key, text)| (key, ByteString(text.into()))).collect());
        for (authority, names, days, is_due) in [
            (&authority, &names[..], 242, false),
            (&authority, &names[..], 244, true),
            (&authority, &names[..1], 0, true),
            (&other, &names[..], 0, true),
        ] {
            assert_eq!(
                renewed(Some(&stored), authority, names, now + DAY * days).unwrap().is_some(),
                is_due,
                "day {days}"
            );
        }
    }
}
