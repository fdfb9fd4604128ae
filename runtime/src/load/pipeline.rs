//! Reads a checkpoint's tensors in long ranges, several at once, and packs each panel as its bytes
//! arrive. So reading overlaps packing and uploading, and nothing the size of a tensor is held besides
//! the result.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use futures::{StreamExt, TryStreamExt, stream};
use memmap2::MmapOptions;
use rouse_backend::{Backend, Bytes, DeviceError, MatrixShape};
use rouse_checkpoint::{Checkpoint, Scales, Tensor, TensorIndex, progress_bar};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::{Image, LoadError, Upload};

/// Long enough that a request's overhead vanishes, and short enough that the lanes end together.
const RANGE_BYTES: u64 = 16 << 20;
/// Ranges in flight. One connection to S3 carries somewhat under 100 MB/s.
const LANES: usize = 16;
/// Of a lane. The scales of narrow tensors lie elsewhere, and are read before their range.
const PARALLEL_SCALES: usize = 4;

/// A panel of a matrix, or a whole vector. Two tensors that are fused may share one.
struct Slot<'a> {
    /// Among the packed weights.
    offset: usize,
    bytes: Mutex<&'a mut [u8]>,
}

/// Where the pieces go.
struct Target<'a, B: Backend> {
    slots: Vec<Slot<'a>>,
    bytes: usize,
    upload: Option<&'a Upload<B>>,
}

/// A tensor, and where it goes.
struct Part {
    tensor: Tensor,
    rows: usize,
    /// `None` for a vector.
    matrix: Option<MatrixShape>,
    /// Of the weight that it is a part of: the first slot, the rows in each, and where this part begins.
    first_slot: usize,
    slot_rows: usize,
    first_row: usize,
}

/// The rows of a part that go in one slot.
struct Piece<'a> {
    part: &'a Part,
    rows: Range<usize>,
}

impl Part {
    fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let rows = start..self.rows.min(start + self.slot_rows - (self.first_row + start) % self.slot_rows);
            start = rows.end;
            (!rows.is_empty()).then_some(Piece { part: self, rows })
        })
    }
}

impl Piece<'_> {
    /// In its file.
    fn range(&self) -> Range<u64> {
        let offset = |row: usize| self.part.tensor.start + row as u64 * self.part.tensor.row_bytes;
        offset(self.rows.start)..offset(self.rows.end)
    }

    fn bytes(&self) -> usize {
        self.rows.len() * self.part.tensor.row_bytes as usize
    }

    fn store<B: Backend>(&self, target: &Target<'_, B>, stored: &[u8], scales: &Scales) -> Result<(), DeviceError> {
        let Part { tensor, first_slot, slot_rows, .. } = self.part;
        let row = self.part.first_row + self.rows.start;
        let Slot { offset, bytes } = &target.slots[first_slot + row / slot_rows];
        let mut slot = bytes.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shape) = self.part.matrix {
            B::pack(shape, &mut slot, row % slot_rows, &tensor.to_rows(stored, self.rows.start, scales));
        } else {
            let places = &mut slot.as_chunks_mut().0[row..];
            places.iter_mut().zip(tensor.to_f32(stored)).for_each(|(place, value)| *place = value.to_le_bytes());
        }
        // Under the lock, so that the last upload of a shared slot has all its parts.
        target.upload.map_or(Ok(()), |upload| upload.write(target.bytes, *offset, &slot))
    }
}

/// Cuts an image's part of the memory into slots, and finds each tensor. `rest` is what earlier images have left.
fn divide<'a, B: Backend>(
    index: &TensorIndex,
    Image { layout, matrices, vectors, .. }: &Image,
    target: &mut Target<'a, B>,
    rest: &mut &'a mut [u8],
) -> Result<Vec<Part>, LoadError> {
    let matrices = layout.matrices.iter().zip(matrices).map(|(weight, (range, shape))| (weight, range, Some(*shape)));
    let vectors = layout.vectors.iter().zip(vectors).map(|(weight, range)| (weight, range, None));
    let mut parts = Vec::new();
    for (weight, range, matrix) in matrices.chain(vectors) {
        let (slot_rows, mut first_row) = (if matrix.is_some() { B::PANEL_ROWS } else { weight.rows() }, 0);
        for part in &weight.parts {
            let (tensor, rows) = (index.tensor(part)?, part.rows());
            parts.push(Part { tensor, rows, matrix, first_slot: target.slots.len(), slot_rows, first_row });
            first_row += rows;
        }
        let padding = range.start - (target.bytes - rest.len());
        let own = rest.split_off_mut(..padding + range.len()).expect("the images lie in order");
        let length = range.len() / weight.rows().div_ceil(slot_rows);
        let slot = |(offset, bytes)| Slot { offset, bytes: Mutex::new(bytes) };
        target.slots.extend(range.clone().step_by(length).zip(own[padding..].chunks_mut(length)).map(slot));
    }
    parts.sort_by(|a, b| (&a.tensor.file.path, a.tensor.start).cmp(&(&b.tensor.file.path, b.tensor.start)));
    Ok(parts)
}

/// Groups pieces that follow one another in a file.
fn ranges(parts: &[Part]) -> Vec<Vec<Piece<'_>>> {
    let mut ranges: Vec<Vec<Piece<'_>>> = Vec::new();
    for piece in parts.iter().flat_map(Part::pieces) {
        let continues = |range: &&mut Vec<Piece<'_>>| {
            let (first, last) = (&range[0], &range[range.len() - 1]);
            first.part.tensor.file.path == piece.part.tensor.file.path
                && last.range().end == piece.range().start
                && last.range().end - first.range().start < RANGE_BYTES
        };
        match ranges.last_mut().filter(continues) {
            Some(range) => range.push(piece),
            None => ranges.push(vec![piece]),
        }
    }
    ranges
}

async fn read<B: Backend>(
    checkpoint: &Checkpoint,
    target: &Target<'_, B>,
    pieces: &[Piece<'_>],
    count: impl Fn(usize) + Sync,
) -> Result<(), LoadError> {
    let (file, range) = (&pieces[0].part.tensor.file, pieces[0].range().start..pieces[pieces.len() - 1].range().end);
    let parts: Vec<_> = pieces.chunk_by(|one, other| std::ptr::eq(one.part, other.part)).collect();
    let reads =
        parts.iter().map(|own| own[0].part.tensor.scales(checkpoint, own[0].rows.start..own[own.len() - 1].rows.end));
    let scales: Vec<Scales> = stream::iter(Vec::from_iter(reads)).buffered(PARALLEL_SCALES).try_collect().await?;
    let scaled = parts.iter().zip(&scales).flat_map(|(own, scales)| own.iter().map(move |piece| (piece, scales)));
    let (scaled, mut begun, mut outcome) = (Vec::from_iter(scaled), Vec::new(), Ok(()));
    let mut pieces = &scaled[..];
    let sink = |mut chunk: &[u8]| {
        count(chunk.len());
        while let Some((piece, scales)) = pieces.first().filter(|_| outcome.is_ok()) {
            let Some((end, rest)) = chunk.split_at_checked(piece.bytes() - begun.len()) else {
                return begun.extend_from_slice(chunk);
            };
            if begun.is_empty() {
                outcome = piece.store(target, end, scales);
            } else {
                begun.extend_from_slice(end);
                outcome = piece.store(target, &begun, scales);
                begun.clear();
            }
            (chunk, pieces) = (rest, &pieces[1..]);
        }
    };
    checkpoint.stream(file, range, sink).await?;
    Ok(outcome?)
}

/// It blocks, and must be called within the runtime. A lane that fails cancels `stop`, which ends the others.
pub fn run<B: Backend>(
    sources: &[(Arc<Checkpoint>, TensorIndex)],
    images: &[Image],
    upload: Option<&Upload<B>>,
    label: String,
    stop: &CancellationToken,
) -> Result<Bytes, LoadError> {
    let mut memory = MmapOptions::new().len(Image::bytes(images)).map_anon()?;
    // Fewer faults now, and fewer TLB misses for a back end that computes on this copy.
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage).ok();

    let (mut target, mut rest) = (Target { slots: Vec::new(), bytes: memory.len(), upload }, &mut memory[..]);
    let parts = sources.iter().zip(images).map(|((_, index), image)| divide(index, image, &mut target, &mut rest));
    let parts: Vec<Vec<Part>> = parts.collect::<Result<_, _>>()?;
    let each = sources.iter().zip(&parts);
    let ranges: Vec<_> =
        each.flat_map(|((source, _), parts)| ranges(parts).into_iter().map(move |it| (source, it))).collect();
    let bar = progress_bar(label, ranges.iter().flat_map(|(_, pieces)| pieces).map(|piece| piece.bytes() as u64).sum());
    let (queue, runtime, failure) = (Mutex::new(ranges.iter()), Handle::current(), Mutex::new(None));
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let fail = |error: LoadError| {
        failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        stop.cancel();
    };
    let lane = || {
        while let Some((checkpoint, pieces)) = next() {
            let reading = Box::pin(read(checkpoint, &target, pieces, |bytes| bar.inc(bytes as u64)));
            if let Err(error) = runtime.block_on(stop.run_until_cancelled(reading)).unwrap_or(Err(LoadError::Cancelled))
            {
                return fail(error);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..LANES.min(ranges.len()) {
            if let Err(error) = std::thread::Builder::new().name("load".to_owned()).spawn_scoped(scope, lane) {
                return fail(error.into());
            }
        }
    });
    drop(target);
    match failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
        Some(error) => Err(error),
        None => Ok(Bytes::from_owner(memory)),
    }
}
