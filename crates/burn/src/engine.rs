//! From burn's devices and dtypes to the runtime's engine.

use crate::Error;
use crate::inputs::{describe, dtype_of, precision_of};
use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device};
use std::path::Path;
use turboquant_core::{Layout, Precision};
use turboquant_runtime::Engine;

#[cfg_attr(
    not(any(feature = "cube", feature = "remote")),
    allow(unused_variables, reason = "only a GPU has profiles")
)]
pub(crate) fn open(
    layout: Layout,
    profile: Option<&Path>,
    device: &Device,
) -> Result<Engine, Error> {
    let refuse =
        |reason: &str| Error::UnsupportedDevice { device: describe(device), reason: reason.into() };
    if device.is_autodiff() {
        return Err(refuse(
            "it has autodiff on, and the cache is for inference; use `without_autodiff()`",
        ));
    }
    #[allow(unreachable_patterns, reason = "burn has other backends if a user turns them on")]
    match device.as_dispatch() {
        DispatchDevice::Flex(_) => Ok(Engine::cpu(layout)),
        #[cfg(feature = "cube")]
        DispatchDevice::Cube(gpu) => {
            Ok(Engine::Gpu(turboquant_runtime::gpu::GpuEngine::new(layout, profile, gpu)?.into()))
        }
        #[cfg(feature = "remote")]
        DispatchDevice::Remote(_) if profile.is_some() => {
            Err(refuse("a worker reads the profiles of its own machine; leave out `with_profile`"))
        }
        #[cfg(feature = "remote")]
        DispatchDevice::Remote(_) => {
            Ok(Engine::Remote(Box::new(layout), crate::remote::limits(layout, device)?))
        }
        _ => Err(refuse(
            "expected Flex, or a device whose feature (`wgpu`, `cuda`, `hip`, `remote`) burn-turboquant has",
        )),
    }
}

pub(crate) fn precision(engine: &Engine, dtype: DType) -> Result<Precision, Error> {
    let supported = engine.precisions();
    precision_of(dtype).filter(|precision| supported.contains(precision)).ok_or_else(|| {
        Error::UnsupportedDType {
            expected: supported.iter().copied().map(dtype_of).collect(),
            given: dtype,
        }
    })
}

/// Whether there is the memory now for all of these buffers, of so many bytes each.
pub(crate) fn check_memory(
    engine: &Engine,
    device: &Device,
    buffers: &[usize],
) -> Result<(), Error> {
    // Fusion may be holding back allocations, and releases too.
    device.flush().map_err(Error::device_failed)?;
    let needed = buffers.iter().copied().fold(0, usize::saturating_add);
    let has_memory = match engine {
        #[cfg(feature = "remote")]
        Engine::Remote(layout, _) => crate::remote::has_memory_for(**layout, buffers, device)?,
        _ => engine.has_memory_for(buffers),
    };
    if has_memory { Ok(()) } else { Err(Error::OutOfMemory { needed }) }
}

/// Refuses tokens under `burn::tensor::capture`, which runs its closure four times and replays it with no count.
pub(crate) fn check_not_capturing(device: &Device) -> Result<(), Error> {
    match device.as_dispatch() {
        #[cfg(feature = "cube")]
        DispatchDevice::Cube(gpu) if gpu.client().is_capturing() => Err(Error::Capture {
            reason: "burn's own capture would append its tokens several times; use a CapturedStep, or StepGraphs for a pool",
        }),
        _ => Ok(()),
    }
}
