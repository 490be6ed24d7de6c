//! The rotary position encoding. Positions stay on the device, as the cache's lengths do.

use super::finish::Finish;
use crate::checkpoint::rope::Frequencies;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

pub(super) struct Rotary {
    /// `[1, rotary_dim]`: each pair's frequency, negated for its first channel and then as it is.
    radians: Tensor<2>,
    gain: f32,
}

/// The encoding of one call's positions, `[batch × tokens, rotary_dim]`.
pub(crate) struct Angles {
    cos: Tensor<2>,
    sin: Tensor<2>,
}

impl Rotary {
    pub fn new(frequencies: &Frequencies, device: &Device) -> Self {
        let Frequencies { radians, gain, .. } = frequencies;
        let signed: Vec<f32> =
            radians.iter().map(|radians| -radians).chain(radians.iter().copied()).collect();
        let data = TensorData::new(signed, [1, 2 * radians.len()]);
        Self { radians: Tensor::from_data(data, (device, DType::F32)), gain: *gain }
    }

    /// `first` is the position of the first token, in f32: of each row of the batch, or one for all.
    pub fn angles(&self, first: Tensor<1>, [batch, tokens]: [usize; 2], dtype: DType) -> Angles {
        let (device, first) = (first.device(), first.unsqueeze_dim::<2>(1));
        let positions = match tokens {
            1 => first,
            _ => {
                Tensor::<1, Int>::arange(0..tokens as i64, &device)
                    .float()
                    .cast(DType::F32)
                    .unsqueeze()
                    + first
            }
        };
        self.angles_at(positions.expand([batch, tokens]).flatten(0, 1), dtype)
    }

    /// Of any positions, in f32.
    pub fn angles_at(&self, positions: Tensor<1>, dtype: DType) -> Angles {
        let angles = positions.unsqueeze_dim(1) * self.radians.clone();
        let finish = |wave: Tensor<2>| (wave * self.gain).cast(dtype);
        Angles { cos: finish(angles.clone().cos()), sin: finish(angles.sin()) }
    }
}

impl Angles {
    /// Encodes `[batch × tokens, heads, head_dim]`. A pair is channel `i` of each half of the channels
    /// that turn, which are a head's first.
    pub fn apply(&self, heads: Tensor<3>) -> Tensor<3> {
        let (dim, width) = (heads.dims()[2], self.cos.dims()[1]);
        let part = |first, count| heads.clone().narrow(2, first, count);
        let swapped = Tensor::cat(vec![part(width / 2, width / 2), part(0, width / 2)], 2);
        let [cos, sin] = [&self.cos, &self.sin].map(|wave| wave.clone().unsqueeze_dim::<3>(1));
        let turn = |part: Tensor<3>| part * cos + swapped * sin;
        if width == dim {
            turn(heads)
        } else {
            Tensor::cat(vec![turn(part(0, width)), part(width, dim - width)], 2)
        }
    }

    /// The same for the first `heads` of a product, if all of their channels turn.
    pub(super) fn as_finish(&self, heads: usize, head_dim: usize) -> Option<Finish> {
        let rope = || Finish::Rope {
            cos: self.cos.clone(),
            sin: self.sin.clone(),
            outputs: heads * head_dim,
        };
        (self.cos.dims()[1] == head_dim).then(rope)
    }
}
