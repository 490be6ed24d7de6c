//! One kind of layer on one device.

use crate::{Call, Error, host};
use std::path::PathBuf;
use turboquant_core::Layout;
use turboquant_runtime::Softmax;
use turboquant_runtime::cpu::CpuEngine;

/// Where a layer's buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// The host's memory.
    Cpu,
    /// The GPU of this number, in its primary context.
    Cuda(usize),
    /// The GPU of this number.
    Hip(usize),
}

/// What a layer does.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Of its cache.
    pub layout: Layout,
    /// Its learned sinks are not these, but a tensor of each call.
    pub softmax: Softmax,
    /// A tuning profile, to use before the others.
    pub profile: Option<PathBuf>,
    /// Where compiled kernels are kept. No other build may use it.
    pub kernel_folder: Option<PathBuf>,
}

/// The work of any number of caches that have the same settings. It keeps none of their tokens.
pub struct Layer(Inner);

enum Inner {
    Cpu(Box<CpuEngine>, Softmax),
    #[cfg(any(feature = "cuda", feature = "hip"))]
    Gpu(Box<crate::gpu::Layer>),
}

impl Layer {
    /// Opens the device, if that is a GPU.
    pub fn new(settings: Settings, place: Place) -> Result<Self, Error> {
        match place {
            Place::Cpu => Ok(Inner::Cpu(CpuEngine::new(settings.layout).into(), settings.softmax)),
            #[cfg(not(feature = "cuda"))]
            Place::Cuda(_) => Err(Error::NotBuilt { runtime: "cuda" }),
            #[cfg(not(feature = "hip"))]
            Place::Hip(_) => Err(Error::NotBuilt { runtime: "hip" }),
            #[cfg(any(feature = "cuda", feature = "hip"))]
            _ => Ok(Inner::Gpu(crate::gpu::Layer::new(settings, place)?.into())),
        }
        .map(Self)
    }

    /// Runs a call. On a GPU that only queues its launches on `stream`, which may be capturing a graph, and `scratch`
    /// gives the address of so many bytes for them.
    ///
    /// # Safety
    /// Every address is of this layer's device, and is good for its buffer or tensor until the work is done. Nothing else
    /// uses the cache's memory or the outputs meanwhile.
    #[cfg_attr(
        not(any(feature = "cuda", feature = "hip")),
        allow(unused_variables, reason = "the CPU has neither")
    )]
    pub unsafe fn run<E: From<Error>>(
        &self,
        call: &Call,
        stream: usize,
        scratch: impl FnOnce(usize) -> Result<usize, E>,
    ) -> Result<(), E> {
        match &self.0 {
            // SAFETY: the caller's.
            Inner::Cpu(engine, softmax) => Ok(unsafe { host::run(engine, softmax, call) }?),
            #[cfg(any(feature = "cuda", feature = "hip"))]
            // SAFETY: the same.
            Inner::Gpu(gpu) => unsafe { gpu.run(call, stream, scratch) },
        }
    }
}
