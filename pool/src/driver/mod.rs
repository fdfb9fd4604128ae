//! The task that runs a machine for each group: it performs each action, feeds the outcome back as an
//! event, and publishes the catalogue.

mod adapters;
mod clearing;
mod disks;
mod groups;
mod homes;
mod reading;
mod snapshot;
mod workers;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::Stream;
use futures::future::OptionFuture;
use rouse_api::ModelName;
use rouse_api::rpc::{Demand, DeviceReport};
use rouse_checkpoint::Cache;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tonic::transport::server::Connected;

use crate::describe::Assets;
use crate::machine::{Action, Event, GatewayId, Machine, WorkerId};
use crate::service::Service;
use crate::usage::{Books, Closing};
use crate::{Announcements, Clearing, Definition, Group, Launcher, Snapshot};
use adapters::Adapted;
use clearing::Clearer;
use homes::Tracked;
use workers::Hired;

/// Senders wait beyond this.
const MAX_MESSAGES: usize = 256;
/// Gateways keep their old routes until the workers that were found have reported, or for this long.
const TAKE_OVER_TIMEOUT: Duration = Duration::from_secs(3);
/// A catalogue costs time for every model. So readings are taken in batches, this far apart for each model that there is.
const READINGS_PAUSE: Duration = Duration::from_micros(50);
/// The group without workers, for models that may use no other.
const NOWHERE: usize = 0;

/// A worker, by the index of its group.
type WorkerKey = (usize, WorkerId);

pub(crate) enum Message {
    Event(usize, Event),
    Listening(WorkerKey, String, DeviceReport),
    /// `None` once the gateway has gone.
    Demand(GatewayId, Option<Demand>),
}

enum Read {
    Model(Box<reading::Reading>),
    Adapter(adapters::Reading),
}

/// A worker that an earlier pool has left.
pub struct Found {
    pub group: String,
    pub number: u64,
}

pub struct Pool {
    /// Both as they are now, and after each change. The groups of `found` must be among the first.
    pub models: watch::Receiver<Vec<Definition>>,
    pub groups: watch::Receiver<Vec<Group>>,
    /// Above that of every pool before it.
    pub epoch: u64,
    pub found: Vec<Found>,
    pub launcher: Box<dyn Launcher>,
    /// The workers' disk cache, if it is on this machine.
    pub cache: Option<Cache>,
    /// Where usage records go, if any are kept.
    pub usage_folder: Option<PathBuf>,
    pub snapshots: watch::Sender<Option<Arc<Snapshot>>>,
    pub announcements: Announcements,
    pub clearing: watch::Sender<Option<Clearing>>,
}

/// A group and its machine. One that is removed keeps its index, so that its numbers are not used again.
struct Unit {
    group: Group,
    machine: Machine,
}

struct Driver {
    pool: Pool,
    units: Vec<Unit>,
    models: BTreeMap<ModelName, Tracked>,
    adapters: BTreeMap<ModelName, Adapted>,
    workers: BTreeMap<WorkerKey, Hired>,
    demands: BTreeMap<GatewayId, Demand>,
    events: VecDeque<(usize, Event)>,
    assets: Arc<Assets>,
    books: Arc<Books>,
    readers: JoinSet<Read>,
    lives: JoinSet<(WorkerKey, String)>,
    clearer: Clearer,
    must_scan: bool,
    must_publish: bool,
    inbox: mpsc::Sender<Message>,
}

impl Pool {
    /// Serves gateways until `stop` ends. It returns once the launcher is done with every worker.
    pub async fn run<C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static>(
        self,
        connections: impl Stream<Item = std::io::Result<C>> + Send + 'static,
        stop: impl Future<Output = ()>,
    ) {
        let ((inbox, mut messages), assets) = (mpsc::channel(MAX_MESSAGES), Arc::new(Assets::new()));
        let books = Arc::new(Books::new(self.usage_folder.clone()));
        let service = Service {
            inbox: inbox.clone(),
            snapshots: self.snapshots.subscribe(),
            assets: assets.clone(),
            announcements: self.announcements.clone(),
            gateways_attached: 0.into(),
            tallies: Default::default(),
            books: books.clone(),
            captures: Default::default(),
        };
        let mut services = JoinSet::new();
        services.spawn(service.serve(connections));
        services.spawn(books.clone().keep());
        let _closing = Closing(books.clone());
        let mut driver = Driver::new(self, assets, books.clone(), inbox);
        let (mut silent_until, mut readings_at) = (Some(Instant::now() + TAKE_OVER_TIMEOUT), None);

        tokio::pin!(stop);
        loop {
            driver.settle().await;
            silent_until
                .take_if(|time| *time <= Instant::now() || driver.units.iter().all(|it| it.machine.has_taken_over()));
            if silent_until.is_none() && std::mem::take(&mut driver.must_publish) {
                driver.publish();
            }
            let deadline = driver
                .units
                .iter()
                .filter_map(|unit| unit.machine.next_deadline())
                .chain(silent_until)
                .chain(driver.clearer.due)
                .min();
            tokio::select! {
                Some(message) = messages.recv() => {
                    driver.receive(message);
                    // One catalogue then tells of all that has piled up.
                    for _ in 0..messages.len() {
                        messages.try_recv().into_iter().for_each(|message| driver.receive(message));
                    }
                }
                // One that was aborted ends with an error, which must not leave this branch out of the round.
                Some(first) = async {
                    OptionFuture::from(readings_at.map(tokio::time::sleep_until)).await;
                    driver.readers.join_next_with_id().await
                } => {
                    let rest = std::iter::from_fn(|| driver.readers.try_join_next_with_id());
                    let ended: Vec<_> = std::iter::once(first).chain(rest).flatten().collect();
                    for (task, read) in ended {
                        match read {
                            Read::Model(reading) => driver.take_reading(task, *reading),
                            Read::Adapter(reading) => driver.take_adapter_reading(task, reading),
                        }
                    }
                    let pause = READINGS_PAUSE * (driver.models.len() + driver.adapters.len()) as u32;
                    readings_at = Some(tokio::time::Instant::now() + pause);
                }
                Some(ended) = driver.lives.join_next() => {
                    let (key, cause) = ended.expect("a worker's task neither panics nor is aborted");
                    driver.take_exit(key, cause);
                }
                Ok(()) = driver.pool.models.changed() => driver.take_setup(true),
                Ok(()) = driver.pool.groups.changed() => driver.take_setup(false),
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {
                    driver.tell_all(&Event::Tick);
                }
                () = &mut stop => break,
            }
        }
        drop((services, messages, driver.workers));
        while driver.lives.join_next().await.is_some() {}
    }
}

impl Driver {
    fn new(pool: Pool, assets: Arc<Assets>, books: Arc<Books>, inbox: mpsc::Sender<Message>) -> Self {
        let mut driver = Self {
            pool,
            units: Vec::new(),
            models: BTreeMap::new(),
            adapters: BTreeMap::new(),
            workers: BTreeMap::new(),
            demands: BTreeMap::new(),
            events: VecDeque::new(),
            assets,
            books,
            readers: JoinSet::new(),
            lives: JoinSet::new(),
            clearer: Clearer::default(),
            must_scan: false,
            must_publish: true,
            inbox,
        };
        driver.add_unit(groups::nowhere());
        driver.take_setup(true);
        driver
    }

    fn tell(&mut self, unit: usize, event: Event) {
        self.events.push_back((unit, event));
        while let Some((unit, event)) = self.events.pop_front() {
            for action in self.units[unit].machine.handle(Instant::now(), event) {
                self.perform(unit, action);
            }
        }
    }

    fn tell_all(&mut self, event: &Event) {
        (0..self.units.len()).for_each(|unit| self.tell(unit, event.clone()));
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Event(unit, event) => {
                if let Event::Report(id, state) = &event {
                    self.note_cached((unit, *id), state);
                    self.note_adapters((unit, *id), state);
                }
                self.tell(unit, event);
            }
            Message::Listening(key, address, device) => {
                if let Some(hired) = self.workers.get_mut(&key) {
                    (hired.address, hired.device, self.must_publish) = (address, Some(device), true);
                }
            }
            Message::Demand(gateway, None) => {
                self.demands.remove(&gateway);
                self.tell_all(&Event::GatewayGone(gateway));
            }
            Message::Demand(gateway, Some(demand)) => {
                let known = demand.models.iter().filter_map(|it| Some((self.models.get(it.model.as_str())?, it)));
                let events = known.flat_map(|(tracked, it)| tracked.seats().map(move |seat| (tracked, seat, it)));
                let events: Vec<_> =
                    events.map(|(tracked, seat, it)| self.demand_at(tracked, seat, gateway, it)).collect();
                self.events.extend(events);
                self.note_adapter_demand(&demand);
                self.demands.insert(gateway, demand);
                self.tell_all(&Event::Heartbeat(gateway));
            }
        }
    }

    async fn settle(&mut self) {
        self.make_room();
        if self.must_publish {
            self.settle_adapters();
        }
        if std::mem::take(&mut self.must_scan) {
            self.scan_cache().await;
        }
        if self.must_publish {
            self.settle_homes();
            // A base may have moved.
            self.settle_adapters();
        }
    }

    fn perform(&mut self, unit: usize, action: Action) {
        self.must_publish = true;
        match action {
            Action::Describe(model) => self.start_reading(unit, model),
            Action::StartWorker(id) => self.hire((unit, id), false),
            Action::StopWorker(id) => self.workers.get(&(unit, id)).into_iter().for_each(Hired::dismiss),
            Action::Place { worker, sequence, orders } => self.order((unit, worker), sequence, orders),
            Action::Publish(_) => {}
        }
    }
}
