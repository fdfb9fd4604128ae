//! The thread that owns the device: it divides the memory, steps the serving models in turn, and sleeps
//! when none has work.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rouse_api::rpc::Usage;
use rouse_backend::Backend;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::guide::Nudge;
use crate::replica::Keepsake;
use crate::sequence::Sequence;
use crate::serving::Serving;
use crate::share::share;

/// With nothing to compute, how soon it looks again at requests that wait for memory, or measures.
const PAUSE: Duration = Duration::from_millis(50);
/// Measuring memory takes about a millisecond, so it is done this seldom between steps.
const MEASURE_PERIOD: Duration = Duration::from_secs(1);

/// A hang is seen over this many looks, so that time in which the whole process stood still counts for little.
const HANG_LOOKS: u32 = 4;
const IDLE: u64 = 0;

enum Command<B: Backend> {
    Reserve(u64, oneshot::Sender<()>),
    Install(Box<dyn Serving<B>>, watch::Sender<Usage>),
    Submit(Box<Sequence>),
    Nudge,
    Drain(bool),
    Remove(Option<oneshot::Sender<Keepsake>>, oneshot::Sender<()>),
    Release,
}

/// The way to the thread, which ends when the last of these is dropped. Admission bounds what is queued.
pub struct Engine<B: Backend> {
    commands: mpsc::Sender<(u64, Command<B>)>,
    /// The number of the round that the thread is in, or [`IDLE`].
    round: Arc<AtomicU64>,
}

/// A placement's planned memory on the device, until it is dropped.
pub struct Room<B: Backend> {
    engine: Engine<B>,
    placement: u64,
}

impl<B: Backend> Clone for Engine<B> {
    fn clone(&self) -> Self {
        Self { commands: self.commands.clone(), round: self.round.clone() }
    }
}

impl<B: Backend> Engine<B> {
    /// `ended` is cancelled when the thread ends, however it does. A fault of the device ends it.
    pub fn spawn(backend: Arc<B>, device_bytes: u64, ended: CancellationToken) -> std::io::Result<Self> {
        let ((sender, commands), round) = (mpsc::channel(), Arc::new(AtomicU64::new(IDLE)));
        let engine = Self { commands: sender, round: round.clone() };
        std::thread::Builder::new().name("engine".to_owned()).spawn(move || {
            let _guard = ended.drop_guard();
            Device { backend: &*backend, bytes: device_bytes, tenants: Vec::new() }.run(&commands, &round);
        })?;
        Ok(engine)
    }

    /// Ends once the thread has been in one round for that long.
    pub async fn hangs_for(&self, time: Duration) {
        let (mut seen, mut looks) = (IDLE, 0);
        while looks < HANG_LOOKS {
            tokio::time::sleep(time / HANG_LOOKS).await;
            let before = std::mem::replace(&mut seen, self.round.load(Ordering::Relaxed));
            looks = if seen == before && seen != IDLE { looks + 1 } else { 0 };
        }
    }

    /// Without the thread the worker is about to exit, so a command that is lost matters to nobody.
    fn send(&self, placement: u64, command: Command<B>) {
        self.commands.send((placement, command)).ok();
    }

    /// Waits until that much is really free: neighbours have left, or given their slabs back.
    pub async fn reserve(&self, placement: u64, bytes: u64) -> Room<B> {
        let (room, (grant, granted)) = (Room { engine: self.clone(), placement }, oneshot::channel());
        self.send(placement, Command::Reserve(bytes, grant));
        granted.await.ok();
        room
    }

    pub fn nudge(&self, placement: u64) -> Nudge {
        let engine = self.clone();
        Arc::new(move || engine.send(placement, Command::Nudge))
    }

    pub fn submit(&self, placement: u64, sequence: Sequence) {
        self.send(placement, Command::Submit(Box::new(sequence)));
    }
}

impl<B: Backend> Room<B> {
    pub fn install(&self, replica: Box<dyn Serving<B>>) -> watch::Receiver<Usage> {
        let (sender, usage) = watch::channel(replica.usage());
        self.engine.send(self.placement, Command::Install(replica, sender));
        usage
    }

    pub fn set_draining(&self, is_draining: bool) {
        self.engine.send(self.placement, Command::Drain(is_draining));
    }

    /// Drops the replica, which must have no requests left. Only if it `parks` is anything kept.
    pub async fn remove(&self, parks: bool) -> Keepsake {
        let ((keep, kept), (tell, removed)) = (oneshot::channel(), oneshot::channel());
        self.engine.send(self.placement, Command::Remove(parks.then_some(keep), tell));
        removed.await.ok();
        kept.await.unwrap_or_default()
    }
}

impl<B: Backend> Drop for Room<B> {
    fn drop(&mut self) {
        self.engine.send(self.placement, Command::Release);
    }
}

struct Tenant<B: Backend> {
    placement: u64,
    bytes: u64,
    /// Until it has its room.
    grant: Option<oneshot::Sender<()>>,
    serving: Option<(Box<dyn Serving<B>>, watch::Sender<Usage>)>,
}

struct Device<'a, B: Backend> {
    backend: &'a B,
    bytes: u64,
    /// In order of arrival.
    tenants: Vec<Tenant<B>>,
}

impl<B: Backend> Device<'_, B> {
    fn run(&mut self, commands: &mpsc::Receiver<(u64, Command<B>)>, round: &AtomicU64) {
        let (mut patience, mut measured_at) = (Duration::MAX, Instant::now());
        let mut number = IDLE;
        let mut begin_round = || {
            number += 1;
            round.store(number, Ordering::Relaxed);
        };
        loop {
            round.store(IDLE, Ordering::Relaxed);
            let first = match commands.recv_timeout(patience) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                Err(mpsc::RecvTimeoutError::Timeout) if !patience.is_zero() => {
                    self.warm_until(commands, &mut begin_round)
                }
                received => received.ok(),
            };
            begin_round();
            let is_quiet = first.is_none() && !patience.is_zero();
            first.into_iter().chain(commands.try_iter()).for_each(|(placement, command)| self.obey(placement, command));
            self.divide();

            let measures = is_quiet || patience.is_zero() && measured_at.elapsed() > MEASURE_PERIOD;
            let (mut has_stepped, mut has_requests) = (false, false);
            let has_trial = self.tenants.iter().flat_map(|it| &it.serving).any(|(it, _)| it.has_trial());
            for (replica, usage) in self.tenants.iter_mut().filter_map(|tenant| tenant.serving.as_mut()) {
                if self.backend.fault().is_some() {
                    break;
                }
                has_stepped |= (!has_trial || replica.has_trial()) && replica.step(self.backend);
                has_requests |= replica.requests() > 0;
                if measures {
                    replica.measure();
                }
                let latest = replica.usage();
                usage.send_if_modified(|reported| std::mem::replace(reported, latest) != latest);
            }
            if self.backend.fault().is_some() {
                return;
            }
            if measures || !patience.is_zero() {
                measured_at = Instant::now();
            }
            patience = match (has_stepped, has_requests || !is_quiet) {
                (true, _) => Duration::ZERO,
                (false, true) => PAUSE,
                (false, false) => Duration::MAX,
            };
        }
    }

    /// Warms the models until a command comes, unless one has a request or is on its way. Each slice is a round, since it can hang.
    fn warm_until(
        &mut self,
        commands: &mpsc::Receiver<(u64, Command<B>)>,
        mut begin_round: impl FnMut(),
    ) -> Option<(u64, Command<B>)> {
        if !self.tenants.iter().all(|it| it.serving.as_ref().is_some_and(|(replica, _)| replica.requests() == 0)) {
            return None;
        }
        for (replica, _) in self.tenants.iter_mut().filter_map(|tenant| tenant.serving.as_mut()) {
            begin_round();
            while replica.warm(self.backend) {
                begin_round();
                if let Ok(command) = commands.try_recv() {
                    return Some(command);
                }
            }
        }
        None
    }

    fn obey(&mut self, placement: u64, command: Command<B>) {
        let tenant = self.tenants.iter_mut().find(|tenant| tenant.placement == placement);
        match (command, tenant) {
            (Command::Reserve(bytes, grant), _) => {
                self.tenants.push(Tenant { placement, bytes, grant: Some(grant), serving: None })
            }
            (Command::Nudge, _) => {}
            (Command::Release, _) => self.tenants.retain(|tenant| tenant.placement != placement),
            (Command::Install(replica, usage), Some(tenant)) => tenant.serving = Some((replica, usage)),
            (Command::Submit(sequence), Some(Tenant { serving: Some((replica, _)), .. })) => replica.submit(*sequence),
            (Command::Drain(is_draining), Some(Tenant { serving: Some((replica, _)), .. })) => {
                replica.set_draining(is_draining)
            }
            (Command::Remove(keep, _removed), Some(tenant)) => {
                if let (Some((replica, _)), Some(keep)) = (tenant.serving.take(), keep) {
                    keep.send(replica.park(self.backend)).ok();
                }
            }
            _ => unreachable!("a room outlives its replica, and a replica its admissions"),
        }
    }

    fn divide(&mut self) {
        let bytes =
            |has_room: bool| self.tenants.iter().filter(move |it| it.grant.is_none() == has_room).map(|it| it.bytes);
        let (planned, arrivals): (u64, Vec<u64>) = (bytes(true).sum(), bytes(false).collect());
        let mut replicas: Vec<_> = self.tenants.iter_mut().filter_map(|it| Some(&mut it.serving.as_mut()?.0)).collect();
        let of_kv = replicas.iter().map(|replica| replica.claim());
        let claims: Vec<_> = of_kv.chain(replicas.iter().map(|replica| replica.adapters_claim())).collect();
        let shares = share(self.bytes - planned, &claims, &arrivals);
        let (mut changes, is_waking) =
            (Vec::from_iter(shares.blocks.into_iter().enumerate()), shares.arrived < arrivals.len());
        // Memory must have been given back before it is taken.
        changes.sort_by_key(|(index, blocks)| *blocks > claims[*index].current);
        for (index, blocks) in changes {
            match index.checked_sub(replicas.len()) {
                None => replicas[index].resize(self.backend, blocks, is_waking),
                Some(index) => replicas[index].resize_adapters(self.backend, blocks, is_waking),
            }
        }
        for grant in self.tenants.iter_mut().filter_map(|tenant| tenant.grant.take()).take(shares.arrived) {
            grant.send(()).ok();
        }
    }
}
