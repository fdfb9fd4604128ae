//! The thread that owns the device: it steps the serving models in turn, and sleeps when none has work.

use std::collections::BTreeMap;
use std::sync::Arc;

use rouse_api::rpc::Usage;
use rouse_backend::Backend;
use tokio::sync::{mpsc, watch};

use crate::replica::Replica;
use crate::sequence::Sequence;

/// Senders wait beyond this, for at most one step.
const MAX_COMMANDS: usize = 1024;

pub enum Command<B: Backend> {
    /// The sender is dropped once the replica is, which tells that its memory is free.
    Install(u64, Box<Replica<B>>, watch::Sender<Usage>),
    Submit(u64, Box<Sequence>),
    /// Drops the replica, which must have no requests left.
    Remove(u64),
}

/// The thread ends when the last sender is dropped.
pub fn spawn<B: Backend>(backend: Arc<B>) -> std::io::Result<mpsc::Sender<Command<B>>> {
    let (sender, commands) = mpsc::channel(MAX_COMMANDS);
    std::thread::Builder::new().name("engine".to_owned()).spawn(move || run(&*backend, commands))?;
    Ok(sender)
}

fn run<B: Backend>(backend: &B, mut commands: mpsc::Receiver<Command<B>>) {
    let mut replicas: BTreeMap<u64, (Box<Replica<B>>, watch::Sender<Usage>)> = BTreeMap::new();
    loop {
        let is_idle = replicas.values().all(|(replica, _)| replica.scheduler.is_idle());
        let command = if is_idle { commands.blocking_recv() } else { commands.try_recv().ok() };
        match command {
            Some(Command::Install(placement, replica, usage)) => {
                usage.send_replace(replica.usage());
                replicas.insert(placement, (replica, usage));
            }
            Some(Command::Submit(placement, sequence)) => {
                let (replica, _) = replicas.get_mut(&placement).expect("a replica outlives its admissions");
                replica.scheduler.submit(*sequence);
            }
            Some(Command::Remove(placement)) => drop(replicas.remove(&placement)),
            None if is_idle => return,
            None => {
                for (replica, usage) in replicas.values_mut().filter(|(replica, _)| !replica.scheduler.is_idle()) {
                    replica.step(backend);
                    usage.send_replace(replica.usage());
                }
            }
        }
    }
}
