//! Allocating and copying.

use super::device::CURRENT;
use super::graph::require_no_capture;
use super::{give, status};
use crate::CARDS;
use crate::fault::{Fault, require};
use crate::memory::{Memory, card_of};
use cubecl_hip_sys::{
    HIP_SUCCESS, hipError_t, hipMemcpyKind, hipMemcpyKind_hipMemcpyHostToDevice, hipStream_t,
};
use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

static MEMORIES: LazyLock<[Mutex<Memory>; CARDS.len()]> =
    LazyLock::new(|| std::array::from_fn(|card| Mutex::new(Memory::new(card))));
/// The host's allocations, by address.
static PINNED: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());

pub fn memory(card: usize) -> MutexGuard<'static, Memory> {
    MEMORIES[card % CARDS.len()].lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMalloc(to: *mut u64, bytes: usize) -> hipError_t {
    unsafe { give(to, memory(CURRENT.get()).allocate(bytes)) }
}

#[unsafe(no_mangle)]
extern "C" fn hipFree(address: u64) -> hipError_t {
    status(memory(card_of(address)).free(address))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipHostMalloc(to: *mut *mut u8, bytes: usize, _: c_uint) -> hipError_t {
    let layout = Layout::from_size_align(bytes.max(1), 4096).expect("no buffer is so large");
    let address = unsafe { alloc_zeroed(layout) };
    PINNED.lock().unwrap_or_else(PoisonError::into_inner).insert(address.addr(), layout);
    unsafe { give(to, address) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipFreeHost(address: *mut u8) -> hipError_t {
    let layout = PINNED.lock().unwrap_or_else(PoisonError::into_inner).remove(&address.addr());
    layout.into_iter().for_each(|layout| unsafe { dealloc(address, layout) });
    status(require(layout.is_some(), "the host frees what it has not allocated"))
}

/// Calls `copy` with some bytes of a card.
fn with_bytes(
    address: u64,
    bytes: usize,
    stream: hipStream_t,
    copy: impl FnOnce(*mut u8),
) -> Result<(), Fault> {
    require_no_capture(stream)?;
    if bytes > 0 {
        copy(memory(card_of(address)).bytes(address, bytes)?.as_mut_ptr());
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpyHtoDAsync(
    to: u64,
    from: *const u8,
    bytes: usize,
    stream: hipStream_t,
) -> hipError_t {
    status(with_bytes(to, bytes, stream, |to| unsafe { to.copy_from(from, bytes) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpyDtoHAsync(
    to: *mut u8,
    from: u64,
    bytes: usize,
    stream: hipStream_t,
) -> hipError_t {
    status(with_bytes(from, bytes, stream, |from| unsafe { to.copy_from(from, bytes) }))
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpyDtoDAsync(
    to: u64,
    from: u64,
    bytes: usize,
    stream: hipStream_t,
) -> hipError_t {
    let mut copied = vec![0; bytes];
    unsafe {
        hipMemcpyDtoHAsync(copied.as_mut_ptr(), from, bytes, stream)
            | hipMemcpyHtoDAsync(to, copied.as_ptr(), bytes, stream)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpy2DAsync(
    to: *mut u8,
    to_pitch: usize,
    from: *const u8,
    from_pitch: usize,
    width: usize,
    height: usize,
    kind: hipMemcpyKind,
    stream: hipStream_t,
) -> hipError_t {
    let copy = |row: usize| {
        let (to, from) = (to.wrapping_add(row * to_pitch), from.wrapping_add(row * from_pitch));
        match kind == hipMemcpyKind_hipMemcpyHostToDevice {
            true => unsafe { hipMemcpyHtoDAsync(to.addr() as u64, from, width, stream) },
            false => unsafe { hipMemcpyDtoHAsync(to, from.addr() as u64, width, stream) },
        }
    };
    (0..height).map(copy).find(|&status| status != HIP_SUCCESS).unwrap_or(HIP_SUCCESS)
}
