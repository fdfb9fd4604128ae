//! Where each weight lies among a model's packed bytes: the matrices as panels, then the vectors as F32, and then the
//! same of a draft model. This order is on disk, so changing it needs a new version of the cache's format.

use std::ops::Range;

use rouse_backend::{Backend, Format, MatrixShape, Packing, Result};
use rouse_checkpoint::{Config, Configs, DecoderLayout, Layout};

use crate::weights::Weights;

const ALIGNMENT: usize = 64;
/// What cuBLASLt asks of a matrix, and BF16 ones have by their sizes alone.
const NARROW_ALIGNMENT: usize = 256;
const DRAFT_ALIGNMENT: usize = 4096;

/// One checkpoint's part.
pub struct Image {
    pub layout: Layout,
    pub matrices: Vec<(Range<usize>, MatrixShape)>,
    pub vectors: Vec<Range<usize>>,
    pub end: usize,
}

impl Image {
    /// The target's, and a draft model's.
    pub fn all<B: Backend>(backend: &B, configs: &Configs) -> Vec<Self> {
        let target = Self::of(backend, &configs.target, 0);
        let draft =
            configs.draft.as_ref().map(|draft| Self::of(backend, draft, target.end.next_multiple_of(DRAFT_ALIGNMENT)));
        [target].into_iter().chain(draft).collect()
    }

    pub fn bytes(all: &[Self]) -> usize {
        all.last().map_or(0, |image| image.end)
    }

    /// Names their layout in the cache, so that each set of kernels takes only what it computes with.
    pub fn packing<B: Backend>(all: &[Self]) -> String {
        let has = |format: Format| all.iter().flat_map(|image| &image.matrices).any(|(_, it)| it.format == format);
        Self::name::<B>([Format::SplitInt16, Format::Int16].into_iter().find(|it| has(*it)).unwrap_or(Format::Bf16))
    }

    /// Those that some model has on this back end, the likeliest first.
    pub fn packings<B: Backend>(backend: &B) -> impl Iterator<Item = String> {
        let mut formats = vec![backend.logits_format(), backend.usual_format(), Format::Bf16];
        formats.dedup();
        formats.into_iter().map(Self::name::<B>)
    }

    fn name<B: Backend>(format: Format) -> String {
        let suffix = match format {
            Format::SplitInt16 => "-int16-v2-split",
            Format::Int16 => "-int16-v2",
            _ => "",
        };
        format!("{}{suffix}", B::PACKING)
    }

    fn of<B: Backend>(backend: &B, config: &Config, mut end: usize) -> Self {
        let layout = Layout::of(config);
        let alignment = if config.stored.is_narrow() { NARROW_ALIGNMENT } else { ALIGNMENT };
        let mut place = |length: usize| {
            let start = end.next_multiple_of(alignment);
            end = start + length;
            start..end
        };
        let head = DecoderLayout::of(config).map(|it| it.head.matrix.0);
        let shapes = layout.matrices.iter().enumerate().map(|(index, it)| {
            let usual = if head == Some(index) { backend.logits_format() } else { backend.usual_format() };
            MatrixShape { rows: it.rows(), columns: it.columns(), format: it.format(config, usual) }
        });
        let matrices = shapes.map(|shape| (place(shape.packed_bytes::<B>()), shape)).collect();
        let vectors = layout.vectors.iter().map(|it| place(it.rows() * 4)).collect();
        Self { layout, matrices, vectors, end }
    }

    pub fn weights<B: Backend>(self, backend: &B, packing: &Packing<'_, B>) -> Result<Weights<B>> {
        let matrices = self.matrices.into_iter().map(|(range, shape)| backend.matrix(packing, range, shape));
        Ok(Weights {
            matrices: matrices.collect::<Result<_>>()?,
            vectors: self.vectors.into_iter().map(|range| backend.vector(packing, range)).collect(),
        })
    }
}
