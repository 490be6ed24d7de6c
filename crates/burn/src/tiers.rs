//! Joining the dense tokens of an ageing layer's two tiers.

use burn::tensor::{Int, Tensor};

/// Each sequence has so many old ones first.
pub(crate) fn joined(recent: Tensor<4>, old: Tensor<4>, old_tokens: &[i32]) -> Tensor<4> {
    let (dims @ [sequences, _, tokens, _], device) = (recent.dims(), recent.device());
    let edges = Tensor::<1, Int>::from_data(old_tokens, &device).reshape([sequences, 1, 1, 1]);
    let places = Tensor::<1, Int>::arange(0..tokens as i64, &device).reshape([1, 1, tokens, 1]);
    recent.mask_where((places - edges).lower_elem(0).expand(dims), old)
}
