//! Joining what the two tiers of an ageing layer give.

use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, Int, Tensor};

/// One tier has all the weight past this difference of their log-sum-exps. Clamping keeps infinities from WGSL.
const DECISIVE: f32 = 60.0;

/// Attention over both, from each one's output and log-sum-exp.
pub(crate) fn merged<const D: usize>(
    [recent, recent_sum]: [Tensor<D>; 2],
    [old, old_sum]: [Tensor<D>; 2],
) -> Tensor<D> {
    let (dtype, share) =
        (recent.dtype(), sigmoid((old_sum - recent_sum).clamp(-DECISIVE, DECISIVE)));
    let [recent, old] = [recent, old].map(|output| output.cast(DType::F32));
    (recent.clone() + (old - recent) * share).cast(dtype)
}

/// Dense tokens of both, of which each sequence has so many old ones first.
pub(crate) fn joined(recent: Tensor<4>, old: Tensor<4>, old_tokens: &[i32]) -> Tensor<4> {
    let (dims @ [sequences, _, tokens, _], device) = (recent.dims(), recent.device());
    let edges = Tensor::<1, Int>::from_data(old_tokens, &device).reshape([sequences, 1, 1, 1]);
    let places = Tensor::<1, Int>::arange(0..tokens as i64, &device).reshape([1, 1, tokens, 1]);
    recent.mask_where((places - edges).lower_elem(0).expand(dims), old)
}
