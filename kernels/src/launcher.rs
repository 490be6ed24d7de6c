//! What every launch needs: a device, a layout and its tables.

use crate::common::spec::Spec;
use crate::step::Part;
use crate::{CacheBuffers, Capabilities, DeviceStep, DeviceTensor, KernelError};
use cubecl::prelude::*;
use cubecl::server::Handle;
use turboquant_core::Precision;

/// The grid's limit on every axis under wgpu.
const MAX_CUBES_PER_AXIS: usize = 65_535;

pub(crate) struct Launcher {
    pub client: Client,
    pub capabilities: Capabilities,
    pub spec: Spec,
    pub constants: Handle,
}

/// One part of a step, on a cache that has been checked against that step.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub launcher: &'a Launcher,
    pub step: &'a DeviceStep,
    pub part: &'a Part,
    pub cache: &'a CacheBuffers,
}

impl Launcher {
    pub fn allocate(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<DeviceTensor, KernelError> {
        let bytes = self.buffer_bytes(what, &dims, precision.bytes())?;
        DeviceTensor::contiguous(self.client.empty(bytes), dims, precision)
    }

    /// A grid of at least `cubes`, for kernels that use `cube_index`.
    pub fn grid(&self, cubes: usize) -> CubeCount {
        let rows = cubes.div_ceil(MAX_CUBES_PER_AXIS);
        CubeCount::Static(cubes.div_ceil(rows) as u32, rows as u32, 1)
    }

    /// The most channels per load that suits the exact tokens and all of `tensors`.
    pub fn vector_width(&self, precision: Precision, tensors: &[&DeviceTensor]) -> usize {
        let shape = self.spec.layout.shape();
        let widest =
            (16 / precision.bytes()).min(self.client.properties().hardware.max_vector_size);
        let suits = |&width: &usize| {
            width <= widest
                && shape.key_dim.is_multiple_of(width)
                && shape.value_dim.is_multiple_of(width)
                && tensors.iter().all(|tensor| tensor.is_vectorized_by(width))
        };
        [8, 4, 2].into_iter().find(suits).unwrap_or(1)
    }

    /// Kernels index with 32 bits, which is faster.
    pub fn largest_buffer(&self, element_bytes: usize) -> u64 {
        self.capabilities.buffer_bytes.min(u64::from(u32::MAX) * element_bytes as u64)
    }

    /// The size of a buffer with these dimensions, if the device can hold it.
    pub fn buffer_bytes(
        &self,
        what: &'static str,
        dims: &[usize],
        element_bytes: usize,
    ) -> Result<usize, KernelError> {
        let needed =
            dims.iter().fold(element_bytes as u64, |bytes, &dim| bytes.saturating_mul(dim as u64));
        let available = self.largest_buffer(element_bytes);
        if needed <= available {
            Ok(needed as usize)
        } else {
            Err(KernelError::TooLarge { what, needed, available })
        }
    }

    pub fn check_bindings(&self, needed: usize) -> Result<(), KernelError> {
        let available = self.capabilities.bindings;
        if needed <= available { Ok(()) } else { Err(KernelError::Bindings { needed, available }) }
    }
}
