//! The model with no cache at all, which shows how much of a difference is its own rounding.

use crate::{AttentionInputs, Error, Llama};
use burn::tensor::activation::softmax;
use burn::tensor::{DType, Int, Tensor};
use burn_turboquant::precise::f32_dots;

/// Logits at a time, over all heads.
const LOGITS: usize = 1 << 25;

/// The final hidden states of one sequence, with plain attention in f32.
pub(super) fn hidden_states(model: &Llama, tokens: &[u32]) -> Result<Tensor<3>, Error> {
    let attend = |layer: usize, inputs| Ok(attention(inputs, model.config().windows[layer]));
    model.forward_with(model.tokens(&[tokens])?, Tensor::zeros([1], model.device()), attend)
}

fn attention(inputs: AttentionInputs, window: Option<usize>) -> Tensor<4> {
    let AttentionInputs { queries, keys, values } = inputs;
    let ([_, heads, tokens, dim], kv_heads, dtype) = (queries.dims(), keys.dims()[1], keys.dtype());
    let [queries, keys, values] = [queries, keys, values].map(|tensor| tensor.cast(DType::F32));
    let positions = Tensor::<1, Int>::arange(0..tokens as i64, &keys.device());
    let step = (LOGITS / (heads * tokens)).max(1);
    let attend = |first: usize| {
        let rows = step.min(tokens - first);
        let grouped = [1, kv_heads, heads / kv_heads * rows];
        let own = queries.clone().narrow(2, first, rows).reshape([1, grouped[1], grouped[2], dim]);
        let logits = f32_dots(own, keys.clone()).reshape([1, heads, rows, tokens]);
        let age = positions.clone().narrow(0, first, rows).reshape([1, 1, rows, 1])
            - positions.clone().reshape([1, 1, 1, tokens]);
        let is_too_old =
            age.clone().greater_equal_elem(window.unwrap_or(tokens).min(tokens) as i64);
        let is_unseen = age.lower_elem(0).bool_or(is_too_old).expand(logits.dims());
        let weights = softmax((logits / (dim as f32).sqrt()).mask_fill(is_unseen, f32::MIN), 3);
        let weights = weights.reshape([1, grouped[1], grouped[2], tokens]);
        weights.matmul(values.clone()).reshape([1, heads, rows, dim])
    };
    Tensor::cat((0..tokens).step_by(step).map(attend).collect(), 2).cast(dtype)
}
