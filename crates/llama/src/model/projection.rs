//! A linear layer that keeps a GPU busy when it has only a few rows to multiply.
//!
//! burn's kernels give each cube some outputs and all of the inputs, so a decode step's narrow layers
//! would occupy a fraction of the device. Here the inputs are cut into slices, which are multiplied
//! as one batch and then added up. Where there are kernels of our own, there is no need.

use super::finish::Finish;
#[cfg(feature = "cuda")]
use super::fused::Fused;
use super::norm::Norm;
use burn::tensor::activation::silu;
use burn::tensor::{Device, Tensor};
use burn_turboquant::precise::f32_terms;

/// Outputs, over all slices, that fill a large GPU.
const ENOUGH_OUTPUTS: usize = 32_768;
const NARROWEST_SLICE: usize = 512;
/// So that slices are whole tiles.
const SLICE_ALIGNMENT: usize = 64;

pub(super) struct Projection {
    /// `[slices, inputs of a slice, outputs]`, as a view of the transpose.
    weight: Tensor<3>,
    bias: Option<Tensor<2>>,
    #[cfg(feature = "cuda")]
    kernels: Option<Fused>,
}

fn slices(outputs: usize, inputs: usize, device: &Device) -> usize {
    let most =
        if *device == Device::flex() { 1 } else { (ENOUGH_OUTPUTS / outputs).next_power_of_two() };
    let suits = |&slices: &usize| {
        inputs.is_multiple_of(slices * SLICE_ALIGNMENT) && inputs / slices >= NARROWEST_SLICE
    };
    (2..=most).rev().find(suits).unwrap_or(1)
}

impl Projection {
    /// `weight` is `[outputs, inputs]`, as checkpoints have it.
    pub fn new(weight: Tensor<2>, bias: Option<Tensor<1>>) -> Self {
        let [outputs, inputs] = weight.dims();
        let (bias, slices) =
            (bias.map(Tensor::unsqueeze), slices(outputs, inputs, &weight.device()));
        #[cfg(feature = "cuda")]
        let kernels = Fused::new(&weight, bias.clone());
        #[cfg(feature = "cuda")]
        let slices = if kernels.is_some() { 1 } else { slices };
        let weight = match slices {
            1 => weight.unsqueeze(),
            slices => Tensor::stack(weight.chunk(slices, 1), 0),
        };
        Self {
            weight: weight.swap_dims(1, 2),
            bias,
            #[cfg(feature = "cuda")]
            kernels,
        }
    }

    /// The norm, the product and `finish` in one launch, if there is a kernel for that.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn fused(
        &self,
        input: &Tensor<2>,
        norm: Option<&Norm>,
        finish: Finish,
    ) -> Option<Tensor<2>> {
        #[cfg(feature = "cuda")]
        return match norm {
            Some(Norm::Rms(norm)) => self.kernels.as_ref()?.forward(input, Some(norm), finish),
            Some(Norm::Layer(_)) => None,
            None => self.kernels.as_ref()?.forward(input, None, finish),
        };
        #[cfg(not(feature = "cuda"))]
        None
    }

    pub fn normed(&self, input: Tensor<2>, norm: &Norm) -> Tensor<2> {
        self.fused(&input, Some(norm), Finish::None)
            .unwrap_or_else(|| self.forward(norm.forward(input)))
    }

    /// The same, where the first half of the outputs gates the second.
    pub fn gated(&self, input: Tensor<2>, norm: &Norm) -> Tensor<2> {
        self.fused(&input, Some(norm), Finish::GatedSilu).unwrap_or_else(|| {
            let wide = self.normed(input, norm);
            let inner = wide.dims()[1] / 2;
            silu(wide.clone().narrow(1, 0, inner)) * wide.narrow(1, inner, inner)
        })
    }

    pub fn added_to(&self, residual: Tensor<2>, input: Tensor<2>) -> Tensor<2> {
        self.fused(&input, None, Finish::Add(residual.clone()))
            .unwrap_or_else(|| residual + self.forward(input))
    }

    /// From `[rows, inputs]` to `[rows, outputs]`.
    pub fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        if let Some(output) = self.fused(&input, None, Finish::None) {
            return output;
        }
        // Weights that were saved in 16 bits lose nothing in a product, so only the input is split.
        let output = match f32_terms(&input) {
            Some([high, low]) => self.product(high) + self.product(low),
            None => self.product(input),
        };
        self.bias.iter().fold(output, |output, bias| output + bias.clone())
    }

    fn product(&self, input: Tensor<2>) -> Tensor<2> {
        let ([rows, _], [slices, width, outputs]) = (input.dims(), self.weight.dims());
        let output = match slices {
            1 => input.unsqueeze().matmul(self.weight.clone()),
            _ => input
                .reshape([rows, slices, width])
                .swap_dims(0, 1)
                .matmul(self.weight.clone())
                .sum_dim(0),
        };
        output.reshape([rows, outputs])
    }
}
