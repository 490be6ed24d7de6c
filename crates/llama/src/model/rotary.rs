//! The rotary position encoding. Positions stay on the device, as the cache's lengths do.

use crate::checkpoint::rope::Frequencies;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

pub(super) struct Rotary {
    /// `[1, rotary_dim]`: each pair's frequency, negated for its first channel and then as it is.
    radians: Tensor<2>,
    gain: f32,
}

/// The encoding of one call's positions, `[1, tokens, 1, rotary_dim]`.
pub(crate) struct Turns {
    cos: Tensor<4>,
    sin: Tensor<4>,
}

impl Rotary {
    pub fn new(frequencies: &Frequencies, device: &Device) -> Self {
        let Frequencies { radians, gain, .. } = frequencies;
        let signed: Vec<f32> =
            radians.iter().map(|radians| -radians).chain(radians.iter().copied()).collect();
        let data = TensorData::new(signed, [1, 2 * radians.len()]);
        Self { radians: Tensor::from_data(data, (device, DType::F32)), gain: *gain }
    }

    /// `first` is the position of the first token, in f32.
    pub fn turns(&self, first: Tensor<1>, tokens: usize, dtype: DType) -> Turns {
        let positions = match tokens {
            1 => first,
            _ => {
                Tensor::<1, Int>::arange(0..tokens as i64, &first.device()).float().cast(DType::F32)
                    + first
            }
        };
        self.turns_at(positions, dtype)
    }

    /// Of any positions, in f32.
    pub fn turns_at(&self, positions: Tensor<1>, dtype: DType) -> Turns {
        let [tokens] = positions.dims();
        let angles = positions.reshape([tokens, 1]) * self.radians.clone();
        let finish = |wave: Tensor<2>| (wave * self.gain).cast(dtype).unsqueeze_dims(&[0, 2]);
        Turns { cos: finish(angles.clone().cos()), sin: finish(angles.sin()) }
    }
}

impl Turns {
    pub fn tokens(&self) -> usize {
        self.cos.dims()[1]
    }

    /// Encodes `[batch, tokens, heads, head_dim]`. A pair is channel `i` of each half of the channels
    /// that turn, which are a head's first.
    pub fn apply(&self, heads: Tensor<4>) -> Tensor<4> {
        let (dim, width) = (heads.dims()[3], self.cos.dims()[3]);
        let part = |first, count| heads.clone().narrow(3, first, count);
        let swapped = Tensor::cat(vec![part(width / 2, width / 2), part(0, width / 2)], 3);
        let turn = |part: Tensor<4>| part * self.cos.clone() + swapped * self.sin.clone();
        if width == dim {
            turn(heads)
        } else {
            Tensor::cat(vec![turn(part(0, width)), part(width, dim - width)], 3)
        }
    }
}
