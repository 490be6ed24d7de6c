//! Random weights of a size that keeps activations near 1, the same on every device.

use crate::Error;
use crate::checkpoint::weights::Weights;
use burn::tensor::{DType, Device, Tensor, TensorData};
use turboquant_core::SplitMix64;

/// A prime, so that no two rows of a matrix start at the same place.
const RING: usize = 1_000_003;

/// Each tensor is a stretch of one ring of random values. That is repeated on the device, so
/// billions of weights take a moment.
pub(super) struct Seeded {
    /// Uniform between -1 and 1.
    ring: Tensor<2>,
    random: SplitMix64,
}

impl Seeded {
    pub fn new(seed: u64, device: &Device) -> Self {
        let mut random = SplitMix64::new(seed);
        let values = (0..RING).map(|_| (2.0 * random.uniform() - 1.0) as f32).collect();
        Self {
            ring: Tensor::from_data(TensorData::new(values, [1, RING]), (device, DType::F32)),
            random,
        }
    }
}

impl Weights for Seeded {
    fn tensor(
        &mut self,
        name: &str,
        dims: &[usize],
        dtype: DType,
        _: &Device,
    ) -> Result<Tensor<1>, Error> {
        let (centre, spread) = match dims {
            _ if name.ends_with("norm.weight") => (1.0, 0.2),
            [_, inputs] => (0.0, (3.0 / *inputs as f32).sqrt()),
            _ => (0.0, 0.5),
        };
        let (start, count) =
            (self.random.next_u64() as usize % RING, dims.iter().product::<usize>());
        let ring = (self.ring.clone() * spread + centre).cast(dtype);
        let turns = ring.repeat_dim(0, (start + count).div_ceil(RING)).flatten::<1>(0, 1);
        Ok(turns.narrow(0, start, count))
    }
}
