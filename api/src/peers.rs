//! How gateways, the pool and workers reach each other, and know who is calling.
//!
//! On one machine they use Unix sockets in a private folder. Over a network they use mutual TLS, under an authority that
//! signs nothing else, and a certificate's name says its holder's role.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::transport::server::{Connected, TcpConnectInfo};
use tonic::transport::{Channel, Endpoint, Uri};
use tonic::{Request, Status};

/// A connection that has been silent this long is tested, and given up if no answer comes in as long again. Nothing
/// else tells of a node that has lost its power, or of a process that is frozen.
pub const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// With the handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_HANDSHAKES: usize = 1024;
/// Accepting fails when descriptors run out, and only time mends that.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Gateway,
    Operator,
    Worker,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Operator => "operator",
            Self::Worker => "worker",
        }
    }

    /// In its certificate. No DNS knows it.
    pub fn host(self) -> String {
        format!("{}.rouse.internal", self.name())
    }

    fn server_name(self) -> ServerName<'static> {
        self.host().try_into().expect("it is a host name")
    }

    /// Refuses a call that has come over a network from anybody else.
    pub fn require<T>(self, request: &Request<T>) -> Result<(), Status> {
        let is_own = |certificate: &CertificateDer<'_>| {
            let parsed = ParsedCertificate::try_from(certificate);
            parsed.and_then(|parsed| rustls::client::verify_server_name(&parsed, &self.server_name())).is_ok()
        };
        let is_allowed = match request.extensions().get::<<TlsStream<TcpStream> as Connected>::ConnectInfo>() {
            Some(tls) => tls.peer_certs().is_some_and(|chain| chain.first().is_some_and(is_own)),
            None => request.extensions().get::<TcpConnectInfo>().is_none(),
        };
        let refusal = || format!("this call needs the certificate of the role `{}`; check --peer-certs", self.name());
        if is_allowed { Ok(()) } else { Err(Status::permission_denied(refusal())) }
    }
}

/// The files of an identity, as a Secret names them.
pub const IDENTITY_FILES: [&str; 3] = ["tls.crt", "tls.key", "ca.crt"];

#[derive(Debug, thiserror::Error)]
#[error(
    "these are not a certificate, its key and its authority: {0}; delete their Secret, and the operator makes another"
)]
pub struct IdentityError(String);

/// One role's certificate, and the authority whose others it trusts.
#[derive(Clone)]
pub struct Identity {
    server: TlsAcceptor,
    client: TlsConnector,
}

impl Identity {
    /// From the contents of [`IDENTITY_FILES`].
    pub fn from_pem([certificate, key, authority]: [&[u8]; 3]) -> Result<Self, IdentityError> {
        let build = || -> Result<Self, Box<dyn std::error::Error>> {
            let (chain, key) =
                (vec![CertificateDer::from_pem_slice(certificate)?], PrivateKeyDer::from_pem_slice(key)?);
            let mut roots = RootCertStore::empty();
            roots.add(CertificateDer::from_pem_slice(authority)?)?;
            let (roots, provider) = (Arc::new(roots), Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
            let (callers, versions) = (
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()),
                [&rustls::version::TLS13],
            );
            let server = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&versions)?
                .with_client_cert_verifier(callers.build()?)
                .with_single_cert(chain.clone(), key.clone_key())?;
            let client = ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(&versions)?
                .with_root_certificates(roots)
                .with_client_auth_cert(chain, key)?;
            Ok(Self { server: Arc::new(server).into(), client: Arc::new(client).into() })
        };
        build().map_err(|error| IdentityError(error.to_string()))
    }
}

/// The connections of those who have a certificate of the same authority.
pub fn accept(
    listener: TcpListener,
    identity: watch::Receiver<Identity>,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> + Send + 'static {
    let arrivals = futures::stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok(arrival) => return Some((arrival, listener)),
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            sleep(ACCEPT_PAUSE).await;
        }
    });
    let handshakes = arrivals.map(move |(stream, from)| {
        stream.set_nodelay(true).ok();
        let handshake = timeout(CONNECT_TIMEOUT, identity.borrow().server.accept(stream));
        async move { handshake.await?.inspect_err(|error| tracing::debug!(%from, %error, "refused a connection")) }
    });
    handshakes.buffer_unordered(MAX_HANDSHAKES).filter(|outcome| std::future::ready(outcome.is_ok()))
}

/// Makes connections, with TLS if it has an identity. Each is made with the latest.
#[derive(Clone, Default)]
pub struct Dialer(pub Option<watch::Receiver<Identity>>);

impl Dialer {
    /// It connects when it is first used, and again after a break.
    pub fn channel(&self, address: &str, peer: Role) -> Result<Channel, tonic::transport::Error> {
        let endpoint = Endpoint::from_shared(address.to_owned())?;
        let endpoint = endpoint.http2_keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(KEEP_ALIVE);
        let Some(identity) = self.0.clone() else {
            return Ok(endpoint.connect_timeout(CONNECT_TIMEOUT).connect_lazy());
        };
        Ok(endpoint.connect_with_connector_lazy(tower::service_fn(move |address: Uri| {
            let tls = identity.borrow().client.clone();
            let connect = async move {
                let stream = TcpStream::connect(address.authority().map_or("", |it| it.as_str())).await?;
                stream.set_nodelay(true)?;
                tls.connect(peer.server_name(), stream).await.map(TokioIo::new)
            };
            async { timeout(CONNECT_TIMEOUT, connect).await? }
        })))
    }
}
