//! Giving freed memory back to the system. glibc would keep tens of megabytes of what a load frees.

/// Call it before any thread starts. Each further arena keeps megabytes that `trim` cannot reach, and
/// the engine allocates too little for threads to contend.
pub fn limit_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2)
    };
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and releases only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
