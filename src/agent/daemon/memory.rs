//! Keeping the daemon small between passes.

/// Hands the heap's free pages back. glibc would keep all that the largest pass ever needed.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "no crate wraps malloc_trim")]
pub fn release_unused() {
    // SAFETY: It takes no pointer, locks the heap itself, and touches only memory that is free.
    unsafe { nix::libc::malloc_trim(0) };
}

#[cfg(not(target_env = "gnu"))]
pub fn release_unused() {}
