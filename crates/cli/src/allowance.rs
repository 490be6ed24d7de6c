//! A limit on what a chat template may allocate. It is a program from the model's folder, and one that doubles
//! a string needs only a few steps to take all memory.

use crate::output::note;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const UNLIMITED: usize = usize::MAX;

/// Bytes that may still be allocated. Freeing gives none back, so this also ends a template that churns.
static LEFT: AtomicUsize = AtomicUsize::new(UNLIMITED);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

/// Ends the process, as for bad input, if `work` allocates more than `bytes` in all.
pub fn within<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    LEFT.store(bytes, Relaxed);
    let result = work();
    LEFT.store(UNLIMITED, Relaxed);
    result
}

fn spend(bytes: usize) {
    let less = |left: usize| (left != UNLIMITED).then(|| left.saturating_sub(bytes));
    if LEFT.fetch_update(Relaxed, Relaxed, less).is_ok_and(|left| left < bytes) {
        LEFT.store(UNLIMITED, Relaxed);
        // An allocator must not unwind, and a null pointer would abort.
        note("error: the model's chat template failed: it takes too much memory");
        std::process::exit(2);
    }
}

// SAFETY: every call goes to the system's allocator with the caller's arguments.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        spend(layout.size());
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        spend(layout.size());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        spend(size.saturating_sub(layout.size()));
        // SAFETY: as above.
        unsafe { System.realloc(old, layout, size) }
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(old, layout) }
    }
}
