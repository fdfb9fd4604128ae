//! Where each weight lies among a model's packed bytes: the matrices as BF16 panels, and then the
//! vectors as F32. This order is on disk, so changing it needs a new version of the cache's format.

use std::ops::Range;

use rouse_backend::{Backend, Packing, Result};
use rouse_checkpoint::{Layout, Weight};

use crate::decoder::Weights;

const ALIGNMENT: usize = 64;

pub struct Image {
    pub matrices: Vec<Range<usize>>,
    pub vectors: Vec<Range<usize>>,
    pub bytes: usize,
}

impl Image {
    pub fn of<B: Backend>(layout: &Layout) -> Self {
        let mut bytes = 0;
        let mut place = |length: usize| {
            let start = usize::next_multiple_of(bytes, ALIGNMENT);
            bytes = start + length;
            start..bytes
        };
        let padded_rows = |matrix: &Weight| matrix.rows().next_multiple_of(B::PANEL_ROWS);
        let matrices = layout.matrices.iter().map(|it| place(padded_rows(it) * it.columns * 2)).collect();
        let vectors = layout.vectors.iter().map(|it| place(it.rows() * 4)).collect();
        Self { matrices, vectors, bytes }
    }

    pub fn weights<B: Backend>(backend: &B, layout: &Layout, packing: &Packing<'_, B>) -> Result<Weights<B>> {
        let image = Self::of::<B>(layout);
        let matrix = |(range, weight): (_, &Weight)| backend.matrix(packing, range, [weight.rows(), weight.columns]);
        Ok(Weights {
            matrices: image.matrices.into_iter().zip(&layout.matrices).map(matrix).collect::<Result<_>>()?,
            vectors: image.vectors.into_iter().map(|range| backend.vector(packing, range)).collect(),
        })
    }
}
