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

/// Unmaps the pages of this program's code and constants. Those that are needed again come back from the page cache, and the many that
/// only start-up has used stop counting as resident. Only the first call does anything.
pub fn release_start_up_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    static ONCE: std::sync::Once = std::sync::Once::new();
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker puts only read-only segments between these two symbols, so the file has the same content.
    ONCE.call_once(|| unsafe {
        libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_DONTNEED);
    });
}
