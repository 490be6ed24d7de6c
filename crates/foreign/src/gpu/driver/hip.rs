//! AMD's driver.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each pointer is as HIP's contract for its function says"
)]

use super::{Binary, Driver, Function, Restore};
use crate::Error;
use cubecl::ir::DeviceIdentity;
use cubecl::ir::amd::GfxArch;
use cubecl_hip_sys as sys;
use cubecl_llvm::{LlvmTarget, PlironCompiler, PlironOptions};
use std::ffi::c_void;
use std::ptr::null_mut;

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match unsafe { sys::$function($($argument),*) } {
            sys::HIP_SUCCESS => Ok(()),
            status => Err(Error::Driver { function: stringify!($function), reason: format!("status {status}") }),
        }
    };
}

pub(super) struct Hip {
    index: i32,
    /// With its features, as in `gfx942:sramecc+:xnack-`.
    architecture: String,
}

impl Hip {
    pub fn new(index: usize, identity: &DeviceIdentity) -> Self {
        Self {
            index: index as i32,
            architecture: identity.fingerprint.trim_start_matches("hip-kernel_").into(),
        }
    }
}

impl Driver for Hip {
    fn compiler(&self) -> (PlironCompiler, PlironOptions) {
        let arch = Some(GfxArch::parse(&self.architecture));
        let options = PlironOptions { arch, grid_constants: false, ..Default::default() };
        (PlironCompiler { target: LlvmTarget::AmdGpu }, options)
    }

    fn target(&self) -> String {
        self.architecture.replace(':', "_")
    }

    fn enter(&self) -> Result<Restore, Error> {
        let mut before = 0;
        call!(hipGetDevice(&mut before))?;
        call!(hipSetDevice(self.index))?;
        Ok(Restore(Box::new(move || drop(call!(hipSetDevice(before))))))
    }

    fn relax_capture(&self) -> Result<Restore, Error> {
        let mut mode = sys::hipStreamCaptureMode_hipStreamCaptureModeRelaxed;
        call!(hipThreadExchangeStreamCaptureMode(&mut mode))?;
        Ok(Restore(Box::new(move || drop(call!(hipThreadExchangeStreamCaptureMode(&mut mode))))))
    }

    fn is_capturing(&self, stream: usize) -> Result<bool, Error> {
        let mut status = sys::hipStreamCaptureStatus_hipStreamCaptureStatusNone;
        call!(hipStreamIsCapturing(stream as _, &mut status))?;
        Ok(status != sys::hipStreamCaptureStatus_hipStreamCaptureStatusNone)
    }

    fn load(&self, binary: &Binary) -> Result<usize, Error> {
        let (mut module, mut function) = (null_mut(), null_mut());
        call!(hipModuleLoadData(&mut module, binary.image.as_ptr().cast()))?;
        call!(hipModuleGetFunction(&mut function, module, binary.entry.as_ptr()))?;
        Ok(function as usize)
    }

    fn upload(&self, bytes: &[u8]) -> Result<usize, Error> {
        let (mut address, mut stream) = (null_mut(), null_mut());
        call!(hipMalloc(&mut address, bytes.len()))?;
        call!(hipStreamCreateWithFlags(&mut stream, sys::hipStreamNonBlocking))?;
        call!(hipMemcpyHtoDAsync(address, bytes.as_ptr().cast_mut().cast(), bytes.len(), stream))?;
        call!(hipStreamSynchronize(stream))?;
        call!(hipStreamDestroy(stream))?;
        Ok(address as usize)
    }

    unsafe fn free(&self, address: usize) -> Result<(), Error> {
        call!(hipFree(address as _))
    }

    fn synchronize(&self) -> Result<(), Error> {
        call!(hipDeviceSynchronize())
    }

    unsafe fn launch(
        &self,
        Function { handle, cube: [width, height, depth], shared_bytes }: Function,
        [x, y, z]: [u32; 3],
        stream: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<(), Error> {
        let (stream, arguments) = (stream as _, arguments.as_mut_ptr());
        call!(hipModuleLaunchKernel(
            handle as _,
            x,
            y,
            z,
            width,
            height,
            depth,
            shared_bytes,
            stream,
            arguments,
            null_mut()
        ))
    }
}
