//! The graphs of all of a worker's models: one for each size of decode batch that a model has had.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use lru::LruCache;
use rouse_backend::Result;

use crate::driver::{Context, Graph, lock};
use crate::step::List;

/// Graphs keep device memory, also for a parked model. The plan allows 8 KiB a node; beyond this many, the graph
/// least recently used goes. An 8B model's has about 360.
const MAX_NODES: usize = 32 << 10;
/// A capture may fail for a passing lack of memory, so it is tried again after this long.
const RETRY_PAUSE: Duration = Duration::from_secs(60);

struct Entry {
    owner: Weak<u64>,
    /// Or when it could not be captured.
    graph: std::result::Result<Graph, Instant>,
}

/// By the model's addresses, and its list of rows. A draft model shares the first with its target.
pub struct Graphs(Mutex<LruCache<(u64, List), Entry>>);

impl Default for Graphs {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

/// The rows of the graph that serves this many sequences. Until products outweigh reading the weights, a few
/// more cost nothing.
pub fn bucket(sequences: usize) -> usize {
    sequences.next_multiple_of((sequences.next_power_of_two() / 8).max(8)).min(sequences.next_power_of_two())
}

impl Graphs {
    /// Launches the graph if there is one. Else it runs `operations`, and records them while the device works.
    pub fn run(
        &self,
        context: &Arc<Context>,
        owner: &Weak<u64>,
        rows: List,
        mut operations: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let Some(key) = owner.upgrade().map(|identity| (*identity, rows)) else { return operations() };
        let mut all = lock(&self.0);
        match all.get_mut(&key).map(|entry| &mut entry.graph) {
            Some(Ok(graph)) => return graph.launch(),
            Some(Err(failed_at)) if failed_at.elapsed() < RETRY_PAUSE => return operations(),
            _ => {}
        }
        // This also has cuBLASLt choose and load its kernels outside the capture.
        operations()?;
        let graph = Graph::capture(context, operations)
            .inspect_err(|error| tracing::warn!("steps of {} rows will run without a graph: {error}", rows.length));
        all.put(key, Entry { owner: owner.clone(), graph: graph.map_err(|_| Instant::now()) });

        let orphans: Vec<_> = all.iter().filter(|(_, it)| it.owner.strong_count() == 0).map(|(key, _)| *key).collect();
        orphans.iter().for_each(|key| drop(all.pop(key)));
        let nodes = |entry: &Entry| entry.graph.as_ref().map_or(1, |graph| graph.nodes);
        while all.len() > 1 && all.iter().map(|(_, entry)| nodes(entry)).sum::<usize>() > MAX_NODES {
            all.pop_lru();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_batch_is_filled_up_to_one_of_a_few_sizes() {
        let sizes = [1, 2, 3, 5, 8, 9, 17, 64, 65, 128, 129, 512];
        assert_eq!(sizes.map(super::bucket), [1, 2, 4, 8, 8, 16, 24, 64, 80, 128, 160, 512]);
    }
}
