//! A layer's product on tensor cores, with the norm before it and the work after it in the same launch.
//!
//! burn's own product of 16 rows reads the weights at under half of the bandwidth, and its norm, RoPE and gate are
//! a dozen small launches for each block. It is also tuned for each size of step, which takes seconds.

#![allow(clippy::too_many_arguments, reason = "a kernel's arguments are its bindings")]
#![allow(clippy::needless_range_loop, reason = "kernel code is traced, and has no iterators")]
#![allow(clippy::collapsible_if, reason = "the outer `if` is resolved at compile time")]

mod few_rows;
mod launch;
mod many_rows;
mod shared;

use super::finish::Finish;
use ::burn::backend::tensor::FloatTensor;
use ::burn::backend::{Backend, Dispatch, DispatchDevice, TensorMetadata, backend_extension};
use ::burn::nn::RmsNorm;
use ::burn::tensor::{DType, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::untile;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::custom::TensorSpec;
use launch::{Launch, Limits, Matrix};
use many_rows::{PLANE_PAIRS, STEP};
use shared::{Epilogue, Fusion};

/// The macro below names `burn::backend::fusion`, which burn has only when its fusion is on.
mod burn {
    pub mod backend {
        pub use ::burn::backend::*;
        pub use burn_fusion as fusion;
    }
}

/// A layer's weights, `[outputs, inputs]`, that suit the kernels.
pub(super) struct Fused {
    weight: Tensor<2>,
    bias: Option<Tensor<2>>,
    device: Limits,
}

impl Fused {
    pub fn new(weight: &Tensor<2>, bias: Option<Tensor<2>>) -> Option<Self> {
        let (device, [outputs, inputs]) = (weight.device(), weight.dims());
        let DispatchDevice::Cube(gpu) = device.as_dispatch() else { return None };
        let device = Limits::of(&gpu.client())?;
        let suits = weight.dtype() == DType::BF16
            && outputs.is_multiple_of(2 * PLANE_PAIRS)
            && inputs.is_multiple_of(STEP)
            && outputs * inputs <= u32::MAX as usize;
        suits.then(|| Self { weight: weight.clone(), bias, device })
    }

    /// `None` if the call does not suit the kernels. `input` is `[rows, inputs]`, of the weights' dtype and device.
    pub fn forward(
        &self,
        input: &Tensor<2>,
        norm: Option<&RmsNorm>,
        finish: Finish,
    ) -> Option<Tensor<2>> {
        let ([rows, _], [outputs, _]) = (input.dims(), self.weight.dims());
        // Tensors that the kernel does not read still need a binding.
        let unused = || self.weight.clone();
        let (epilogue, pair_offset, turned, [first, second]) = match finish {
            Finish::None => (Epilogue::None, PLANE_PAIRS, 0, [unused(), unused()]),
            Finish::Add(other) => (Epilogue::Add, PLANE_PAIRS, 0, [other, unused()]),
            Finish::GatedSilu => (Epilogue::GatedSilu, outputs / 2, 0, [unused(), unused()]),
            Finish::Rope { cos, sin, outputs } => {
                (Epilogue::Rope, cos.dims()[1] / 2, outputs, [cos, sin])
            }
        };
        let fits = input.dims()[1] == self.weight.dims()[1] && input.dtype() == DType::BF16;
        if !fits
            || rows * outputs.max(input.dims()[1]) > u32::MAX as usize / 2
            || !pair_offset.is_multiple_of(PLANE_PAIRS)
            || !outputs.is_multiple_of(2 * pair_offset)
        {
            return None;
        }
        let fusion = Fusion { has_norm: norm.is_some(), has_bias: self.bias.is_some(), epilogue };
        let outputs = if epilogue == Epilogue::GatedSilu { outputs / 2 } else { outputs };
        let launch = Launch {
            fusion,
            device: self.device,
            pair_offset,
            turned,
            outputs,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon as f32),
        };
        let gain =
            norm.map_or_else(|| unused().into_dispatch(), |norm| norm.gamma.val().into_dispatch());
        let [input, weight, bias, first, second] =
            [input.clone(), unused(), self.bias.clone().unwrap_or_else(unused), first, second]
                .map(Tensor::into_dispatch);
        Some(Tensor::from_dispatch(Dispatch::fused_product(
            input, weight, gain, bias, first, second, launch,
        )))
    }
}

#[backend_extension(Cube, Fusion)]
trait FusedOps: Backend {
    #[fusion(meta = |input, _, _, _, _, _, launch| TensorSpec::new([input.shape[0], launch.outputs].into(), input.dtype))]
    fn fused_product(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        first: FloatTensor<Self>,
        second: FloatTensor<Self>,
        launch: Launch,
    ) -> FloatTensor<Self>;
}

impl FusedOps for CubeBackend {
    fn fused_product(
        input: CubeTensor,
        weight: CubeTensor,
        gain: CubeTensor,
        bias: CubeTensor,
        first: CubeTensor,
        second: CubeTensor,
        launch: Launch,
    ) -> CubeTensor {
        let tensors = [input, weight, gain, bias, first, second].map(in_aligned_rows);
        let (CubeTensor { client, device, dtype, .. }, [rows, inputs]) =
            (tensors[0].clone(), tensors[0].shape().dims());
        let output =
            empty_device_contiguous_dtype(client, device, [rows, launch.outputs].into(), dtype);
        let matrices = tensors.map(|tensor| Matrix {
            rows: tensor.shape()[0],
            stride: tensor.meta.strides()[0],
            handle: tensor.handle,
        });
        // SAFETY: `Fused` has checked the sizes.
        unsafe { launch.run(&output.client, inputs, matrices, &output.handle) };
        output
    }
}

/// With each row contiguous, and starting at a multiple of 16 bytes.
fn in_aligned_rows(tensor: CubeTensor) -> CubeTensor {
    let tensor = untile(tensor);
    let (strides, start) = (tensor.meta.strides(), tensor.handle.offset_start.unwrap_or(0));
    let is_aligned = |(stride, &dim): (&usize, &usize)| dim == 1 || stride.is_multiple_of(8);
    let outer = strides.len() - 1;
    let suits =
        strides[outer] == 1 && strides[..outer].iter().zip(tensor.shape().iter()).all(is_aligned);
    if suits && start.is_multiple_of(16) { tensor } else { copy(tensor) }
}

fn copy(source: CubeTensor) -> CubeTensor {
    let CubeTensor { client, device, dtype, .. } = source.clone();
    let target = empty_device_contiguous_dtype(client, device, source.shape(), dtype);
    let element = ::burn::backend::cubecl::dtype_to_storage_type(dtype);
    cubecl::std::tensor::copy_into(
        &target.client,
        source.binding(),
        target.clone().binding(),
        element,
    );
    target
}
