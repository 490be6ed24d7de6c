//! The host's memory.

/// Whether the system would give `bytes` at once. A `Vec` that does not fit aborts the process, and
/// many that fit only one at a time get it killed when they are filled. The pages are never touched.
pub fn can_allocate(bytes: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    let is_granted = probe.try_reserve_exact(bytes).is_ok();
    // The optimizer may take an unused allocation to succeed.
    std::hint::black_box(&probe);
    is_granted
}
