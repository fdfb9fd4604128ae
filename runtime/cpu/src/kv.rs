//! Paged keys and values, in F16: as small as BF16, with three more bits of precision.
//!
//! A block is contiguous and has a tile for each layer and KV head. A tile holds its keys dimension
//! by dimension, so that one vector has all 16 tokens, and then its values token by token.
//!
//! For a set that multiplies pairs, the keys are integers instead, with two dimensions side by side, and the values are
//! BF16 or integers, with those of two tokens side by side.

use std::ops::{Range, RangeInclusive};

use half::bf16;
use rouse_backend::{Allocation, AttentionShape, BLOCK_TOKENS, DeviceError, Result};

use crate::kernels::{KvFormat, LANES, prefetch_to_write};
use crate::pages::Pages;
use crate::threads::Threads;

const _: () = assert!(BLOCK_TOKENS == LANES, "attention reads a block's keys as one vector per dimension");

pub struct Kv {
    values: Pages<u16>,
    kv_heads: usize,
    head_dim: usize,
    tiles_per_block: usize,
    /// The blocks that are never given back.
    floor: usize,
    /// No value from here on has been written, so the many addresses beyond need no measuring.
    written: usize,
}

impl Allocation for Kv {
    fn measured_bytes(&self) -> u64 {
        self.values.resident_bytes(self.written)
    }
}

impl Kv {
    pub(crate) fn new(shape: &AttentionShape, blocks: RangeInclusive<usize>) -> Result<Self> {
        let &AttentionShape { layers, kv_heads, head_dim, .. } = shape;
        if !head_dim.is_multiple_of(LANES) {
            return Err(DeviceError(format!(
                "the CPU back end needs a head size that is a multiple of {LANES}, not {head_dim}"
            )));
        }
        let tiles_per_block = layers * kv_heads;
        // Huge pages speed up attention by less than steps would wait for the first touch of each. Only warming asks for them.
        let values = Pages::small(blocks.end() * tiles_per_block * 2 * BLOCK_TOKENS * head_dim)?;
        Ok(Self { values, kv_heads, head_dim, tiles_per_block, floor: *blocks.start(), written: 0 })
    }

    fn block_length(&self) -> usize {
        self.tiles_per_block * 2 * BLOCK_TOKENS * self.head_dim
    }

    pub(crate) fn trim(&mut self, blocks: usize) -> Result<()> {
        let kept = blocks * self.block_length();
        if kept >= self.written {
            return Ok(());
        }
        self.written = kept;
        self.values.trim(kept)
    }

    /// Has the system supply a little more of the floor. Returns whether any was missing.
    pub(crate) fn warm(&mut self, threads: &Threads) -> bool {
        let missing = self.written..self.floor * self.block_length();
        if missing.is_empty() {
            return false;
        }
        self.written = self.values.touch(threads, missing);
        true
    }

    fn mark_written(&mut self, block: u32) {
        self.written = self.written.max((block as usize + 1) * self.block_length());
    }

    /// The tiles in their plain order, since each block rotates them in its own way.
    pub(crate) fn read_block(&self, block: u32) -> Vec<u8> {
        let tiles = (0..self.tiles_per_block).map(|tile| bytemuck::cast_slice(self.tile(block, 0, tile)));
        tiles.collect::<Vec<&[u8]>>().concat()
    }

    pub(crate) fn write_block(&mut self, block: u32, content: &[u8]) {
        self.mark_written(block);
        for (tile, content) in content.chunks_exact(content.len() / self.tiles_per_block).enumerate() {
            let range = self.tile_range(block, 0, tile);
            bytemuck::cast_slice_mut(&mut self.values[range]).copy_from_slice(content);
        }
    }

    fn tile_range(&self, block: u32, layer: usize, head: usize) -> Range<usize> {
        let start = block as usize * self.block_length();
        let own = tile_in_block(block as usize, layer * self.kv_heads + head, self.tiles_per_block, self.head_dim);
        start + own.start..start + own.end
    }

    pub(crate) fn tile(&self, block: u32, layer: usize, head: usize) -> &[u16] {
        &self.values[self.tile_range(block, layer, head)]
    }

    /// `narrow` turns a row into a token's keys and then values, each for all KV heads, which go to the row's slot. The threads
    /// share the blocks, and so the wait for pages that are new.
    pub(crate) fn store<R: Send>(
        &mut self,
        threads: &Threads,
        slots: &[(u32, usize)],
        layer: usize,
        rows: impl Iterator<Item = R>,
        format: KvFormat,
        narrow: impl Fn(&mut R, &mut [u16]) + Sync,
    ) {
        let Self { kv_heads, head_dim, tiles_per_block, .. } = *self;
        let mut tokens: Vec<_> = slots.iter().zip(rows).collect();
        tokens.sort_unstable_by_key(|(place, _)| *place);
        if let Some(&(&(block, _), _)) = tokens.last() {
            self.mark_written(block);
        }
        let (length, mut passed) = (self.block_length(), 0);
        let mut blocks = self.values.chunks_exact_mut(length);
        let tasks = tokens.chunk_by_mut(|one, other| one.0.0 == other.0.0).map(|tokens| {
            let number = tokens[0].0.0 as usize;
            let skipped = number - std::mem::replace(&mut passed, number + 1);
            (number, blocks.nth(skipped).expect("a batch has only blocks that exist"), tokens)
        });
        threads.for_each(tasks, 1, |_, (number, block, tokens)| {
            let range = |head: usize| tile_in_block(number, layer * kv_heads + head, tiles_per_block, head_dim);
            // Each token writes to every line of the keys.
            let keys = (0..kv_heads).flat_map(|head| range(head).take(BLOCK_TOKENS * head_dim).step_by(2 * LANES));
            keys.for_each(|at| prefetch_to_write(&block[at]));
            let mut row = vec![0; 2 * kv_heads * head_dim];
            for &mut (&(_, slot), ref mut given) in tokens {
                narrow(given, &mut row);
                for head in 0..kv_heads {
                    let (key_tile, value_tile) = block[range(head)].split_at_mut(BLOCK_TOKENS * head_dim);
                    let [key, value] = [head, kv_heads + head].map(|index| &row[index * head_dim..][..head_dim]);
                    if format == KvFormat::F16 {
                        store_key::<1>(key_tile, slot, key);
                        value_tile[slot * head_dim..][..head_dim].copy_from_slice(value);
                    } else {
                        store_key::<2>(key_tile, slot, key);
                        let pairs = &mut value_tile.as_chunks_mut().0[slot / 2 * head_dim..];
                        store_paired_value(pairs, slot % 2 == 1, format, value);
                    }
                }
            }
        });
    }
}

/// Blocks lie a large power of two apart, so one head's tiles would all compete for the same cache sets if each block did
/// not rotate its tiles.
fn tile_in_block(block: usize, tile: usize, tiles: usize, head_dim: usize) -> Range<usize> {
    let (place, length) = ((tile + block) % tiles, 2 * BLOCK_TOKENS * head_dim);
    place * length..(place + 1) * length
}

fn store_key<const DIMENSIONS: usize>(tile: &mut [u16], slot: usize, key: &[u16]) {
    let lines = tile.as_chunks_mut::<DIMENSIONS>().0.as_chunks_mut::<BLOCK_TOKENS>().0;
    lines.iter_mut().zip(key.as_chunks().0).for_each(|(line, part)| line[slot] = *part);
}

/// Attention multiplies both of a pair, so what an earlier sequence left beside a last token must be a number.
fn store_paired_value(pairs: &mut [[u16; 2]], is_second: bool, format: KvFormat, value: &[u16]) {
    for (pair, &value) in pairs.iter_mut().zip(value) {
        let [first, second] = *pair;
        let second = if format == KvFormat::IntegerPairs || bf16::from_bits(second).is_finite() { second } else { 0 };
        *pair = if is_second { [first, value] } else { [value, second] };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warming_takes_the_floor_alone_and_spares_what_is_stored_meanwhile() {
        let shape = AttentionShape {
            layers: 7,
            tables: 1,
            heads: 5,
            kv_heads: 5,
            head_dim: 64,
            scale: 1.0,
            rope_frequencies: Vec::new(),
        };
        for threads in [1, 3] {
            let (threads, mut kv) = (Threads::new(threads).unwrap(), Kv::new(&shape, 200..=400).unwrap());
            let (content, mut stored) = (vec![7; 2 * kv.block_length()], Vec::new());
            while kv.warm(&threads) {
                // The block in which it has stopped.
                let block = (kv.written / kv.block_length()).min(199) as u32;
                kv.write_block(block, &content);
                stored.push(block);
            }
            assert!(stored.len() > 3 && stored.iter().all(|block| kv.read_block(*block) == content));
            assert_eq!(kv.measured_bytes(), 200 * content.len() as u64);
            assert!(kv.values.resident_bytes(kv.values.len()) - kv.measured_bytes() < content.len() as u64);
        }
    }
}
