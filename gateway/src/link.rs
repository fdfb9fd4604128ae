//! The stream to the pool: demand goes up, and catalogues come down. While the pool is away, the last routes stay in
//! use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_api::DEMAND_HEARTBEAT;
use rouse_api::rpc::KeyUses;
use rouse_api::rpc::pool_client::PoolClient;
use tonic::Status;
use tonic::transport::Channel;

use crate::admission::Admission;
use crate::queue::Queues;

/// A request that has to wait is reported at once. Other changes of demand are reported no more often than this.
const REPORT_PERIOD: Duration = Duration::from_millis(20);
const TALLY_PERIOD: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const LOG_PERIOD: Duration = Duration::from_secs(30);

pub async fn run(mut pool: PoolClient<Channel>, queues: Arc<Queues>) {
    let mut logged = None;
    loop {
        let catalogues = queues.catalogue_changes();
        let cause = attach(&mut pool, &queues).await.err();
        if catalogues.has_changed().unwrap_or_default()
            || logged.is_none_or(|time: Instant| time.elapsed() > LOG_PERIOD)
        {
            tracing::warn!(cause = cause.as_ref().map(Status::message), "cannot reach the pool, and will keep trying");
            logged = Some(Instant::now());
        }
        tokio::time::sleep(RECONNECT_PAUSE).await;
    }
}

async fn attach(pool: &mut PoolClient<Channel>, queues: &Arc<Queues>) -> Result<(), Status> {
    let (source, mut changes, mut waiters) = (queues.clone(), queues.demand_changes(), queues.new_waiters());
    let demands = async_stream::stream! {
        loop {
            changes.mark_unchanged();
            yield source.demand();
            let changed = async {
                tokio::time::sleep(REPORT_PERIOD).await;
                tokio::time::timeout(DEMAND_HEARTBEAT, changes.changed()).await.ok();
            };
            tokio::select! { () = changed => {}, _ = waiters.changed() => {} }
        }
    };
    let mut catalogues = pool.attach(demands).await?.into_inner();
    while let Some(catalogue) = catalogues.message().await? {
        queues.apply(catalogue);
    }
    Ok(())
}

/// Never ends. While the pool is away, each gateway lets a key have its whole limits.
pub async fn tally(mut pool: PoolClient<Channel>, admission: Arc<Admission>) {
    let gateway = crate::new_id("");
    loop {
        let own = KeyUses { gateway: gateway.clone(), keys: admission.uses() };
        let others = tokio::time::timeout(TALLY_PERIOD, pool.tally(own)).await.ok().and_then(Result::ok);
        admission.set_uses_elsewhere(others.map(|it| it.into_inner().keys).unwrap_or_default());
        tokio::time::sleep(TALLY_PERIOD).await;
    }
}
