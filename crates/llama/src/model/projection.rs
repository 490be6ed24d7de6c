//! A linear layer that keeps a GPU busy when it has only a few rows to multiply.
//!
//! burn's kernels give each cube some outputs and all of the inputs, so a decode step's narrow layers
//! would occupy a fraction of the device. Here the inputs are cut into slices, which are multiplied
//! as one batch and then added up.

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
        let weight = match slices(outputs, inputs, &weight.device()) {
            1 => weight.unsqueeze(),
            slices => Tensor::stack(weight.chunk(slices, 1), 0),
        };
        Self { weight: weight.swap_dims(1, 2), bias: bias.map(Tensor::unsqueeze) }
    }

    /// From `[rows, inputs]` to `[rows, outputs]`.
    pub fn forward(&self, input: Tensor<2>) -> Tensor<2> {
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
