//! Giving memory back. glibc would keep all that the largest step ever needed.

#![cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "nix does not wrap these two calls"))]

/// Has the free end of every thread's heap given back, which [`release_unused`] does only for the first.
pub fn trim_every_heap() {
    // SAFETY: It takes no pointer, and no other thread has started yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, 1 << 20)
    };
}

/// Runs `work` on a thread, and so a heap, of its own. What it makes to last then shares no page
/// with what is about to be freed here.
pub fn apart<T: Send>(work: impl Fn() -> T + Sync) -> T {
    super::threads::both_at_once(|| (), work).1
}

/// Hands the heap's free pages back to the kernel.
pub fn release_unused() {
    // SAFETY: It takes no pointer, locks the heap itself, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0)
    };
}
