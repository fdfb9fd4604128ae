//! One cache entry: the weights, the notes, and a footer of four little-endian 64-bit words, which are
//! the length of the weights, a checksum, the format's version and a mark. The weights come first so
//! that they can be mapped on huge pages.

use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{Advice, Mmap, UncheckedAdvice};

pub const FORMAT: u64 = 2;
const MARK: u64 = u64::from_le_bytes(*b"rousepak");
const FOOTER_BYTES: usize = 32;
/// The weights are summed in stripes of this size, side by side.
const STRIPE_BYTES: usize = 16 << 20;
/// More would gain nothing on memory's bandwidth, and would scatter a disk's reads.
const MAX_THREADS: usize = 8;

struct Mapping {
    map: Mmap,
    /// Holds the lock that keeps the entry from being evicted.
    _file: File,
}

/// A mapped entry. The kernel may reclaim its pages, and reads them again when they are touched.
#[derive(Clone)]
pub struct Entry {
    mapping: Arc<Mapping>,
    weights_length: usize,
    checksum: u64,
}

/// An entry as a slice of its weights.
struct Weights(Entry);

impl AsRef<[u8]> for Weights {
    fn as_ref(&self) -> &[u8] {
        &self.0.mapping.map[..self.0.weights_length]
    }
}

pub fn size(weights: &[u8], notes: &[u8]) -> u64 {
    (weights.len() + notes.len() + FOOTER_BYTES) as u64
}

/// Takes each stripe as it is read: the length of all the weights, the stripe's offset, and its bytes.
pub type Sink<'a> = &'a (dyn Fn(usize, usize, &[u8]) + Sync);

/// CRC-64/NVME over the revision, the notes, and that of each stripe.
fn checksum(revision: &str, weights: &[u8], notes: &[u8], threads: usize, sink: Sink<'_>) -> u64 {
    let mut sums = vec![[0; 8]; weights.len().div_ceil(STRIPE_BYTES)];
    let share = sums.len().div_ceil(threads).max(1);
    std::thread::scope(|scope| {
        for (first, sums) in (0..).step_by(share).zip(sums.chunks_mut(share)) {
            scope.spawn(move || {
                for (index, (sum, stripe)) in
                    (first..).zip(sums.iter_mut().zip(weights.chunks(STRIPE_BYTES).skip(first)))
                {
                    *sum = crc_fast::crc64_nvme(stripe).to_le_bytes();
                    sink(weights.len(), index * STRIPE_BYTES, stripe);
                }
            });
        }
    });
    crc_fast::crc64_nvme(&[revision.as_bytes(), notes, sums.as_flattened()].concat())
}

pub fn write(mut file: &File, revision: &str, weights: &[u8], notes: &[u8]) -> io::Result<()> {
    // One thread, since the model may be serving meanwhile.
    let sum = checksum(revision, weights, notes, 1, &|_, _, _| {});
    let footer = [weights.len() as u64, sum, FORMAT, MARK].map(u64::to_le_bytes);
    [weights, notes, footer.as_flattened()].into_iter().try_for_each(|part| file.write_all(part))
}

fn damaged(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

impl Entry {
    /// `file` is locked.
    pub(super) fn map(file: File) -> io::Result<Self> {
        // SAFETY: Rouse never changes a published entry, and its folder is the user's own. If another
        // program truncates the file, the worker ends on a signal and is replaced.
        let map = unsafe { Mmap::map(&file)? };
        #[cfg(target_os = "linux")]
        map.advise(Advice::HugePage).ok();
        let (content, footer) = map.split_last_chunk::<FOOTER_BYTES>().ok_or_else(|| damaged("it is truncated"))?;
        let [length, checksum, format, mark] =
            std::array::from_fn(|word| u64::from_le_bytes(footer.as_chunks().0[word]));
        if (format, mark) != (FORMAT, MARK) || length > content.len() as u64 {
            return Err(damaged("its footer is missing"));
        }
        Ok(Self { mapping: Arc::new(Mapping { map, _file: file }), weights_length: length as usize, checksum })
    }

    pub(super) fn verify(self, revision: &str, sink: Sink<'_>) -> io::Result<Self> {
        let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_THREADS);
        let is_intact = checksum(revision, &self.weights(), self.notes(), threads, sink) == self.checksum;
        if is_intact { Ok(self) } else { Err(damaged("its checksum is wrong")) }
    }

    pub fn weights(&self) -> Bytes {
        Bytes::from_owner(Weights(self.clone()))
    }

    pub fn notes(&self) -> &[u8] {
        let map = &self.mapping.map;
        &map[self.weights_length..map.len() - FOOTER_BYTES]
    }

    /// Takes the pages out of this process. They stay in the kernel's cache while it has room.
    pub fn rest(&self) {
        // SAFETY: the mapping is shared and read-only, so its content is the same when it is next read.
        unsafe { self.mapping.map.unchecked_advise(UncheckedAdvice::DontNeed).ok() };
    }

    /// Brings the pages back in order, which is quicker than a fault for each as it is used.
    pub fn rise(&self) {
        #[cfg(target_os = "linux")]
        if self.mapping.map.advise(Advice::PopulateRead).is_ok() {
            return;
        }
        self.mapping.map.advise(Advice::WillNeed).ok();
    }
}
