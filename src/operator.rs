//! `rouse operator`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Context;
use rouse_operator::Settings;

use crate::gateway::bind;
use crate::signals::Signals;

const POOL_PORT: u16 = 7000;
const ADMIN_PORT: u16 = 9090;

#[derive(clap::Args)]
pub struct Operator {
    /// The file of settings that the chart writes
    #[arg(long, value_name = "FILE")]
    settings: PathBuf,

    /// Its pod's name, under which it holds the Lease
    #[arg(long, value_name = "NAME")]
    identity: String,

    /// Its pod's address. It answers probes at port 9090, and while it leads, gateways and workers at 7000
    #[arg(long, value_name = "IP")]
    listen: IpAddr,
}

impl Operator {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut signals = Signals::new()?;
        let read = || anyhow::Ok(serde_json::from_slice::<Settings>(&std::fs::read(&self.settings)?)?);
        let settings = read()
            .with_context(|| format!("cannot use {}; install the chart of this version", self.settings.display()))?;
        let admin = bind(&SocketAddr::new(self.listen, ADMIN_PORT).to_string(), "--listen").await?;
        Ok(rouse_operator::run(settings, self.identity, SocketAddr::new(self.listen, POOL_PORT), admin, signals.next())
            .await?)
    }
}
