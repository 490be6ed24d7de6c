//! From named tensors to burn's layers.

use super::projection::Projection;
use crate::checkpoint::weights::Weights;
use crate::{Error, LlamaConfig};
use burn::module::Param;
use burn::nn::RmsNorm;
use burn::tensor::{DType, Device, Tensor};

pub(super) struct Loader<'a> {
    pub weights: &'a mut dyn Weights,
    pub config: &'a LlamaConfig,
    pub dtype: DType,
    pub device: &'a Device,
}

impl Loader<'_> {
    pub fn tensor<const D: usize>(
        &mut self,
        name: &str,
        dims: [usize; D],
    ) -> Result<Tensor<D>, Error> {
        Ok(self.weights.tensor(name, &dims, self.dtype, self.device)?.reshape(dims))
    }

    /// One layer for all of `parts`, each a name and a number of outputs: one product, not several.
    pub fn linear(
        &mut self,
        parts: &[(String, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Result<Projection, Error> {
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for (name, outputs) in parts {
            weights.push(self.tensor(&format!("{name}.weight"), [*outputs, inputs])?);
            if has_bias {
                biases.push(self.tensor(&format!("{name}.bias"), [*outputs])?);
            }
        }
        Ok(Projection::new(Tensor::cat(weights, 0), has_bias.then(|| Tensor::cat(biases, 0))))
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<RmsNorm, Error> {
        let gamma = Param::from_tensor(self.tensor(&format!("{name}.weight"), [width])?);
        Ok(RmsNorm { gamma, epsilon: self.config.norm_epsilon })
    }
}
