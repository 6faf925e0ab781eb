//! Giving freed memory back to the system. Start-up and naming each need far more than capturing does.

/// Makes later threads share the main thread's heap, the only one whose free end glibc cuts off in [`trim`].
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}
