//! NVIDIA's driver.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each pointer is as the driver's contract for its function says"
)]

use super::{Binary, Driver, Function, Restore};
use crate::Error;
use cubecl::ir::DeviceIdentity;
use cubecl::ir::nvidia::SmArch;
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_llvm::nvptx::ptx_version::PtxVersion;
use cubecl_llvm::{LlvmTarget, PlironCompiler, PlironOptions};
use cudarc::driver::sys::{
    self, CUfunction_attribute, CUstream_flags, CUstreamCaptureMode, CUstreamCaptureStatus,
};
use std::ffi::c_void;
use std::ptr::null_mut;

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        unsafe { sys::$function($($argument),*) }
            .result()
            .map_err(|error| Error::Driver { function: stringify!($function), reason: error.to_string() })
    };
}

pub(super) struct Cuda {
    /// The primary one, which PyTorch uses too.
    context: usize,
    version: u32,
    has_tensor_cores: bool,
    driver_version: i32,
}

impl Cuda {
    pub fn new(index: usize, identity: &DeviceIdentity) -> Result<Self, Error> {
        let (mut device, mut context, mut driver_version) = (0, null_mut(), 0);
        call!(cuDeviceGet(&mut device, index as i32))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        call!(cuDriverGetVersion(&mut driver_version))?;
        let version =
            identity.fingerprint.trim_start_matches("ptx_sm").parse().expect("CubeCL names it so");
        let has_tensor_cores = CudaArchitecture::has_tensor_cores(version, &identity.name);
        Ok(Self { context: context as usize, version, has_tensor_cores, driver_version })
    }
}

impl Driver for Cuda {
    fn compiler(&self) -> (PlironCompiler, PlironOptions) {
        let options = PlironOptions {
            sm_arch: Some(SmArch::new(self.version, self.has_tensor_cores)),
            ptx_version: PtxVersion::for_driver(self.driver_version),
            grid_constants: self.version >= 70,
            ..Default::default()
        };
        (PlironCompiler { target: LlvmTarget::Nvptx }, options)
    }

    fn target(&self) -> String {
        format!("sm_{}-{}", self.version, self.driver_version)
    }

    fn enter(&self) -> Result<Restore, Error> {
        call!(cuCtxPushCurrent_v2(self.context as _))?;
        Ok(Restore(Box::new(|| drop(call!(cuCtxPopCurrent_v2(&mut null_mut()))))))
    }

    fn relax_capture(&self) -> Result<Restore, Error> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
        Ok(Restore(Box::new(move || drop(call!(cuThreadExchangeStreamCaptureMode(&mut mode))))))
    }

    fn is_capturing(&self, stream: usize) -> Result<bool, Error> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        call!(cuStreamIsCapturing(stream as _, &mut status))?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn load(&self, binary: &Binary) -> Result<usize, Error> {
        let (mut module, mut function) = (null_mut(), null_mut());
        call!(cuModuleLoadData(&mut module, binary.image.as_ptr().cast()))?;
        call!(cuModuleGetFunction(&mut function, module, binary.entry.as_ptr()))?;
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        call!(cuFuncSetAttribute(function, limit, binary.shared_bytes as i32))?;
        Ok(function as usize)
    }

    fn upload(&self, bytes: &[u8]) -> Result<usize, Error> {
        let (mut address, mut stream) = (0, null_mut());
        call!(cuMemAlloc_v2(&mut address, bytes.len()))?;
        call!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        call!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream))?;
        call!(cuStreamSynchronize(stream))?;
        call!(cuStreamDestroy_v2(stream))?;
        Ok(address as usize)
    }

    unsafe fn free(&self, address: usize) -> Result<(), Error> {
        call!(cuMemFree_v2(address as u64))
    }

    fn synchronize(&self) -> Result<(), Error> {
        call!(cuCtxSynchronize())
    }

    unsafe fn launch(
        &self,
        Function { handle, cube: [width, height, depth], shared_bytes }: Function,
        [x, y, z]: [u32; 3],
        stream: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<(), Error> {
        let (stream, arguments) = (stream as _, arguments.as_mut_ptr());
        call!(cuLaunchKernel(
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
