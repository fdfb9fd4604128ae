//! Leader election. Each takeover raises the pool's epoch in the same write, so workers can fence off a
//! leader that does not know yet that it has been deposed.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::cluster::{Cluster, call, explain, has_status};

/// A Lease that has not changed for this long is free. Only this machine's clock is asked.
const DURATION: Duration = Duration::from_secs(15);
const RENEW_PERIOD: Duration = Duration::from_secs(3);
/// A leader gives up this long after its last renewal began, well before another could take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(12);
const POLL_PERIOD: Duration = Duration::from_millis(500);
const EPOCH: &str = "rouse.dev/epoch";

pub struct Elector {
    cluster: Arc<Cluster>,
    api: Api<Lease>,
    /// As it was last seen, and since when it is so.
    seen: (Option<Lease>, Instant),
    epoch: u64,
}

fn epoch_of(lease: &Lease) -> u64 {
    lease.annotations().get(EPOCH).and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

impl Elector {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { api: cluster.api(), cluster, seen: (None, Instant::now()), epoch: 0 }
    }

    async fn fetch(&self) -> kube::Result<Option<Lease>> {
        call(self.api.get_opt(&self.cluster.settings.deployment)).await
    }

    /// Fails if the Lease has changed since it was read.
    async fn write(&self, mut lease: Lease) -> kube::Result<()> {
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
        let (name, params) = (&self.cluster.settings.deployment, PostParams::default());
        if lease.resource_version().is_some() {
            return call(self.api.replace(name, &params, &lease)).await.map(drop);
        }
        (lease.metadata.name, lease.metadata.owner_references) =
            (Some(name.clone()), Some(vec![self.cluster.owner.clone()]));
        call(self.api.create(&params, &lease)).await.map(drop)
    }

    async fn try_acquire(&mut self) -> kube::Result<bool> {
        let (began, found) = (Instant::now(), self.fetch().await?);
        if found != self.seen.0 {
            self.seen = (found.clone(), Instant::now());
        }
        let mut lease = found.unwrap_or_default();
        if !["", &self.cluster.identity].contains(&holder(&lease)) && self.seen.1.elapsed() < DURATION {
            return Ok(false);
        }
        // The clock keeps it rising even if somebody deletes the Lease.
        self.epoch = (epoch_of(&lease) + 1).max(Timestamp::now().as_second().unsigned_abs());
        lease.annotations_mut().insert(EPOCH.into(), self.epoch.to_string());
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.cluster.identity.clone());
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        spec.acquire_time = Some(MicroTime(Timestamp::now()));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        self.write(lease).await?;
        self.seen.1 = began;
        Ok(true)
    }

    /// Returns the epoch.
    pub async fn acquire(&mut self) -> u64 {
        loop {
            match self.try_acquire().await {
                Ok(true) => return self.epoch,
                Err(error) if !has_status(&error, 409) => tracing::warn!("cannot take the Lease: {}", explain(&error)),
                _ => {}
            }
            sleep(POLL_PERIOD).await;
        }
    }

    /// Renews it, or gives it up. Returns whether it was still ours.
    async fn touch(&self, keeps: bool) -> kube::Result<bool> {
        let Some(mut lease) = self.fetch().await?.filter(|lease| epoch_of(lease) == self.epoch) else {
            return Ok(false);
        };
        lease.spec.get_or_insert_default().holder_identity.take_if(|_| !keeps);
        self.write(lease).await.map(|()| true)
    }

    /// Returns once it may have passed to another.
    pub async fn hold(&self) {
        let (mut renewed, mut pause) = (self.seen.1, RENEW_PERIOD);
        loop {
            sleep(pause).await;
            let began = Instant::now();
            match timeout_at(renewed + RENEW_DEADLINE, self.touch(true)).await {
                Ok(Ok(true)) => (renewed, pause) = (began, RENEW_PERIOD),
                Ok(Err(error)) if renewed.elapsed() < RENEW_DEADLINE => {
                    tracing::warn!("cannot renew the Lease: {}", explain(&error));
                    pause = POLL_PERIOD;
                }
                _ => return,
            }
        }
    }

    /// So that the next leader need not wait for it to run out.
    pub async fn release(&self) {
        timeout(RENEW_PERIOD, self.touch(false)).await.ok();
    }
}
