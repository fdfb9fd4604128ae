//! Cuts a batch's attention into tiles, each the work of one block for each KV head. `attention.cuh` has the terms.

use bytemuck::{Pod, Zeroable};
use rouse_backend::{AttentionShape, BLOCK_TOKENS, Span};

/// The largest head that the fast kernels take.
pub const MAX_HEAD_DIM: usize = 128;
/// More would make merging slower than attending.
const MAX_SPLITS: usize = 64;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    row: i32,
    position: i32,
    first_line: i32,
    lines: i32,
    table: i32,
    split: i32,
    splits: i32,
    partial: i32,
}

/// What one kernel's tiles are like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub lines: usize,
    /// Of a multiprocessor, at once.
    resident_blocks: usize,
    /// A split has at least this many blocks of KV.
    shortest_split: usize,
}

pub const DECODE: Kind = Kind { lines: 16, resident_blocks: 8, shortest_split: 2 };
pub const PREFILL: Kind = Kind { lines: 64, resident_blocks: 3, shortest_split: 16 };

/// The room for the partial results of either kind.
pub fn partial_bytes(multiprocessors: usize) -> usize {
    let lines = |kind: Kind| kind.resident_blocks * kind.lines;
    multiprocessors * lines(DECODE).max(lines(PREFILL)) * (MAX_HEAD_DIM + 2) * size_of::<f32>()
}

#[derive(Clone, Copy)]
pub struct Tiler {
    group: usize,
    kv_heads: usize,
    multiprocessors: usize,
}

impl Tiler {
    pub fn new(shape: &AttentionShape, multiprocessors: usize) -> Self {
        Self { group: shape.heads / shape.kv_heads, kv_heads: shape.kv_heads, multiprocessors }
    }

    /// The tiles that fill the GPU. No more than these are parts of a split.
    fn wave(&self, kind: Kind) -> usize {
        self.multiprocessors * kind.resident_blocks / self.kv_heads
    }

    /// The most tiles that this many rows in this many sequences can have.
    pub fn most(&self, kind: Kind, rows: usize, sequences: usize) -> usize {
        let whole = if kind == DECODE {
            sequences * self.group.div_ceil(kind.lines)
        } else {
            rows * self.group / kind.lines + sequences
        };
        whole + self.wave(kind).min(whole * (MAX_SPLITS - 1))
    }

    pub fn kind_of(&self, span: &Span) -> Kind {
        if span.rows.len() == 1 || span.rows.len() * self.group <= DECODE.lines { DECODE } else { PREFILL }
    }

    /// The tiles of those spans that are of this kind. Long contexts are split until the work fills the GPU.
    /// Their block tables lie from `start` on.
    pub fn cut(&self, kind: Kind, spans: &[Span], start: usize) -> Vec<Tile> {
        let mut whole = Vec::new();
        for span in spans.iter().filter(|span| self.kind_of(span) == kind) {
            let all_lines = span.rows.len() * self.group;
            for first_line in (0..all_lines).step_by(kind.lines) {
                let lines = kind.lines.min(all_lines - first_line);
                let blocks = (span.position + (first_line + lines - 1) / self.group) / BLOCK_TOKENS + 1;
                let [row, position, first_line, lines, table] =
                    [span.rows.start, span.position, first_line, lines, start + span.blocks.start]
                        .map(|value| value as i32);
                whole.push((blocks, Tile { row, position, first_line, lines, table, ..Tile::default() }));
            }
        }
        // Blocks start in order, so the longest go first.
        whole.sort_by_key(|(blocks, _)| std::cmp::Reverse(*blocks));
        let total: usize = whole.iter().map(|(blocks, _)| blocks).sum();
        let split_blocks = total.div_ceil(self.wave(kind).max(1)).max(kind.shortest_split);
        let (mut tiles, mut partial) = (Vec::new(), 0);
        for (blocks, tile) in whole {
            let splits = (blocks / split_blocks).clamp(1, MAX_SPLITS) as i32;
            tiles.extend((0..splits).map(|split| Tile { split, splits, partial, ..tile }));
            partial += if splits > 1 { splits } else { 0 };
        }
        tiles
    }
}

impl Tile {
    pub fn is_split(&self) -> bool {
        self.splits > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_would_leave_the_gpu_idle_is_split_and_the_parts_fit_their_room() {
        let h100 = Tiler { group: 4, kv_heads: 8, multiprocessors: 132 };
        let ragged = [vec![(100_000, 1)], vec![(511, 1); 127]].concat();
        for (lengths, kind, count) in [
            (vec![(511, 1)], DECODE, 16),
            (vec![(100_000, 1)], DECODE, 64),
            (vec![(511, 1); 128], DECODE, 128),
            (ragged, DECODE, 64 + 127),
            (vec![(0, 2048)], PREFILL, 128),
            (vec![(20_000, 30), (9, 4)], PREFILL, 48),
        ] {
            let span = |&(position, rows): &(usize, usize)| Span { rows: 0..rows, position, samples: 1, blocks: 0..0 };
            let tiles = h100.cut(kind, &lengths.iter().map(span).collect::<Vec<_>>(), 0);
            assert_eq!(tiles.len(), count, "{:?}", lengths[0]);
            assert!(count <= h100.most(kind, lengths.iter().map(|(_, rows)| rows).sum(), lengths.len()));
            let parts = tiles.iter().filter(|tile| tile.splits > 1).map(|tile| tile.partial + tile.split + 1).max();
            assert!(parts.unwrap_or(0) as usize * 8 * kind.lines * (MAX_HEAD_DIM + 2) * 4 <= partial_bytes(132));
        }
    }
}
