//! A worker as a pod: one task creates it, talks to it, and deletes it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DeleteParams;
use kube::runtime::reflector::ObjectRef;
use rouse_api::peers::Dialer;
use rouse_api::{WORKER_PORT, error_chain};
use rouse_pool::machine::Stall;
use rouse_pool::{Announcements, Clearing, Launcher, Link, Start};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::cluster::{Cluster, RETRY_PAUSE, Watched, apply, call, explain, has_status};
use crate::pod::{self, Key, Obstacle};
use crate::pools::{Plan, avoided};

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A worker that runs, and has not answered for this long, is given up.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);
/// One that hangs will finish no request, and only holds its device.
const LOST_GRACE_SECONDS: u32 = 5;
/// How long a pod's creation or deletion may take to show. On a node that is down, a deletion never does.
const NEWS_TIMEOUT: Duration = Duration::from_secs(30);
/// The nodes of this many pods that have ended are remembered, for the caches that they left.
const MAX_REMEMBERED: usize = 4096;

#[derive(Clone)]
pub struct Pods {
    pub cluster: Arc<Cluster>,
    pub watched: Watched<Pod>,
    pub dialer: Dialer,
    pub plans: watch::Receiver<Vec<Plan>>,
    pub announcements: Announcements,
    pub clearing: watch::Sender<Option<Clearing>>,
    /// Every worker that has a task, and why the API server will not create its pod.
    pub tended: watch::Sender<BTreeMap<Key, Option<Obstacle>>>,
    /// By group: why its latest worker ended before it had answered, and when.
    pub crashes: watch::Sender<BTreeMap<String, (String, Timestamp)>>,
    pub former_nodes: Arc<Mutex<lru::LruCache<String, String>>>,
}

impl Launcher for Pods {
    fn start(&mut self, link: Link) -> Start {
        let (pods, key) = (self.clone(), (link.group.clone(), link.number));
        let name = pod::name(&self.cluster.settings, &key);
        self.tended.send_modify(|tended| drop(tended.insert(key.clone(), None)));
        let worker = Worker { pods, link, key, name: name.clone(), has_answered: AtomicBool::new(false) };
        Start { pid: Arc::default(), pod: name, life: worker.tend().boxed() }
    }
}

impl Pods {
    fn get(&self, name: &str) -> Option<Arc<Pod>> {
        self.watched.store.get(&ObjectRef::new(name).within(&self.cluster.settings.namespace))
    }

    /// Left out, `grace_period_seconds` is the pod's own.
    pub async fn delete(&self, name: &str, grace_period_seconds: Option<u32>) -> kube::Result<()> {
        let params = DeleteParams { grace_period_seconds, ..DeleteParams::default() };
        let outcome = call(self.cluster.api::<Pod>().delete(name, &params)).await;
        outcome.map(drop).or_else(|error| if has_status(&error, 404) { Ok(()) } else { Err(error) })
    }

    fn node_of(&self, name: &str) -> Option<String> {
        let current = self.get(name).and_then(|pod| pod::node(&pod).map(str::to_owned));
        current.or_else(|| self.former_nodes.lock().unwrap_or_else(PoisonError::into_inner).get(name).cloned())
    }
}

struct Worker {
    pods: Pods,
    link: Link,
    key: Key,
    name: String,
    has_answered: AtomicBool,
}

impl Worker {
    async fn tend(self) -> String {
        let (cause, was_stopped) = tokio::select! {
            cause = self.live() => (cause, false),
            is_dismissed = self.link.dismissed() => match is_dismissed {
                true => ("it was stopped".to_owned(), true),
                false => return String::new(),
            },
        };
        if !was_stopped && !self.link.is_found && !self.has_answered.load(Ordering::Relaxed) {
            self.pods
                .crashes
                .send_modify(|all| drop(all.insert(self.key.0.clone(), (cause.clone(), Timestamp::now()))));
        }
        if let Some(node) = self.pods.node_of(&self.name) {
            let mut nodes = self.pods.former_nodes.lock().unwrap_or_else(PoisonError::into_inner);
            nodes.put(self.name.clone(), node);
            if nodes.len() > MAX_REMEMBERED {
                nodes.pop_lru();
            }
        }
        // If this fails, the pod is a stray from here on, and is deleted as one.
        self.pods.delete(&self.name, (!was_stopped).then_some(LOST_GRACE_SECONDS)).await.ok();
        if was_stopped {
            // Its successor could not have its device before then.
            timeout(NEWS_TIMEOUT, self.until(|pod| pod.is_none().then_some(()))).await.ok();
        }
        tracing::info!(pod = self.name, cause, "worker ended");
        self.pods.tended.send_modify(|tended| drop(tended.remove(&self.key)));
        cause
    }

    async fn until<T>(&self, found: impl Fn(Option<&Pod>) -> Option<T>) -> T {
        let mut watched = self.pods.watched.clone();
        loop {
            if let Some(outcome) = found(self.pods.get(&self.name).as_deref()) {
                return outcome;
            }
            watched.changed().await;
        }
    }

    /// Returns why the worker is lost.
    async fn live(&self) -> String {
        let uid = if self.link.is_found { None } else { self.create().await };
        let end = async {
            if !self.link.is_found {
                timeout(NEWS_TIMEOUT, self.until(|pod| pod.map(drop))).await.ok();
            }
            let ending = |pod: &Pod| {
                let (cause, log) = pod::ending(pod)?;
                log.inspect(|log| tracing::warn!(pod = self.name, "the end of a worker's log:\n{log}"));
                Some(cause)
            };
            self.until(|pod| pod.map_or_else(|| Some("its pod was deleted".to_owned()), ending)).await
        };
        tokio::select! { cause = end => cause, cause = self.talk(uid) => cause }
    }

    /// Tries until it has worked, and returns the pod's UID.
    async fn create(&self) -> Option<String> {
        let (Cluster { settings, owner, .. }, began) = (&*self.pods.cluster, Timestamp::now());
        loop {
            let plan = self.pods.plans.borrow().iter().find(|plan| plan.group.name == self.key.0).cloned();
            let obstacle = match plan.and_then(|plan| Some((plan.template?, plan.group.fleet))) {
                None => Some(Obstacle {
                    stall: Stall::Broken,
                    cause: "its spec is wrong; see its status".into(),
                    since: None,
                }),
                Some((template, fleet)) => {
                    let near = self.link.near.iter().filter(|_| fleet.workers_per_node > 1);
                    let mut near: Vec<String> = near.filter_map(|pod| self.pods.node_of(pod)).collect();
                    near.sort();
                    near.dedup();
                    let clearing = self.pods.clearing.borrow().clone();
                    let pod = template.pod(settings, owner, &self.key, &near, avoided(clearing.as_ref(), &self.key.0));
                    match apply(&self.pods.cluster.api::<Pod>(), &self.name, serde_json::json!(pod)).await {
                        Ok(pod) => {
                            tracing::info!(pod = self.name, "worker created");
                            self.note(None);
                            return pod.uid();
                        }
                        Err(error) => Some(refusal(&error, began)),
                    }
                }
            };
            self.note(obstacle);
            sleep(RETRY_PAUSE).await;
        }
    }

    fn note(&self, obstacle: Option<Obstacle>) {
        self.pods.tended.send_modify(|tended| drop(tended.insert(self.key.clone(), obstacle)));
    }

    async fn talk(&self, uid: Option<String>) -> String {
        let mut announcements = self.pods.announcements.subscribe();
        let announced = async {
            loop {
                let own =
                    announcements.borrow_and_update().iter().find(|it| Some(&it.pod_uid) == uid.as_ref()).cloned();
                match own.and_then(|it| it.ip.parse().ok()) {
                    Some(ip) => return ip,
                    None => drop(announcements.changed().await),
                }
            }
        };
        let ip = tokio::select! { ip = announced => ip, ip = self.until(|pod| pod::ip(pod?)?.parse().ok()) => ip };
        let (address, mut silent_since) = (format!("https://{}", SocketAddr::new(ip, WORKER_PORT)), Instant::now());
        loop {
            let mut has_answered = false;
            let greet = || {
                has_answered = true;
                self.has_answered.store(true, Ordering::Relaxed);
                self.pods.crashes.send_modify(|all| drop(all.remove(&self.key.0)));
            };
            let cause =
                self.link.converse(&self.pods.dialer, &address, greet).await.err().map(|error| error_chain(&*error));
            if has_answered {
                silent_since = Instant::now();
            } else if silent_since.elapsed() > SILENCE_TIMEOUT {
                return format!("the operator cannot reach it at {address}: {}", cause.unwrap_or_default());
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }
}

fn refusal(error: &kube::Error, began: Timestamp) -> Obstacle {
    let said = explain(error);
    tracing::warn!("cannot create a worker's pod: {said}");
    let (stall, remedy, since) = if said.contains("exceeded quota") {
        (Stall::NoRoom, "raise the quota", Some(began))
    } else if [400, 403, 422].iter().any(|code| has_status(error, *code)) {
        (Stall::Broken, "change the pool's spec, or what the namespace allows", None)
    } else {
        (Stall::Broken, "check the API server and its admission webhooks", Some(began))
    };
    Obstacle { stall, cause: format!("a pod is refused ({said}); {remedy}"), since }
}
