//! Finding and choosing a card.

use super::give;
use crate::CARDS;
use crate::wave::LANES;
use cubecl_hip_sys::{
    HIP_SUCCESS, hipDeviceProp_tR0600, hipError_t, hipError_t_hipErrorInvalidDevice,
    hipError_t_hipErrorNotSupported,
};
use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint};

/// Far less than a card's, since CubeCL sizes its pages by it and the host must hold them.
const MEMORY_BYTES: usize = 4 << 30;

thread_local! {
    pub static CURRENT: Cell<usize> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetDeviceCount(count: *mut c_int) -> hipError_t {
    unsafe { give(count, CARDS.len() as c_int) }
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDevice(index: c_int) -> hipError_t {
    if index as usize >= CARDS.len() {
        return hipError_t_hipErrorInvalidDevice;
    }
    CURRENT.set(index as usize);
    HIP_SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetDevice(index: *mut c_int) -> hipError_t {
    unsafe { give(index, CURRENT.get() as c_int) }
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDeviceFlags(_: c_uint) -> hipError_t {
    HIP_SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetDevicePropertiesR0600(
    to: *mut hipDeviceProp_tR0600,
    index: c_int,
) -> hipError_t {
    let Some(card) = CARDS.get(index as usize) else { return hipError_t_hipErrorInvalidDevice };
    let mut properties: hipDeviceProp_tR0600 = unsafe { std::mem::zeroed() };
    for (field, text) in [
        (&mut properties.name, format!("{} (interpreted)", card.name)),
        (&mut properties.gcnArchName, format!("{}:sramecc+:xnack-", card.architecture)),
    ] {
        field.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
    }
    properties.warpSize = LANES as c_int;
    properties.multiProcessorCount = card.compute_units;
    properties.sharedMemPerBlock = card.lds_bytes;
    properties.maxGridSize = [c_int::MAX, 65_536, 65_536];
    properties.maxThreadsPerBlock = 1024;
    properties.maxThreadsDim = [1024; 3];
    properties.textureAlignment = 256;
    unsafe { give(to, properties) }
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetPCIBusId(_: *mut c_char, _: c_int, _: c_int) -> hipError_t {
    hipError_t_hipErrorNotSupported
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemGetInfo(free: *mut usize, total: *mut usize) -> hipError_t {
    unsafe { give(free, MEMORY_BYTES) | give(total, MEMORY_BYTES) }
}
