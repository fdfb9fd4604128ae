//! How clients reach a server: TLS, keys and host names.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use reqwest::{Certificate, Client, Version};
use serde_json::{Value, json};

use crate::harness::*;

/// Writes a new certificate and its key, and returns the certificate.
fn certify(folder: &Path) -> Certificate {
    let made = rcgen::generate_simple_self_signed(["models.test".to_owned(), "*.models.test".to_owned()]).unwrap();
    fs::write(folder.join("crt"), made.cert.pem()).unwrap();
    fs::write(folder.join("key"), made.signing_key.serialize_pem()).unwrap();
    Certificate::from_der(made.cert.der()).unwrap()
}

fn in_folder(folder: &Path, name: &str) -> String {
    folder.join(name).to_str().unwrap().to_owned()
}

#[tokio::test]
async fn https_is_served_in_both_versions_at_each_model_s_host_and_takes_a_new_certificate() {
    let folder = tempfile::tempdir().unwrap();
    let (first, [crt, key]) = (certify(folder.path()), ["crt", "key"].map(|name| in_folder(folder.path(), name)));
    let dotted = format!("v1.5={}", fixture("llama").display());
    let server = Server::tiny(&["--tls-cert", &crt, "--tls-key", &key, "--domain", "Models.Test", &dotted]).await;
    let address: SocketAddr = server.url.strip_prefix("https://").unwrap().parse().unwrap();
    let ask = async |trusted: &Certificate, version, host: &str| {
        let client = Client::builder().no_proxy().tls_certs_only([trusted.clone()]).resolve(host, address);
        let client = if version == Version::HTTP_2 { client } else { client.http1_only() }.build().unwrap();
        let request = client.post(format!("https://{host}:{}{CHAT}", address.port()));
        let response = request.json(&chat(json!({"model": null}))).send().await.ok()?;
        assert_eq!(response.version(), version);
        Some((response.status().as_u16(), response.json::<Value>().await.unwrap()["model"].take()))
    };
    for version in [Version::HTTP_11, Version::HTTP_2] {
        assert_eq!(ask(&first, version, "m.models.test").await, Some((200, json!("m"))));
        assert_eq!(ask(&first, version, "v1-5.models.test").await, Some((200, json!("v1.5"))));
        assert_eq!(ask(&first, version, "other.models.test").await, Some((404, Value::Null)));
        assert_eq!(ask(&first, version, "models.test").await, Some((400, Value::Null)));
    }
    let plain =
        Client::builder().no_proxy().build().unwrap().get(format!("http://{address}/health")).send().await.unwrap();
    assert!(plain.status() == 400 && plain.text().await.unwrap().contains("use https://"));

    fs::write(&key, rcgen::KeyPair::generate().unwrap().serialize_pem()).unwrap();
    eventually("the complaint", async || server.log().contains("cannot be used together").then_some(())).await;
    assert!(ask(&first, Version::HTTP_2, "m.models.test").await.is_some());
    let second = certify(folder.path());
    eventually("the new certificate", async || ask(&second, Version::HTTP_2, "m.models.test").await).await;
    assert_eq!(ask(&first, Version::HTTP_2, "m.models.test").await, None);

    let (succeeded, output) = run(&["serve", "org/m", "--tls-cert", &key, "--tls-key", &crt], &Vec::new()).await;
    assert!(!succeeded && output.contains("holds no certificate"), "{output}");
}

#[tokio::test]
async fn only_a_known_key_learns_or_wakes_anything_and_keys_share_no_prefix() {
    let folder = tempfile::tempdir().unwrap();
    let file = in_folder(folder.path(), "keys.yaml");
    let create = async |name| run(&["keys", "create", name, "--file", &file], &Vec::new()).await;
    let (_, one) = create("one").await;
    let only_one = fs::read_to_string(&file).unwrap();
    assert!(!only_one.contains(one.trim()) && create("one").await.1.contains("is taken"));
    let (server, client) = (Server::tiny(&["--api-keys", &file]).await, Client::builder().no_proxy().build().unwrap());

    server.refuses(CHAT, chat(json!({"model": "absent"})), 401, "Authorization: Bearer").await;
    for (path, status) in [
        ("/health", 200),
        ("/v1/models", 401),
        ("/status", 401),
        ("/metrics", 401),
        ("/models/x/v1/models", 401),
        ("/savings", 401),
        ("/models/m/wake", 401),
        ("/ui", 200),
    ] {
        assert_eq!(server.get(path).await.status(), status, "{path}");
    }
    let cached_tokens = async |key: &str| {
        let request = client.post(format!("{}{COMPLETIONS}", server.url)).bearer_auth(key.trim());
        let response =
            request.json(&json!({"model": "m", "prompt": vec![7; 40], "max_tokens": 1})).send().await.unwrap();
        response.json::<Value>().await.unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64()
    };
    assert_eq!(cached_tokens("rouse_wrong").await, None);
    let (_, listing) = run(&["ps", "--url", &server.url], &vec![("ROUSE_API_KEY", one.trim().to_owned())]).await;
    assert!(listing.contains("No worker is running"), "{listing}");
    assert_eq!([cached_tokens(&one).await, cached_tokens(&one).await], [Some(0), Some(39)]);

    let (_, two) = create("two").await;
    assert_eq!(eventually("the new key", async || cached_tokens(&two).await).await, 0);
    fs::write(&file, "keys: oops").unwrap();
    eventually("the complaint", async || server.log().contains("ignored a change of the API keys").then_some(())).await;
    assert!(cached_tokens(&two).await.is_some());
    fs::write(&file, only_one).unwrap();
    eventually("the key to be revoked", async || cached_tokens(&two).await.is_none().then_some(())).await;
}
