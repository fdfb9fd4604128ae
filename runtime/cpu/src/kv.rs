//! Paged keys and values, in F16: as small as BF16, with three more bits of precision.
//!
//! A block is contiguous and has a tile for each layer and KV head. A tile holds its keys dimension
//! by dimension, so that one vector has all 16 tokens, and then its values token by token.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rouse_backend::{Allocation, AttentionShape, BLOCK_TOKENS, DeviceError, Result};

use crate::kernels::LANES;
use crate::pages::Pages;

const _: () = assert!(BLOCK_TOKENS == LANES, "attention reads a block's keys as one vector per dimension");

pub struct Kv {
    values: Pages<f16>,
    kv_heads: usize,
    head_dim: usize,
    tiles_per_block: usize,
    /// No block from here on has been written, so the many addresses beyond need no measuring.
    written_blocks: usize,
}

impl Allocation for Kv {
    fn measured_bytes(&self) -> u64 {
        self.values.resident_bytes(self.written_blocks * self.block_length())
    }
}

impl Kv {
    pub(crate) fn new(shape: &AttentionShape, blocks: usize) -> Result<Self> {
        let &AttentionShape { layers, kv_heads, head_dim, .. } = shape;
        if !head_dim.is_multiple_of(LANES) {
            return Err(DeviceError(format!(
                "the CPU back end needs a head size that is a multiple of {LANES}, not {head_dim}"
            )));
        }
        let tiles_per_block = layers * kv_heads;
        let values = Pages::zeroed(blocks * tiles_per_block * 2 * BLOCK_TOKENS * head_dim)?;
        Ok(Self { values, kv_heads, head_dim, tiles_per_block, written_blocks: 0 })
    }

    fn block_length(&self) -> usize {
        self.tiles_per_block * 2 * BLOCK_TOKENS * self.head_dim
    }

    pub(crate) fn trim(&mut self, blocks: usize) -> Result<()> {
        if blocks >= self.written_blocks {
            return Ok(());
        }
        self.written_blocks = blocks;
        self.values.trim(blocks * self.block_length())
    }

    /// The tiles in their plain order, since each block rotates them in its own way.
    pub(crate) fn read_block(&self, block: u32) -> Vec<u8> {
        let tiles = (0..self.tiles_per_block).map(|tile| bytemuck::cast_slice(self.tile(block, 0, tile)));
        tiles.collect::<Vec<&[u8]>>().concat()
    }

    pub(crate) fn write_block(&mut self, block: u32, content: &[u8]) {
        self.written_blocks = self.written_blocks.max(block as usize + 1);
        for (tile, content) in content.chunks_exact(content.len() / self.tiles_per_block).enumerate() {
            let range = self.tile_range(block, 0, tile);
            bytemuck::cast_slice_mut(&mut self.values[range]).copy_from_slice(content);
        }
    }

    fn tile_range(&self, block: u32, layer: usize, head: usize) -> std::ops::Range<usize> {
        // Blocks lie a large power of two apart, so one head's tiles would all compete for the same
        // cache sets if each block did not rotate its tiles.
        let block = block as usize;
        let tile = block * self.tiles_per_block + (layer * self.kv_heads + head + block) % self.tiles_per_block;
        let length = 2 * BLOCK_TOKENS * self.head_dim;
        tile * length..(tile + 1) * length
    }

    pub(crate) fn tile(&self, block: u32, layer: usize, head: usize) -> &[f16] {
        &self.values[self.tile_range(block, layer, head)]
    }

    /// Stores one token's keys and then values, each for all KV heads, as [`narrow`] left them.
    pub(crate) fn store(&mut self, block: u32, slot: usize, layer: usize, keys_values: &[f16]) {
        self.written_blocks = self.written_blocks.max(block as usize + 1);
        let head_dim = self.head_dim;
        let (keys, values) = keys_values.split_at(self.kv_heads * head_dim);
        for (head, (key, value)) in keys.chunks_exact(head_dim).zip(values.chunks_exact(head_dim)).enumerate() {
            let range = self.tile_range(block, layer, head);
            let (key_tile, value_tile) = self.values[range].split_at_mut(BLOCK_TOKENS * head_dim);
            key_tile.as_chunks_mut::<BLOCK_TOKENS>().0.iter_mut().zip(key).for_each(|(line, key)| line[slot] = *key);
            value_tile[slot * head_dim..][..head_dim].copy_from_slice(value);
        }
    }
}

/// Rounds to F16. It saturates, because attention multiplies masked values by zero, and infinity
/// would turn that into NaN.
pub fn narrow(values: &mut [f32], out: &mut [f16]) {
    values.iter_mut().for_each(|value| *value = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()));
    out.convert_from_f32_slice(values);
}
