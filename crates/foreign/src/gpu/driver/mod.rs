//! All that differs between the vendors.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "hip")]
mod hip;

use super::binary::Binary;
use crate::{Error, Place};
use cubecl::Device;
use cubecl::prelude::Client;
use cubecl_llvm::{PlironCompiler, PlironOptions};
use std::ffi::c_void;

/// A loaded kernel.
#[derive(Clone, Copy)]
pub(super) struct Function {
    pub handle: usize,
    pub cube: [u32; 3],
    pub shared_bytes: u32,
}

/// Puts some state of the thread back when it is dropped.
pub(super) struct Restore(Box<dyn FnMut()>);

impl Drop for Restore {
    fn drop(&mut self) {
        self.0();
    }
}

/// One GPU. The calls after `enter` need that to be current.
pub(super) trait Driver: Send + Sync {
    fn compiler(&self) -> (PlironCompiler, PlironOptions);

    /// A name for what that compiles for.
    fn target(&self) -> String;

    /// Makes it the thread's current device.
    fn enter(&self) -> Result<Restore, Error>;

    /// Lets the thread allocate and load while a stream is being captured.
    fn relax_capture(&self) -> Result<Restore, Error>;

    fn is_capturing(&self, stream: usize) -> Result<bool, Error>;

    /// Gives the handle of its function.
    fn load(&self, binary: &Binary) -> Result<usize, Error>;

    /// Gives the address of a copy. It waits for that alone, on a stream of its own.
    fn upload(&self, bytes: &[u8]) -> Result<usize, Error>;

    /// # Safety
    /// It is an upload, and no launch that reads it is still to come.
    unsafe fn free(&self, address: usize) -> Result<(), Error>;

    /// Waits for every stream.
    fn synchronize(&self) -> Result<(), Error>;

    /// # Safety
    /// There is a pointer to each of its arguments, and they suit it.
    unsafe fn launch(
        &self,
        function: Function,
        grid: [u32; 3],
        stream: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<(), Error>;
}

/// With CubeCL's own device and client, which describe it.
pub(super) fn open(place: Place) -> Result<(Device, Client, Box<dyn Driver>), Error> {
    let open = turboquant_runtime::gpu::open;
    match place {
        #[cfg(feature = "cuda")]
        Place::Cuda(index) => {
            let device = Device::Cuda(cubecl::device::CudaDevice::new(index));
            let client = open(&device)?;
            let driver = cuda::Cuda::new(index, &client.properties().identity)?;
            Ok((device, client, Box::new(driver)))
        }
        #[cfg(feature = "hip")]
        Place::Hip(index) => {
            let device = Device::Hip(cubecl::device::AmdDevice::new(index));
            let client = open(&device)?;
            let driver = hip::Hip::new(index, &client.properties().identity);
            Ok((device, client, Box::new(driver)))
        }
        _ => unreachable!("the layer has refused it"),
    }
}
