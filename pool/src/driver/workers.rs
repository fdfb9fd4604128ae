//! The driver's side of each worker: starting it, and spelling out its orders.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use rouse_api::rpc::{self, Orders};
use tokio::sync::watch;

use super::{Driver, WorkerKey};
use crate::machine::{Event, Order};
use crate::{Link, Start};

pub struct Hired {
    pub pid: Arc<AtomicU32>,
    pub pod: String,
    /// Empty until it listens.
    pub address: String,
    pub device: Option<rpc::DeviceReport>,
    /// The placements that it has said are on disk.
    pub told_cached: Vec<u64>,
    /// As it last reported them.
    pub adapters: BTreeSet<String>,
    pub adapter_failures: BTreeSet<(String, u64)>,
    orders: watch::Sender<Orders>,
    stop: watch::Sender<bool>,
}

impl Hired {
    pub fn dismiss(&self) {
        self.stop.send_replace(true);
    }
}

impl Driver {
    pub(super) fn hire(&mut self, key @ (unit, id): WorkerKey, is_found: bool) {
        let (machine, group) = (&self.units[unit].machine, self.units[unit].group.name.clone());
        let claims = machine.workers().filter(|worker| worker.id == id).flat_map(|worker| &worker.replicas);
        let wanted = claims.filter_map(|claim| self.models.get(&machine.models()[claim.model.0].spec.name));
        let near = wanted.flat_map(|tracked| tracked.cached_by.iter().cloned()).collect();

        let (orders, stop) = (watch::Sender::default(), watch::Sender::default());
        let Start { pid, pod, life } = self.pool.launcher.start(Link {
            group,
            number: id.number,
            is_found,
            near,
            key,
            epoch: self.pool.epoch,
            inbox: self.inbox.clone(),
            orders: orders.subscribe(),
            stop: stop.subscribe(),
        });
        self.lives.spawn(async move { (key, life.await) });
        self.workers.insert(
            key,
            Hired {
                pid,
                pod,
                address: String::new(),
                device: None,
                told_cached: Vec::new(),
                adapters: [].into(),
                adapter_failures: [].into(),
                orders,
                stop,
            },
        );
    }

    pub(super) fn take_exit(&mut self, key @ (unit, id): WorkerKey, cause: String) {
        self.workers.remove(&key);
        self.forget_disk(key);
        self.must_publish = true;
        self.tell(unit, Event::Exited(id, cause));
    }

    pub(super) fn order(&self, key @ (unit, _): WorkerKey, sequence: u64, orders: Vec<Order>) {
        // A placement whose version has not been read here is one that its worker knows already.
        let spell_out = |Order { placement, model, tier, allowance }| {
            let name = &self.units[unit].machine.models()[model.0].spec.name;
            let version = self.models.get(name).and_then(|tracked| tracked.versions.get(&allowance.version));
            rpc::Order {
                placement,
                tier: tier.into(),
                model: name.to_string(),
                allowance: Some(allowance),
                adapters: self.adapter_orders(name),
                access: version.map(|it| it.access.clone()),
                ..version.map(|it| it.described.recipe.order()).unwrap_or_default()
            }
        };
        let orders = Orders { epoch: self.pool.epoch, sequence, orders: orders.into_iter().map(spell_out).collect() };
        self.workers.get(&key).map(|worker| worker.orders.send_replace(orders));
    }
}
