//! Pinned memory that goes back and forth. The host can touch it only once the device's last copy is done.

use std::sync::Arc;

use rouse_backend::Result;

use super::stream::{Event, Stream};
use super::{Address, Addresses, Context, Pinned, Region};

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

    pub fn send(&mut self, to: Address, length: usize, stream: &Stream) -> Result<()> {
        for (piece, to) in
            self.pinned.as_ref()[..length].chunks(Pinned::PIECE_BYTES).zip((to..).step_by(Pinned::PIECE_BYTES))
        {
            // SAFETY: the bytes are not changed or freed before the event, which follows the copy.
            unsafe { call!(self.context, cuMemcpyHtoDAsync_v2(to, piece.as_ptr().cast(), piece.len(), stream.raw()))? };
        }
        self.copied.set(stream)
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
}

impl Mailbox {
    pub fn new(context: &Arc<Context>, addresses: &Addresses, bytes: usize) -> Result<Self> {
        Ok(Self { parcel: Parcel::new(context, bytes)?, region: addresses.take_whole(context, bytes)? })
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn open(&mut self) -> Result<&mut [u8]> {
        self.parcel.open()
    }

    /// Queues a copy of the first `length` bytes to the device.
    pub fn send(&mut self, length: usize) -> Result<()> {
        let context = self.parcel.context.clone();
        self.parcel.send(self.region.start(), length, &context.steps)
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
