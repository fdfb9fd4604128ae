//! `rouse gateway`, and the flags that it shares with `rouse serve`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use futures::future::OptionFuture;
use rouse_api::ModelName;
use rouse_api::keys::Keys;
use rouse_api::peers::Dialer;
use rouse_gateway::{Certificate, Front};
use tokio::net::TcpListener;

use crate::follow::{self, Files};
use crate::signals::Signals;
use crate::units;

#[derive(clap::Args)]
pub struct Api {
    /// The address of the HTTP API; :PORT is every address
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
    listen: String,

    /// Ask for one of the keys in this file, which `rouse keys create` writes
    #[arg(long, value_name = "FILE")]
    api_keys: Option<PathBuf>,

    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Give each model the host name NAME.DOMAIN
    #[arg(long, value_parser = domain)]
    domain: Option<String>,

    /// The memory that requests may hold while they wait or run. Beyond it, they get 429
    #[arg(long, value_name = "SIZE", default_value = "384MiB", value_parser = units::size)]
    queue_memory: ByteSize,

    /// Log a line for each request, with its key's name, outcome, tokens and phases, and nothing of its content
    #[arg(long)]
    access_log: bool,
}

pub fn domain(text: &str) -> Result<String, &'static str> {
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    name.parse::<ModelName>()
        .map(|_| name)
        .map_err(|_| "use a host name without a scheme or a port, such as models.example.com")
}

/// `:PORT` is every address, of IPv6 too where the machine has that.
pub async fn bind(address: &str, flag: &str) -> anyhow::Result<TcpListener> {
    let bound = match address.strip_prefix(':').and_then(|port| port.parse::<u16>().ok()) {
        Some(port) => {
            TcpListener::bind(
                &[(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()] as &[SocketAddr]
            )
            .await
        }
        None => TcpListener::bind(address).await,
    };
    bound.map_err(|error| anyhow!("cannot listen on {address}: {error}; choose another address with {flag}"))
}

impl Api {
    pub fn gateway(&self, pool: &str, dialer: Dialer) -> anyhow::Result<rouse_gateway::Gateway> {
        ensure!(
            self.queue_memory >= ByteSize::mib(32),
            "--queue-memory must hold the largest request; use 32MiB or more"
        );
        let gateway = rouse_gateway::Gateway::new(pool, dialer, self.queue_memory.as_u64() as usize, self.access_log);
        gateway.context("--operator must be a URL such as https://HOST:PORT")
    }

    pub async fn open(&self) -> anyhow::Result<(TcpListener, Front)> {
        let mut front = Front { domain: self.domain.clone(), ..Front::default() };
        if let Some(path) = self.api_keys.clone() {
            let files = Files { what: "the API keys", paths: vec![path.clone()] };
            let explain = move || format!("cannot use {}", path.display());
            front.keys = Some(files.follow(move |contents, _| Keys::read(&contents[0]).with_context(&explain)).await?);
        }
        if let Some((chain, key)) = self.tls_cert.clone().zip(self.tls_key.clone()) {
            let files = Files { what: "the certificate", paths: vec![chain, key] };
            front.certificate = Some(files.follow(|pem, _| Ok(Certificate::from_pem(&pem[0], &pem[1])?)).await?);
        }
        let listener = bind(&self.listen, "--listen").await?;
        let address = listener.local_addr()?;
        if front.keys.is_none() && !address.ip().is_loopback() {
            tracing::warn!("anyone who can reach {address} can use these models; ask for keys with --api-keys");
        }
        Ok((listener, front))
    }

    pub fn url(&self, listener: &TcpListener) -> std::io::Result<String> {
        Ok(format!("{}://{}", if self.tls_cert.is_some() { "https" } else { "http" }, listener.local_addr()?))
    }
}

#[derive(clap::Args)]
pub struct Gateway {
    /// The operator's address
    #[arg(long, value_name = "URL")]
    operator: String,

    /// The folder with the tls.crt, tls.key and ca.crt by which Rouse's parts know each other. The operator and its
    /// workers answer nobody without them
    #[arg(long, value_name = "DIR")]
    peer_certs: Option<PathBuf>,

    #[command(flatten)]
    api: Api,

    /// The address of /health, /ready, /status and /metrics, which has neither TLS nor keys
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9090")]
    admin_listen: String,

    /// After SIGTERM, take new connections for this long, while load balancers hear of it
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::time)]
    shutdown_delay: Duration,
}

impl Gateway {
    pub async fn run(self) -> anyhow::Result<()> {
        let (mut first, mut second) = (Signals::new()?, Signals::new()?);
        let (listener, front) = self.api.open().await?;
        let admin = bind(&self.admin_listen, "--admin-listen").await?;
        let identity = OptionFuture::from(self.peer_certs.as_deref().map(follow::identity)).await.transpose()?;
        let gateway = self.api.gateway(&self.operator, Dialer(identity))?;
        tracing::info!(admin = %admin.local_addr()?, "listening on {}", self.api.url(&listener)?);
        let stop = async {
            first.next().await;
            tracing::info!("finishing the requests in flight; signal again to stop at once");
        };
        let twice = async {
            second.next().await;
            second.next().await;
        };
        let front = Front { linger: self.shutdown_delay, ..front };
        tokio::select! { () = gateway.serve(listener, Some(admin), front, stop) => {}, () = twice => {} }
        Ok(())
    }
}
