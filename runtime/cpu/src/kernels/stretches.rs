//! Shares a projection out among the threads.

use std::ops::Range;

/// A task is one in this many of what a thread has left, so that a slow thread costs little.
const RUN_SHARE: usize = 3;

/// A block, by its number, and some panels of its part.
pub struct Run {
    pub block: usize,
    pub panels: Range<usize>,
    /// The panel of that part with which its thread goes on.
    pub next: Option<usize>,
}

/// Gives each thread one stretch of all blocks' panels, so that what it fetches ahead is what it reads next. A stretch is
/// runs of whole groups, which shorten towards its end, so that threads which help each other end together.
pub fn stretches(blocks: usize, panels: usize, group_panels: usize, threads: usize) -> Vec<Vec<Run>> {
    let groups = panels.div_ceil(group_panels);
    let (all, count) = (blocks * groups, threads.min(blocks * groups));
    let stretch = |index: usize| {
        let (mut runs, mut first, end) = (Vec::new(), all * index / count, all * (index + 1) / count);
        while first < end {
            let (block, group) = (first / groups, first % groups);
            let length = (end - first).div_ceil(RUN_SHARE).min(groups - group);
            first += length;
            let own = group * group_panels..panels.min((group + length) * group_panels);
            runs.push(Run { block, next: (first < end && own.end < panels).then_some(own.end), panels: own });
        }
        runs
    };
    (0..count).map(stretch).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_cover_every_panel_once_in_order_and_their_runs_shorten() {
        let first = stretches(1, 62, 4, 2)
            .remove(0)
            .into_iter()
            .map(|run| (run.panels.clone(), run.next == Some(run.panels.end)));
        assert!(first.eq([(0..12, true), (12..20, true), (20..24, true), (24..28, true), (28..32, false)]));
        for (panels, (blocks, threads)) in (0..200).zip([(1, 1), (0, 2), (3, 2), (1, 32), (40, 5)].into_iter().cycle())
        {
            let all = stretches(blocks, panels, 2 << (panels % 2), threads);
            assert!(all.len() <= threads && all.iter().all(|runs| !runs.is_empty()));
            let covered = all.into_iter().flatten().flat_map(|run| run.panels.map(move |panel| (run.block, panel)));
            assert!(covered.eq((0..blocks).flat_map(|block| (0..panels).map(move |panel| (block, panel)))));
        }
    }
}
