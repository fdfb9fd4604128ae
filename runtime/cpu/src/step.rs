//! A staged batch, with what every layer needs to know of it.

use rouse_backend::{Allocation, AttentionShape, BLOCK_TOKENS, Batch, Result, Sample, StepLimits};

use crate::kernels::{LANES, SPAN};
use crate::pages::Pages;

pub struct Step {
    pub(crate) shape: AttentionShape,
    pub(crate) has_experts: bool,
    pub(crate) batch: Batch,
    /// By table: each row's block, and its place in it.
    pub(crate) slots: [Vec<(u32, usize)>; 2],
    /// For each row, the cosines and then the sines of its position's angles.
    pub(crate) rotations: Vec<f32>,
    /// A projection's input, in the order in which the kernels read it.
    pub(crate) packed: Pages<u32>,
    pub(crate) picks: Vec<Option<Sample>>,
}

impl Allocation for Step {
    fn measured_bytes(&self) -> u64 {
        self.packed.resident_bytes(self.packed.len())
    }
}

impl Step {
    pub(crate) fn new(shape: &AttentionShape, limits: StepLimits) -> Result<Self> {
        // Winograd's kernel pads a row to whole spans.
        let packed = Pages::huge(limits.rows * limits.widest_input.max(SPAN).next_multiple_of(2 * LANES))?;
        Ok(Self {
            shape: shape.clone(),
            has_experts: limits.has_experts,
            batch: Batch::default(),
            slots: Default::default(),
            rotations: Vec::new(),
            packed,
            picks: Vec::new(),
        })
    }

    pub(crate) fn stage(&mut self, batch: &Batch) {
        self.batch.clone_from(batch);
        self.slots.iter_mut().for_each(Vec::clear);
        self.rotations.clear();
        for span in batch.spans() {
            for position in span.position..span.position + span.rows.len() {
                for (table, slots) in self.slots[..self.shape.tables].iter_mut().enumerate() {
                    slots.push((
                        batch.blocks(table)[span.blocks.start + position / BLOCK_TOKENS],
                        position % BLOCK_TOKENS,
                    ));
                }
                let angles = self.shape.rope_frequencies.iter().map(|frequency| position as f32 * frequency);
                self.rotations.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
            }
        }
    }
}
