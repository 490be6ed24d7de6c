//! The two kinds of normalization.

use burn::nn::{LayerNorm, RmsNorm};
use burn::tensor::Tensor;

pub(crate) enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

impl Norm {
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        match self {
            Self::Rms(norm) => norm.forward(input),
            Self::Layer(norm) => norm.forward(input),
        }
    }
}
