//! Talking to a server's admin routes.

use std::time::Duration;

use anyhow::{Context, anyhow};
use reqwest::{Method, Url};
use serde_json::Value;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Admin {
    /// The address of `rouse serve`, or a gateway's admin port
    #[arg(long, env = "ROUSE_URL", default_value = "http://127.0.0.1:8000")]
    url: String,

    /// For a server that asks for a key
    #[arg(long, env = "ROUSE_API_KEY", value_name = "KEY")]
    api_key: Option<String>,
}

impl Admin {
    pub fn remedy(&self) -> String {
        format!("no Rouse answers at {}; start `rouse serve`, or give its address with --url", self.url)
    }

    /// Without a `timeout`, it waits for as long as the server does.
    pub async fn call(&self, method: Method, path: &[&str], timeout: Option<Duration>) -> anyhow::Result<Value> {
        let base = self.url.trim_end_matches('/').trim_end_matches("/v1");
        let url = format!("{}{base}", if base.contains("://") { "" } else { "http://" });
        let mut url = Url::parse(&url).with_context(|| self.remedy())?;
        url.path_segments_mut().ok().with_context(|| self.remedy())?.pop_if_empty().extend(path);
        let request = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).build()?.request(method, url);
        let request = self.api_key.iter().fold(request, reqwest::RequestBuilder::bearer_auth);
        let request = timeout.into_iter().fold(request, reqwest::RequestBuilder::timeout);
        let fetch = async { request.send().await?.json::<Value>().await };
        let reply = fetch.await.map_err(reqwest::Error::without_url).with_context(|| self.remedy())?;
        match (reply["error"]["code"].as_str(), reply["error"]["message"].as_str()) {
            (Some("invalid_api_key"), _) => {
                Err(anyhow!("{} needs a key that it knows; give one with --api-key", self.url))
            }
            (Some("route_not_found"), _) => {
                Err(anyhow!("{} has no admin routes; give the admin port with --url", self.url))
            }
            (_, Some(message)) => Err(anyhow!("{message}")),
            _ => Ok(reply),
        }
    }
}
