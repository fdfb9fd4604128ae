//! Large zeroed allocations, straight from the operating system. They cost nothing until touched,
//! are aligned for any vector, and really go back when dropped.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};
use rouse_backend::{DeviceError, Result};

use crate::threads::Threads;

const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct Pages<T> {
    map: MmapMut,
    element: PhantomData<T>,
}

fn page_bytes() -> usize {
    // SAFETY: it only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// How much of `memory` the operating system holds in RAM, to within a page.
pub fn resident_bytes(memory: &[u8]) -> u64 {
    let page = page_bytes();
    let lead = memory.as_ptr().addr() % page;
    let mut states = vec![0u8; (lead + memory.len()).div_ceil(page)];
    let start = memory.as_ptr().wrapping_sub(lead).cast_mut();
    // SAFETY: it touches none of the range, and writes one byte for each of its pages. If it fails,
    // the states stay zero.
    unsafe { libc::mincore(start.cast(), lead + memory.len(), states.as_mut_ptr().cast()) };
    (states.iter().map(|state| usize::from(state & 1)).sum::<usize>() * page).min(memory.len()) as u64
}

impl<T: Pod> Pages<T> {
    fn zeroed(length: usize) -> Result<Self> {
        let bytes = length * size_of::<T>();
        let map = MmapOptions::new()
            .len(bytes)
            .no_reserve_swap()
            .map_anon()
            .map_err(|error| DeviceError(format!("cannot allocate {bytes} bytes: {error}; lower --memory")))?;
        Ok(Self { map, element: PhantomData })
    }

    /// For what every step goes through, where small pages would miss the TLB all the way.
    pub fn huge(length: usize) -> Result<Self> {
        let pages = Self::zeroed(length)?;
        #[cfg(target_os = "linux")]
        pages.map.advise(memmap2::Advice::HugePage).ok();
        Ok(pages)
    }

    /// Also where the system would use huge pages unasked.
    pub fn small(length: usize) -> Result<Self> {
        let pages = Self::zeroed(length)?;
        #[cfg(target_os = "linux")]
        pages.map.advise(memmap2::Advice::NoHugePage).ok();
        Ok(pages)
    }

    /// Zeroes the start of `range`, a huge page for each thread, and returns where it stopped.
    pub fn touch(&mut self, threads: &Threads, range: Range<usize>) -> usize {
        let [start, limit] = [range.start, range.end].map(|index| index * size_of::<T>());
        let lead = HUGE_PAGE_BYTES - (self.map.as_ptr().addr() + start) % HUGE_PAGE_BYTES;
        let end = limit.min(start + lead + (threads.count() - 1) * HUGE_PAGE_BYTES);
        #[cfg(target_os = "linux")]
        self.map.advise_range(memmap2::Advice::HugePage, start, end - start).ok();
        let (first, rest) = self.map[start..end].split_at_mut(lead.min(end - start));
        threads.for_each([first].into_iter().chain(rest.chunks_mut(HUGE_PAGE_BYTES)), 1, |_, page| page.fill(0));
        end / size_of::<T>()
    }

    /// Of the first `length` elements.
    pub fn resident_bytes(&self, length: usize) -> u64 {
        resident_bytes(&self.map[..length * size_of::<T>()])
    }

    /// Gives back the pages that lie wholly after the first `length` elements.
    pub fn trim(&mut self, length: usize) -> Result<()> {
        let start = (length * size_of::<T>()).next_multiple_of(page_bytes());
        if start >= self.map.len() {
            return Ok(());
        }
        // SAFETY: nothing else borrows the pages, and whatever they read as next is a valid `T`.
        unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, self.map.len() - start) }
            .map_err(|error| DeviceError(format!("cannot give memory back: {error}")))
    }
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map)
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map)
    }
}
