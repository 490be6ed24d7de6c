use crate::inputs::Batch;
use turboquant_core::Layout;

/// The size of a cache, and of what it replaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// Bytes that its tokens fill: codes, scales, offsets and exact tokens.
    pub used_bytes: usize,
    /// Bytes that it holds on the device, with the room for later tokens.
    pub allocated_bytes: usize,
    /// Bytes of the same tokens in a dense cache of the dtype that they were given in.
    pub dense_bytes: usize,
    /// The numbers in all of its keys and values.
    pub values: usize,
}

impl Memory {
    pub(crate) fn of(layout: Layout, batch: Batch, length: usize, allocated_bytes: usize) -> Self {
        let values =
            batch.sequences * layout.seen(length).len() * layout.shape().values_per_token();
        let used_bytes = batch.sequences * layout.used_bytes(length, batch.precision);
        Self { used_bytes, allocated_bytes, dense_bytes: values * batch.precision.bytes(), values }
    }

    /// Bytes of the same tokens in a dense bf16 cache.
    pub fn bf16_bytes(&self) -> usize {
        2 * self.values
    }

    /// Used bits for each number; zero for an empty cache.
    pub fn bits_per_value(&self) -> f64 {
        8.0 * self.used_bytes as f64 / self.values.max(1) as f64
    }
}

impl std::iter::Sum for Memory {
    /// The size of several layers together.
    fn sum<I: Iterator<Item = Self>>(layers: I) -> Self {
        layers.fold(Self::default(), |total, layer| Self {
            used_bytes: total.used_bytes + layer.used_bytes,
            allocated_bytes: total.allocated_bytes + layer.allocated_bytes,
            dense_bytes: total.dense_bytes + layer.dense_bytes,
            values: total.values + layer.values,
        })
    }
}
