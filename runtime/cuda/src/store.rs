//! A model's weights on the device, row by row as a checkpoint has them, and their way there.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rouse_backend::{Allocation, Bytes, Format, Result};

use crate::driver::{Address, Addresses, Context, Lent, Parcel, Pinned, Region, lock};

/// Enough that no reader waits for another's, and each large enough to reach the link's speed.
const PARCELS: usize = 16;
const PARCEL_BYTES: usize = 4 << 20;
/// One thread copies memory at a fraction of the link's speed. More than these would gain nothing.
const MAX_COPIERS: usize = 8;

/// The bytes for each thread that copies a part of `length`.
fn share(length: usize) -> usize {
    let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_COPIERS);
    length.div_ceil(threads).next_multiple_of(PARCEL_BYTES)
}

/// A pinned copy of packed weights, and its place in a count of such bytes.
struct PinnedWeights(Pinned, Arc<AtomicUsize>);

impl AsRef<[u8]> for PinnedWeights {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl Drop for PinnedWeights {
    fn drop(&mut self) {
        self.1.fetch_sub(self.as_ref().len(), Ordering::Relaxed);
    }
}

pub fn pin(context: &Arc<Context>, packed: &[u8], count: &Arc<AtomicUsize>) -> Result<Bytes> {
    let fill = |to: &mut [u8]| {
        let pairs = to.chunks_mut(share(packed.len())).zip(packed.chunks(share(packed.len())));
        std::thread::scope(|scope| pairs.for_each(|(to, from)| drop(scope.spawn(|| to.copy_from_slice(from)))));
    };
    let pinned = Pinned::new(context, packed.len(), fill)?;
    count.fetch_add(packed.len(), Ordering::Relaxed);
    Ok(Bytes::from_owner(PinnedWeights(pinned, count.clone())))
}

/// Pinned buffers that take turns to carry ordinary memory to the device. Each is made when it is first needed.
#[derive(Default)]
pub struct Conveyor {
    parcels: [Mutex<Option<Parcel>>; PARCELS],
    next: AtomicUsize,
}

impl Conveyor {
    fn send(&self, context: &Arc<Context>, to: Address, bytes: &[u8]) -> Result<()> {
        let mut slot = lock(&self.parcels[self.next.fetch_add(1, Ordering::Relaxed) % PARCELS]);
        let parcel = match &mut *slot {
            Some(parcel) => parcel,
            empty => empty.insert(Parcel::new(context, PARCEL_BYTES)?),
        };
        parcel.open()?[..bytes.len()].copy_from_slice(bytes);
        parcel.upload(to, bytes.len())
    }
}

struct State {
    region: Region,
    is_uploading: bool,
    lent: Option<Lent>,
}

pub struct Store {
    context: Arc<Context>,
    start: Address,
    state: Mutex<State>,
}

/// A matrix or a vector, which keeps the store.
pub struct Weights {
    pub(crate) address: Address,
    /// Of a matrix.
    pub(crate) format: Format,
    bytes: usize,
    _store: Arc<Store>,
}

impl Allocation for Weights {
    fn measured_bytes(&self) -> u64 {
        self.bytes as u64
    }
}

impl Store {
    pub(crate) fn new(context: &Arc<Context>, addresses: &Addresses, bytes: usize) -> Result<Arc<Self>> {
        let region = addresses.take(context, bytes)?;
        let (start, state) = (region.start(), Mutex::new(State { region, is_uploading: false, lent: None }));
        Ok(Arc::new(Self { context: context.clone(), start, state }))
    }

    pub(crate) fn part(self: &Arc<Self>, range: Range<usize>, format: Format) -> Weights {
        Weights { address: self.start + range.start as u64, format, bytes: range.len(), _store: self.clone() }
    }

    /// Memory is mapped as it is needed, so that the first copy need not wait for all of it.
    fn place(&self, offset: usize, length: usize) -> Result<Address> {
        let mut state = lock(&self.state);
        state.is_uploading = true;
        state.region.grow(offset + length, Pinned::PIECE_BYTES).map(|()| self.start + offset as u64)
    }

    pub(crate) fn upload(&self, conveyor: &Conveyor, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut pieces = (offset..).step_by(PARCEL_BYTES).zip(bytes.chunks(PARCEL_BYTES));
        pieces.try_for_each(|(offset, piece)| conveyor.send(&self.context, self.place(offset, piece.len())?, piece))
    }

    pub(crate) fn upload_all(&self, conveyor: &Conveyor, packed: &Bytes) -> Result<()> {
        if let Some(lent) = Lent::of(&self.context, packed) {
            lent.upload(|offset, length| self.place(offset, length))?;
            lock(&self.state).lent = Some(lent);
            return Ok(());
        }
        let parts = (0..).step_by(share(packed.len())).zip(packed.chunks(share(packed.len())));
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                parts.map(|(at, part)| scope.spawn(move || self.upload(conveyor, at, part))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("uploading does not panic"))
        })
    }

    pub(crate) fn await_uploads(&self) -> Result<()> {
        let mut state = lock(&self.state);
        // The stream may be busy with another model's.
        if state.is_uploading {
            self.context.finish_uploads()?;
            (state.is_uploading, state.lent) = (false, None);
        }
        Ok(())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.await_uploads().ok();
    }
}
