//! The leader's work: it keeps the pool's setup in step with the cluster, and the status with the pool.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, NodeStatus, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::core::{ApiResource, DeserializeGuard};
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use rouse_api::peers::{self, Dialer};
use rouse_pool::{Definition, Found, Group, Pool};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, RETRY_PAUSE, Watched, explain};
use crate::crd::{GpuPool, Model};
use crate::credentials::Credentials;
use crate::kind::Kind;
use crate::models::{self, Verdict};
use crate::pools::{self, Offer, Plan, Sight};
use crate::report::Writer;
use crate::tend::Pods;
use crate::{Error, pod, provision};

/// Timeouts pass, and Secrets fall due, without any news.
const TICK: Duration = Duration::from_secs(1);
/// News comes in bursts, and each pass looks at everything.
const PAUSE: Duration = Duration::from_millis(20);

fn publish<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|old| std::mem::replace(old, value) != *old);
}

struct PoolLoop {
    pods: Pods,
    pools: Watched<DeserializeGuard<GpuPool>>,
    nodes: Watched<Node>,
    epoch: u64,
    plans: watch::Sender<Vec<Plan>>,
    groups: watch::Sender<Vec<Group>>,
    offers: watch::Sender<Vec<Offer>>,
    kinds: watch::Sender<BTreeSet<Kind>>,
}

impl PoolLoop {
    fn pass(&self, pods: Vec<Arc<Pod>>) {
        let refusals =
            self.pods.tended.borrow().iter().filter_map(|(key, it)| Some((key.clone(), it.clone()?))).collect();
        let pools = self.pools.store.state().iter().filter_map(|pool| pool.0.clone().ok()).collect();
        let sight = Sight {
            pools,
            kinds: self.kinds.borrow().clone(),
            clearing: self.pods.clearing.borrow().clone(),
            nodes: self.nodes.store.state(),
            pods,
            refusals,
            crashes: self.pods.crashes.borrow().clone(),
            now: Timestamp::now(),
            epoch: self.epoch,
        };
        let plans = pools::plan(&self.pods.cluster.settings, &sight);
        let groups = plans.iter().map(|plan| plan.group.clone()).collect();
        let offers = plans.iter().filter_map(|plan| plan.offer.clone()).collect();
        publish(&self.plans, plans);
        publish(&self.groups, groups);
        publish(&self.offers, offers);
    }

    async fn follow(&self) {
        let (mut pools, mut nodes) = (self.pools.clone(), self.nodes.clone());
        let (mut pods, mut tended) = (self.pods.watched.clone(), self.pods.tended.subscribe());
        let mut clearing = self.pods.clearing.subscribe();
        loop {
            let news = async {
                tokio::select! { _ = clearing.changed() => {}, () = pools.changed() => {}, () = nodes.changed() => {}, () = pods.changed() => {}, _ = tended.changed() => {} }
            };
            timeout(TICK, news).await.ok();
            self.pass(self.pods.watched.store.state());
            sleep(PAUSE).await;
        }
    }

    /// Writes each pool's status, and deletes the pods that no task tends, such as one that the last
    /// leader created as it ended.
    async fn write(&self, writer: &Writer) {
        let (resource, mut written) = (ApiResource::erase::<GpuPool>(&()), HashMap::new());
        loop {
            sleep(TICK / 2).await;
            let (plans, mut earlier) = (self.plans.borrow().clone(), std::mem::take(&mut written));
            for pool in self.pools.store.state() {
                let plan = plans.iter().find(|plan| plan.group.name == pool.name_any());
                let (Ok(pool), Some(status)) = (&pool.0, plan.and_then(|plan| plan.status.clone())) else { continue };
                // The watch may not have brought the last write yet.
                let write = (pool.resource_version(), status);
                let is_current =
                    pool.status.as_ref() == Some(&write.1) || earlier.remove(&pool.uid()).as_ref() == Some(&write);
                if is_current || writer.write_status(&resource, &pool.object_ref(&()), &write.1).await {
                    written.insert(pool.uid(), write);
                }
            }
            for pod in self.pods.watched.store.state() {
                let is_tended = pod::key(&pod).is_some_and(|key| self.pods.tended.borrow().contains_key(&key));
                if !is_tended
                    && pod.metadata.deletion_timestamp.is_none()
                    && let Err(error) = self.pods.delete(&pod.name_any(), None).await
                {
                    tracing::warn!(pod = pod.name_any(), "cannot delete a stray pod: {}", explain(&error));
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }
}

struct ModelLoop {
    cluster: Arc<Cluster>,
    models: Watched<DeserializeGuard<Model>>,
    offers: watch::Receiver<Vec<Offer>>,
    credentials: Credentials,
    definitions: watch::Sender<Vec<Definition>>,
    verdicts: watch::Sender<Vec<Verdict>>,
}

impl ModelLoop {
    async fn pass(&mut self, pools: &PoolLoop, has_news: bool) {
        let seen = self.models.store.state();
        let is_refreshed =
            self.credentials.refresh(&self.cluster.client, seen.iter().filter_map(models::secret_of).collect()).await;
        if has_news || is_refreshed {
            let access = |reference: &_| self.credentials.get(reference);
            let (definitions, verdicts) = models::judge(
                seen,
                &self.offers.borrow(),
                &self.cluster.settings.allowed,
                access,
                &self.definitions.borrow(),
            );
            // The groups that a definition names must be there before it.
            let kinds = models::kinds(&definitions);
            if pools.kinds.send_replace(kinds.clone()) != kinds {
                pools.pass(pools.pods.watched.store.state());
            }
            publish(&self.definitions, definitions);
            publish(&self.verdicts, verdicts);
        }
    }

    async fn follow(&mut self, pools: &PoolLoop) {
        loop {
            let news = async {
                tokio::select! { () = self.models.changed() => {}, _ = self.offers.changed() => {} }
            };
            let has_news = timeout(TICK, news).await.is_ok();
            self.pass(pools, has_news).await;
            sleep(5 * PAUSE).await;
        }
    }
}

/// Ends only with an error.
pub async fn lead(cluster: Arc<Cluster>, epoch: u64, listen: SocketAddr) -> Result<(), Error> {
    let (mut tasks, client, all) = (JoinSet::new(), || cluster.client.clone(), Config::default);
    let (identity, is_provided) = tokio::join!(provision::identity(&cluster), provision::once(&cluster));
    let identity = watch::Sender::new(identity);
    let ours = all().labels(&format!("{}={}", pod::OPERATOR, cluster.settings.name));
    let keep_devices = |node: &mut Node| {
        node.status =
            Some(NodeStatus { allocatable: node.status.take().and_then(|it| it.allocatable), ..NodeStatus::default() });
        node.metadata.annotations = None;
    };
    let plans = watch::Sender::default();
    let pods = Pods {
        cluster: cluster.clone(),
        watched: Watched::new(&mut tasks, cluster.api(), ours, |_| {}).await,
        dialer: Dialer(Some(identity.subscribe())),
        plans: plans.subscribe(),
        announcements: watch::Sender::default(),
        clearing: watch::Sender::default(),
        tended: watch::Sender::default(),
        crashes: watch::Sender::default(),
        former_nodes: Arc::new(Mutex::new(lru::LruCache::unbounded())),
    };
    let pool_loop = PoolLoop {
        pools: Watched::new(&mut tasks, Api::all(client()), all(), |_| {}).await,
        nodes: Watched::new(&mut tasks, Api::all(client()), all(), keep_devices).await,
        pods: pods.clone(),
        epoch,
        plans,
        groups: watch::Sender::default(),
        offers: watch::Sender::default(),
        kinds: watch::Sender::default(),
    };
    let mut model_loop = ModelLoop {
        cluster: cluster.clone(),
        models: Watched::new(&mut tasks, Api::all(client()), all(), |_| {}).await,
        offers: pool_loop.offers.subscribe(),
        credentials: Credentials::default(),
        definitions: watch::Sender::default(),
        verdicts: watch::Sender::default(),
    };
    let found = pods.watched.store.state();
    pool_loop.pass(found.clone());
    model_loop.pass(&pool_loop, true).await;

    let pool = Pool {
        models: model_loop.definitions.subscribe(),
        groups: pool_loop.groups.subscribe(),
        epoch,
        found: found.iter().filter_map(|pod| pod::key(pod)).map(|(group, number)| Found { group, number }).collect(),
        announcements: pods.announcements.clone(),
        clearing: pods.clearing.clone(),
        launcher: Box::new(pods),
        cache: None,
        usage_folder: cluster.settings.usage_folder.clone(),
        snapshots: watch::Sender::default(),
    };
    let (writer, verdicts, snapshots) =
        (Writer::new(cluster.clone()), model_loop.verdicts.subscribe(), pool.snapshots.subscribe());
    let listener = TcpListener::bind(listen).await.map_err(|error| Error::Listen(listen, error))?;
    let connections = peers::accept(listener, identity.subscribe());
    // The pool takes on the pods that were found when it is first polled, and so before any looks like a stray.
    tokio::select! {
        biased;
        () = pool.run(connections, std::future::pending()) => {}
        () = pool_loop.follow() => {}
        () = pool_loop.write(&writer) => {}
        () = model_loop.follow(&pool_loop) => {}
        () = writer.follow_models(verdicts, snapshots) => {}
        () = provision::keep(&cluster, is_provided, &identity) => {}
        _ = tasks.join_next() => {}
    }
    Err(Error::Stopped)
}
