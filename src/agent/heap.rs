//! Giving memory back. glibc would keep all that the largest step ever needed.

#![cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "nix does not wrap these two calls"))]

/// Has all threads share one heap, since glibc never trims the end of the others.
pub fn use_one_heap() {
    // SAFETY: It takes no pointer, and no other thread has started yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1)
    };
}

/// Hands the heap's free pages back to the kernel.
pub fn release_unused() {
    // SAFETY: It takes no pointer, locks the heap itself, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0)
    };
}
