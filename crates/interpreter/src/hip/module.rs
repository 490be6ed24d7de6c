//! Loading and launching.

use super::device::CURRENT;
use super::graph::submit;
use super::memory::memory;
use super::{give, status};
use crate::CARDS;
use crate::fault::require;
use crate::kernel::{Kernel, Launch};
use cubecl_hip_sys::{HIP_SUCCESS, hipError_t, hipStream_t};
use std::ffi::{CStr, c_char, c_void};
use std::slice;
use std::sync::Arc;

/// The handle of a module is also that of its one function.
struct Module {
    card: usize,
    kernel: Kernel,
}

/// HIP is not told an object's length. It ends with the table of its sections.
unsafe fn object_at<'a>(image: *const u8) -> &'a [u8] {
    let header = unsafe { slice::from_raw_parts(image, 64) };
    let field = |at: usize, bytes| {
        header[at..][..bytes].iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
    };
    unsafe { slice::from_raw_parts(image, field(40, 8) + field(58, 2) * field(60, 2)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLoadData(to: *mut *mut Module, image: *const u8) -> hipError_t {
    let card = CURRENT.get();
    match Kernel::load(unsafe { object_at(image) }, CARDS[card]) {
        Ok(kernel) => unsafe { give(to, Box::into_raw(Box::new(Module { card, kernel }))) },
        Err(fault) => status(Err(fault)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleUnload(module: *mut Module) -> hipError_t {
    drop(unsafe { Box::from_raw(module) });
    HIP_SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleGetFunction(
    to: *mut *const Module,
    module: &Module,
    name: *const c_char,
) -> hipError_t {
    let is_its = unsafe { CStr::from_ptr(name) }.to_bytes() == module.kernel.name.as_bytes();
    status(require(is_its, "the module has no such function")) | unsafe { give(to, module) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLaunchKernel(
    module: &'static Module,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    cube_x: u32,
    cube_y: u32,
    cube_z: u32,
    lds_bytes: u32,
    stream: hipStream_t,
    values: *const *const u8,
    _: *const c_void,
) -> hipError_t {
    let mut arguments = Vec::new();
    for (index, &(offset, size)) in module.kernel.arguments.iter().enumerate() {
        arguments.resize(offset, 0);
        arguments.extend(unsafe { slice::from_raw_parts(values.add(index).read(), size) });
    }
    let (grid, cube) = ([grid_x, grid_y, grid_z], [cube_x, cube_y, cube_z]);
    let launch = Launch { grid, cube, lds_bytes: lds_bytes as usize, arguments };
    submit(stream, Arc::new(move || module.kernel.run(launch.clone(), &mut memory(module.card))))
}
