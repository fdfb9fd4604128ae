//! The threads that serve the API's connections. Each has its own runtime, and its own connections to workers.
//!
//! A request passes through half a dozen tasks. A runtime whose threads share them wakes a second thread at each, which
//! costs more than the task does.

use std::io;
use std::sync::Arc;

use rouse_grammar::THREAD_STACK_BYTES;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// Each adds a connection to every worker.
const MAX_SHARDS: usize = 4;

struct Shard {
    runtime: Handle,
    /// Each task holds a reference.
    tasks: Arc<()>,
    _stop: oneshot::Sender<()>,
}

impl Shard {
    fn start(index: usize) -> io::Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let (started, handle) = std::sync::mpsc::channel();
        // A runtime may not be dropped in another's task, so it is made where it ends.
        let serve =
            move || match Builder::new_current_thread().enable_all().thread_stack_size(THREAD_STACK_BYTES).build() {
                Ok(runtime) => {
                    started.send(Ok(runtime.handle().clone())).ok();
                    runtime.block_on(stopped).ok();
                    runtime.shutdown_background();
                }
                Err(error) => drop(started.send(Err(error))),
            };
        std::thread::Builder::new().name(format!("api-{index}")).stack_size(THREAD_STACK_BYTES).spawn(serve)?;
        Ok(Self { runtime: handle.recv().map_err(io::Error::other)??, tasks: Arc::default(), _stop: stop })
    }
}

/// Dropping it ends their tasks.
#[derive(Default)]
pub struct Shards(Vec<Shard>);

impl Shards {
    /// One for each core, as far as they can be started.
    pub fn start() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self::of(cores.min(MAX_SHARDS))
    }

    fn of(count: usize) -> Self {
        let warn = |error: &io::Error| tracing::warn!(%error, "cannot start a thread for the API; it will have fewer");
        Self((0..count).map_while(|index| Shard::start(index).inspect_err(warn).ok()).collect())
    }

    /// On the one with the fewest tasks, or if there is none, on the caller's runtime.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let Some(shard) = self.0.iter().min_by_key(|shard| Arc::strong_count(&shard.tasks)) else {
            return drop(tokio::spawn(task));
        };
        let count = shard.tasks.clone();
        shard.runtime.spawn(futures::FutureExt::map(task, |()| drop(count)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The thread of a task that lasts until the receiver is dropped, or the shards are.
    async fn place(shards: &Shards) -> (String, oneshot::Receiver<()>) {
        let ((name, named), (mut alive, is_alive)) = (oneshot::channel(), oneshot::channel());
        shards.spawn(async move {
            name.send(std::thread::current().name().unwrap().to_owned()).unwrap();
            alive.closed().await;
        });
        (named.await.unwrap(), is_alive)
    }

    #[tokio::test]
    async fn a_task_goes_where_there_are_fewest_and_ends_with_its_shard() {
        let shards = Shards::of(2);
        let [first, second, third] = [place(&shards).await, place(&shards).await, place(&shards).await];
        assert_eq!([&first.0, &second.0, &third.0], ["api-0", "api-1", "api-0"]);
        drop((first, third));
        while Arc::strong_count(&shards.0[0].tasks) > 1 {
            tokio::task::yield_now().await;
        }
        let later = [place(&shards).await, place(&shards).await];
        assert_eq!([&later[0].0, &later[1].0], ["api-0", "api-0"]);
        drop(shards);
        assert!(second.1.await.is_err());
    }

    #[tokio::test]
    async fn without_any_it_runs_on_the_callers_runtime() {
        assert_eq!(place(&Shards::default()).await.0, std::thread::current().name().unwrap());
    }
}
