//! The Kubernetes operator: `Model`s and `GpuPool`s in; worker pods, status and events out.
//!
//! It runs the pool, and stands between that and the cluster. What is seen in the cluster becomes the
//! pool's setup through pure functions (`models`, `pools`, `pod`), and the pool's snapshot becomes status
//! through another (`status`). Only what differs is written. Ending it stops no worker.

mod allowed;
mod certificate;
mod cluster;
mod crd;
mod credentials;
mod health;
mod keys;
mod kind;
mod lease;
mod models;
mod pod;
mod pools;
mod provision;
mod reconcile;
mod report;
mod settings;
mod status;
mod tend;

use std::net::SocketAddr;
use std::sync::Arc;

use kube::Client;
use tokio::net::TcpListener;

pub use crd::crds;
pub use keys::add_key;
pub use settings::Settings;

use lease::Elector;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", cluster::explain(.0))]
    Api(kube::Error),
    #[error(transparent)]
    Keys(#[from] rouse_api::keys::KeysError),
    #[error("cannot make a certificate: {0}; check the chart's `domain` and `tls.extraNames`")]
    Certificate(rcgen::Error),
    #[error(transparent)]
    Identity(#[from] rouse_api::peers::IdentityError),
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, std::io::Error),
    #[error("the Lease could not be renewed, so another operator may be leading; check that the API server is well")]
    Deposed,
    #[error("one of the operator's tasks has ended; see the log above")]
    Stopped,
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Api(error)
    }
}

/// Waits to become the leader, and leads until `stop` ends.
pub async fn run(
    settings: Settings,
    identity: String,
    listen: SocketAddr,
    admin: TcpListener,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let (client, health) = (Client::try_default().await?, health::serve(admin));
    tokio::pin!(stop, health);
    let elected = async {
        let cluster = Arc::new(cluster::Cluster::new(client, settings, identity).await);
        let mut elector = Elector::new(cluster.clone());
        (cluster, elector.acquire().await, elector)
    };
    let (cluster, epoch, elector) = tokio::select! {
        elected = elected => elected,
        () = &mut stop => return Ok(()),
        () = &mut health => return Ok(()),
    };
    tracing::info!(epoch, "leading");
    let outcome = tokio::select! {
        outcome = reconcile::lead(cluster, epoch, listen) => outcome,
        () = elector.hold() => return Err(Error::Deposed),
        () = stop => Ok(()),
        () = health => Ok(()),
    };
    elector.release().await;
    outcome
}
