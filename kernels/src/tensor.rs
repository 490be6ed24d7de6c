//! A caller's tensor on the device.

use crate::KernelError;
use crate::common::tokens::StridedLaunch;
use crate::common::whole;
use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};
use turboquant_core::Precision;

/// A `[sequences, heads, tokens, dim]` view of a buffer, with any strides. If its first dimension is 1, all of
/// a step's sequences share it.
#[derive(Clone, Debug)]
pub struct DeviceTensor {
    handle: Handle,
    dims: [usize; 4],
    strides: [usize; 4],
    precision: Precision,
}

impl DeviceTensor {
    /// `strides` count elements.
    ///
    /// # Errors
    /// If the view is empty or misaligned, reaches past the buffer, or past what 32 bits can index.
    pub fn new(
        handle: Handle,
        dims: [usize; 4],
        strides: [usize; 4],
        precision: Precision,
    ) -> Result<Self, KernelError> {
        let bytes = handle.size_in_used();
        let elements = (bytes / precision.bytes() as u64).min(u32::MAX.into());
        let last = dims.iter().zip(strides).try_fold(0usize, |last, (dim, stride)| {
            last.checked_add(dim.checked_sub(1)?.checked_mul(stride)?)
        });
        let is_aligned = handle.offset_start.unwrap_or(0).is_multiple_of(precision.bytes() as u64);
        if is_aligned && last.is_some_and(|last| (last as u64) < elements) {
            Ok(Self { handle, dims, strides, precision })
        } else {
            Err(KernelError::Strides { dims, strides, bytes })
        }
    }

    /// The same, with no gaps.
    pub fn contiguous(
        handle: Handle,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<Self, KernelError> {
        let [_, heads, tokens, dim] = dims;
        let head = tokens.saturating_mul(dim);
        Self::new(handle, dims, [heads.saturating_mul(head), head, dim, 1], precision)
    }

    /// Copies contiguous `values` to the device, rounded to `precision`.
    pub fn upload(
        client: &Client,
        values: &[f32],
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<Self, KernelError> {
        Self::contiguous(client.create_from_slice(&precision.to_bytes(values)), dims, precision)
    }

    /// Its values in order. It waits for the kernels that write them.
    pub fn download(&self, client: &Client) -> Result<Vec<f32>, ServerError> {
        let values = self.precision.from_bytes(&client.read_one(self.handle.clone())?);
        let value = |mut index: usize| {
            let mut offset = 0;
            for (dim, stride) in self.dims.into_iter().zip(self.strides).rev() {
                (offset, index) = (offset + index % dim * stride, index / dim);
            }
            values[offset]
        };
        Ok((0..self.dims.iter().product()).map(value).collect())
    }

    /// The buffer.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// `[sequences, heads, tokens, dim]`.
    pub fn dims(&self) -> [usize; 4] {
        self.dims
    }

    /// The type of its elements.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Whether every run of `width` channels is contiguous and aligned to its size.
    pub(crate) fn is_vectorized_by(&self, width: usize) -> bool {
        let start = self.handle.offset_start.unwrap_or(0) as usize;
        self.strides[3] == 1
            && start.is_multiple_of(width * self.precision.bytes())
            && (0..3).all(|axis| self.dims[axis] == 1 || self.strides[axis].is_multiple_of(width))
    }

    /// As a kernel's argument, in vectors of a `width` that is 1 or that it is vectorized by.
    pub(crate) fn argument<E: Float, N: Size>(&self, width: usize) -> StridedLaunch<E, N> {
        let [sequence, head, token, channel] = self.strides;
        let sequence = if self.dims[0] == 1 { 0 } else { sequence };
        let data = whole(&self.handle, self.precision.bytes());
        StridedLaunch::new(data, sequence / width, head / width, token / width, channel)
    }
}
