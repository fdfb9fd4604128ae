//! Device memory as ranges of virtual addresses, into which pages are mapped and unmapped.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys;
use rouse_backend::Result;

use super::{Address, Context, lock};

/// What cuBLASLt's fastest kernels need.
const ALIGNMENT: usize = 256;

fn properties(context: &Context) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: context.gpu.device,
        },
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    }
}

/// Whole pages, and one more after them that is never mapped: running over an end faults, and spoils nothing.
struct Reservation {
    context: Arc<Context>,
    base: Address,
    page: usize,
    /// As they were asked for.
    bytes: usize,
}

impl Reservation {
    fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let (mut page, least) = (0, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        // SAFETY: it writes one number.
        unsafe { call!(context, cuMemGetAllocationGranularity(&mut page, &properties(context), least))? };
        let mut new = Self { context: context.clone(), base: 0, page, bytes };
        let length = new.capacity() + page;
        // SAFETY: as above.
        unsafe { call!(context, cuMemAddressReserve(&mut new.base, length, page, 0, 0)) }.map(|()| new)
    }

    /// With a little to spare, since cuBLASLt has been known to read up to 64 KiB past an operand, which is this
    /// share of a page of 2 MiB.
    fn padded(&self) -> usize {
        (self.bytes + self.page / 32 / ALIGNMENT * ALIGNMENT).next_multiple_of(ALIGNMENT)
    }

    fn capacity(&self) -> usize {
        self.padded().next_multiple_of(self.page)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.base != 0 {
            // SAFETY: no region holds it any more, so nothing is mapped.
            unsafe { call!(self.context, cuMemAddressFree(self.base, self.capacity() + self.page)) }.ok();
        }
    }
}

/// One model's reservations, which it takes up again whenever it wakes.
pub struct Addresses {
    reservations: Mutex<Vec<Arc<Reservation>>>,
    identity: Arc<u64>,
}

impl Default for Addresses {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { reservations: Mutex::default(), identity: Arc::new(NEXT.fetch_add(1, Ordering::Relaxed)) }
    }
}

impl Addresses {
    /// A number of its own, which can be had for as long as it lasts.
    pub(crate) fn identity(&self) -> Weak<u64> {
        Arc::downgrade(&self.identity)
    }

    /// The first free one of this size. Nothing is mapped yet.
    pub(crate) fn take(&self, context: &Arc<Context>, bytes: usize) -> Result<Region> {
        let mut all = lock(&self.reservations);
        let reservation = match all.iter().find(|it| it.bytes == bytes && Arc::strong_count(it) == 1) {
            Some(free) => free.clone(),
            None => all.push_mut(Arc::new(Reservation::new(context, bytes)?)).clone(),
        };
        Ok(Region { reservation, ends: Vec::new() })
    }

    pub(crate) fn take_whole(&self, context: &Arc<Context>, bytes: usize) -> Result<Region> {
        let mut region = self.take(context, bytes)?;
        region.grow(bytes, bytes).map(|()| region)
    }
}

/// A reservation whose first part has memory, until this is dropped.
pub struct Region {
    reservation: Arc<Reservation>,
    /// Of each mapped piece, from the base. A piece can only be unmapped whole.
    ends: Vec<usize>,
}

impl Region {
    pub fn whole(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Addresses::default().take_whole(context, bytes)
    }

    /// Its content lies at the end of its pages.
    fn lead(&self) -> usize {
        self.reservation.capacity() - self.reservation.padded()
    }

    /// What must be mapped for its first `bytes` to be used.
    fn needed(&self, bytes: usize) -> usize {
        if bytes == self.reservation.bytes { self.reservation.capacity() } else { self.lead() + bytes }
    }

    pub fn start(&self) -> Address {
        self.reservation.base + self.lead() as u64
    }

    pub fn mapped_bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or_default()
    }

    /// Gives its first `bytes` memory, in pieces of about `piece`. If that fails, it is as it was.
    pub fn grow(&mut self, bytes: usize, piece: usize) -> Result<()> {
        assert!(bytes <= self.reservation.bytes);
        let (pieces, page) = (self.ends.len(), self.reservation.page);
        let needed = self.needed(bytes);
        while self.mapped_bytes() < needed {
            let end = (self.mapped_bytes().max(self.lead()) + piece).next_multiple_of(page);
            if let Err(error) = self.map_to(end.min(self.reservation.capacity())) {
                return self.unmap_from(pieces).and(Err(error));
            }
        }
        Ok(())
    }

    /// Gives back the pieces that its first `bytes` do not need, once no step uses them.
    pub fn shrink(&mut self, bytes: usize) -> Result<()> {
        let needed = self.ends.partition_point(|end| *end < self.needed(bytes)) + 1;
        if needed >= self.ends.len() {
            return Ok(());
        }
        self.reservation.context.finish_steps()?;
        self.unmap_from(needed)
    }

    fn map_to(&mut self, end: usize) -> Result<()> {
        let (context, mapped) = (&self.reservation.context, self.mapped_bytes());
        let (start, length, properties) = (self.reservation.base + mapped as u64, end - mapped, properties(context));
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let mut handle = 0;
        // SAFETY: the range is reserved, unmapped and made of whole pages.
        unsafe {
            call!(context, cuMemCreate(&mut handle, length, &properties, 0))?;
            let outcome = call!(context, cuMemMap(start, length, 0, handle, 0));
            // From here on only the mapping holds the memory, so unmapping frees it.
            let released = call!(context, cuMemRelease(handle));
            outcome.map(|()| self.ends.push(end)).and(released)?;
            call!(
                context,
                cuMemSetAccess(start, length, &sys::CUmemAccessDesc { location: properties.location, flags }, 1)
            )
        }
    }

    fn unmap_from(&mut self, piece: usize) -> Result<()> {
        while let Some(&end) = self.ends.last().filter(|_| self.ends.len() > piece) {
            self.ends.pop();
            let (Reservation { context, base, .. }, start) = (&*self.reservation, self.mapped_bytes());
            // SAFETY: it is one whole mapping, which no queued work uses.
            unsafe { call!(context, cuMemUnmap(base + start as u64, end - start))? };
        }
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Err(error) = self.reservation.context.finish_steps().and_then(|()| self.unmap_from(0)) {
            tracing::debug!("cannot give a GPU's memory back: {error}");
        }
    }
}
