//! Asks for memory ahead of its use. A large fleet's state outgrows the processor's cache, and most of it
//! is reached through pointers, so that the misses would otherwise be waited for one after another.

const LINE_BYTES: usize = 64;

pub fn prefetch<T: ?Sized>(value: &T) {
    prefetch_start(value, size_of_val(value));
}

/// For a type whose first `bytes` are those most used.
pub fn prefetch_start<T: ?Sized>(value: &T, bytes: usize) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    // Unless it is aligned to a line, it may reach into one more.
    let straddle = LINE_BYTES.saturating_sub(align_of_val(value));
    for line in 0..(bytes + straddle).div_ceil(LINE_BYTES) {
        branches::prefetch_read_data::<u8, 0>(start.wrapping_add((line * LINE_BYTES).min(bytes.saturating_sub(1))));
    }
}
