//! Paged keys and values, in BF16. A block is contiguous, with 16 keys and then 16 values for each layer and head.

use std::ops::RangeInclusive;
use std::sync::Arc;

use rouse_backend::{Allocation, AttentionShape, BLOCK_TOKENS, Result};

use crate::buffer::check_width;
use crate::driver::{Address, Addresses, Context, Region};

/// Above its floor it grows by this much at a time, which the plan allows for. Each piece costs four calls.
const PIECE_BYTES: usize = 32 << 20;

pub struct Kv {
    region: Region,
    layer_bytes: usize,
    pub(crate) block_bytes: usize,
}

impl Allocation for Kv {
    fn measured_bytes(&self) -> u64 {
        self.region.mapped_bytes() as u64
    }
}

impl Kv {
    pub(crate) fn new(
        context: &Arc<Context>,
        addresses: &Addresses,
        shape: &AttentionShape,
        blocks: RangeInclusive<usize>,
    ) -> Result<Self> {
        check_width(shape.head_dim)?;
        let layer_bytes = shape.kv_heads * 2 * BLOCK_TOKENS * shape.head_dim * 2;
        let block_bytes = shape.layers * layer_bytes;
        let (mut region, floor) = (addresses.take(context, blocks.end() * block_bytes)?, blocks.start() * block_bytes);
        region.grow(floor, floor).map(|()| Self { region, layer_bytes, block_bytes })
    }

    pub(crate) fn resize(&mut self, blocks: usize) -> Result<()> {
        self.region.grow(blocks * self.block_bytes, PIECE_BYTES)?;
        self.region.shrink(blocks * self.block_bytes)
    }

    pub(crate) fn block(&self, block: u32) -> Address {
        self.region.start() + u64::from(block) * self.block_bytes as u64
    }

    /// Where a layer lies in the first block, and the values from one block to the next.
    pub(crate) fn layer(&self, layer: usize) -> (Address, u64) {
        (self.region.start() + (layer * self.layer_bytes) as u64, self.block_bytes as u64 / 2)
    }
}
