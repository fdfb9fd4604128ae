//! How glibc's heap takes memory from the system and gives it back. It would keep tens of megabytes of what a load frees.

/// Call it before any thread starts. Each further arena keeps megabytes that `trim` cannot reach, and
/// the engine allocates too little for threads to contend.
pub fn limit_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2)
    };
}

/// Puts the main thread's heap on huge pages, where the system has them, and gives none of it back. That suits a command which
/// reads small things all over a large heap, and then ends.
pub fn prefer_huge_pages() {
    #[cfg(target_env = "gnu")]
    {
        // It costs nothing until it is touched. What lies beyond has small pages.
        const BYTES: usize = 1 << 30;
        const HUGE_PAGE_BYTES: usize = 2 << 20;
        // SAFETY: the block is this function's own until it is freed, and the advice changes none of its content.
        unsafe {
            libc::mallopt(libc::M_MMAP_MAX, 0);
            libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
            let mut block = std::ptr::null_mut();
            if libc::posix_memalign(&mut block, HUGE_PAGE_BYTES, BYTES) == 0 {
                libc::madvise(block, BYTES, libc::MADV_HUGEPAGE);
                libc::free(block);
            }
        }
    }
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and releases only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
