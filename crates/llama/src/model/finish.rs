//! The work that follows a linear layer, which one kernel may do with it.

use burn::tensor::Tensor;

/// What is done to the product.
#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only that kernel reads it"))]
#[allow(clippy::large_enum_variant, reason = "it is only ever an argument")]
pub(super) enum Finish {
    None,
    /// `[rows, outputs]` is added.
    Add(Tensor<2>),
    /// The first half of the outputs gates the second.
    GatedSilu,
    /// The first `outputs` are heads, which these `[rows or fewer, head_dim]` turn.
    Rope {
        cos: Tensor<2>,
        sin: Tensor<2>,
        outputs: usize,
    },
}
