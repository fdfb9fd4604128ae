//! The order in which [the kernel for pairs](super::pairs) reads KV, and how kernels fetch ahead.

use super::{AttentionTask, BLOCKS_AHEAD};
use crate::kernels::simd::{LANES, prefetch};

/// Blocks whose weights are found before their values are added.
pub const STRETCH: usize = 8;

/// The halves of tiles in the order in which they are read, and as many more as are fetched ahead.
#[inline(always)]
pub fn halves(task: &AttentionTask) -> Vec<*const u32> {
    let mut all = Vec::with_capacity(2 * task.tiles.len() + BLOCKS_AHEAD);
    for stretch in task.tiles.chunks(STRETCH) {
        all.extend(stretch.iter().map(|tile| tile.as_ptr().cast::<u32>()));
        all.extend(stretch.iter().map(|tile| tile[tile.len() / 2..].as_ptr().cast::<u32>()));
    }
    all.extend(task.next_tiles.iter().map(|tile| tile.as_ptr().cast::<u32>()));
    all.resize(2 * task.tiles.len() + BLOCKS_AHEAD, all[all.len() - 1]);
    all
}

/// The lines of some KV that one of several tiles of work fetches, so that memory is never idle.
#[derive(Clone, Copy)]
pub struct Share {
    first: usize,
    each: usize,
    lines: usize,
}

impl Share {
    #[inline(always)]
    pub fn first_of(tiles: usize, lines: usize) -> Self {
        Self { first: 0, each: lines.div_ceil(tiles), lines }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.first += self.each;
    }

    #[inline(always)]
    pub fn fetch<const FIRST_LEVEL: bool, const PARTS: usize>(self, parts: [*const u32; PARTS]) {
        for line in self.first..self.lines.min(self.first + self.each) {
            parts.iter().for_each(|part| prefetch::<FIRST_LEVEL, _>(part.wrapping_add(line * LANES)));
        }
    }
}
