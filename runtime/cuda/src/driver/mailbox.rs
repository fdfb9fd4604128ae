//! Pinned memory that goes back and forth. The host can touch it only once the device's last copy is done.

use std::sync::Arc;

use rouse_backend::Result;

use super::stream::Event;
use super::{Address, Addresses, Context, Function, Pinned, Region};

/// What a thread of the `receive` kernel copies, and the threads of its blocks.
const WORD_BYTES: usize = 16;
const THREADS: usize = 256;

pub struct Parcel {
    context: Arc<Context>,
    pinned: Pinned,
    copied: Event,
}

impl Parcel {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            pinned: Pinned::new(context, bytes, |_| {})?,
            copied: Event::new(context)?,
        })
    }

    /// Waits for the last copy. It is aligned for any type.
    pub fn open(&mut self) -> Result<&mut [u8]> {
        self.copied.wait().map(|()| self.pinned.as_mut())
    }

    /// Queues a copy of the first `length` bytes among the uploads. They fit one piece of pinned memory.
    pub fn upload(&mut self, to: Address, length: usize) -> Result<()> {
        let (context, from) = (&self.context, self.pinned.as_ref()[..length].as_ptr());
        // SAFETY: the bytes are not changed or freed before the event, which follows the copy.
        unsafe { call!(context, cuMemcpyHtoDAsync_v2(to, from.cast(), length, context.uploads.raw()))? };
        self.copied.set(&context.uploads)
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        self.copied.wait().ok();
    }
}

/// A parcel, and a place of its size on the device. Its copies keep their order among the steps.
pub struct Mailbox {
    parcel: Parcel,
    region: Region,
    /// Where kernels see each piece of the parcel.
    pieces: Vec<Address>,
}

impl Mailbox {
    pub fn new(context: &Arc<Context>, addresses: &Addresses, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(WORD_BYTES);
        let mut parcel = Parcel::new(context, bytes)?;
        let as_kernels_see = |piece: &mut [u8]| {
            let mut address = 0;
            // SAFETY: it writes one number.
            unsafe { call!(context, cuMemHostGetDevicePointer_v2(&mut address, piece.as_mut_ptr().cast(), 0)) }
                .map(|()| address)
        };
        let pieces =
            parcel.pinned.as_mut().chunks_mut(Pinned::PIECE_BYTES).map(as_kernels_see).collect::<Result<_>>()?;
        Ok(Self { parcel, region: addresses.take_whole(context, bytes)?, pieces })
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn open(&mut self) -> Result<&mut [u8]> {
        self.parcel.open()
    }

    /// Queues a copy of the first `length` bytes to the device.
    pub fn send(&mut self, receive: &Function, length: usize) -> Result<()> {
        for (offset, from) in (0..length).step_by(Pinned::PIECE_BYTES).zip(&self.pieces) {
            let words = (length - offset).min(Pinned::PIECE_BYTES).div_ceil(WORD_BYTES);
            let to = self.region.start() + offset as u64;
            receive.launch([words.div_ceil(THREADS), 1], THREADS, [(*from).into(), words.into(), to.into()])?;
        }
        self.parcel.copied.set(&self.parcel.context.steps)
    }

    /// Queues a copy of the first `length` bytes from the device. They fit one piece of pinned memory.
    pub fn fetch(&mut self, length: usize) -> Result<()> {
        let Parcel { context, pinned, copied } = &mut self.parcel;
        let to = pinned.as_mut()[..length].as_mut_ptr().cast();
        if length > 0 {
            // SAFETY: the bytes are not read or freed before the event, which follows the copy.
            unsafe { call!(context, cuMemcpyDtoHAsync_v2(to, self.region.start(), length, context.steps.raw()))? };
        }
        copied.set(&context.steps)
    }
}
