//! Giving freed memory back to the system.

/// glibc keeps what a load has freed, tens of megabytes, in case it is needed again.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and releases only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
