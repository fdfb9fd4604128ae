//! Large zeroed allocations, straight from the operating system. They cost nothing until touched,
//! are aligned for any vector, and really go back when dropped.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions};
use rouse_backend::{DeviceError, Result};

pub struct Pages<T> {
    map: MmapMut,
    element: PhantomData<T>,
}

impl<T: Pod> Pages<T> {
    pub fn zeroed(length: usize) -> Result<Self> {
        let bytes = length * size_of::<T>();
        let map = MmapOptions::new()
            .len(bytes)
            .no_reserve_swap()
            .map_anon()
            .map_err(|error| DeviceError(format!("cannot allocate {bytes} bytes: {error}; lower --memory")))?;
        // Decoding streams all weights each step, and small pages would miss the TLB all the way.
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::HugePage).ok();
        Ok(Self { map, element: PhantomData })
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
