//! The functions of the HIP library that CubeCL calls. Every call ends before it returns.

#![allow(non_snake_case, reason = "these are HIP's names")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each pointer is as HIP's contract for its function says"
)]

mod device;
mod graph;
mod memory;
mod module;
mod stream;

use crate::fault::Fault;
use cubecl_hip_sys::{HIP_SUCCESS, hipError_t, hipError_t_hipErrorLaunchFailure};

/// A status has no room for the cause, so that is printed.
fn status(result: Result<(), Fault>) -> hipError_t {
    result.map_or_else(
        |fault| {
            eprintln!("interpreter: {fault}");
            hipError_t_hipErrorLaunchFailure
        },
        |()| HIP_SUCCESS,
    )
}

/// Returns a value through a pointer.
unsafe fn give<T>(to: *mut T, value: T) -> hipError_t {
    unsafe { to.write(value) };
    HIP_SUCCESS
}
