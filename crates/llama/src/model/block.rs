//! One transformer block.

use super::norm::Norm;
use super::projection::Projection;
use super::rotary::Angles;
use crate::Error;
use crate::checkpoint::config::FeedForward;
use burn::tensor::Tensor;
use burn::tensor::activation::{gelu, gelu_approximate};

pub(crate) struct Block {
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) has_rope: bool,
    /// Whether the feed-forward layer reads the block's input, and not attention's result.
    pub(super) is_parallel: bool,
    pub(super) feed_forward: FeedForward,
    pub(super) attention_norm: Norm,
    /// Its outputs are all query heads, then all key heads, then all value heads.
    pub(super) qkv: Projection,
    pub(super) head_norms: Option<HeadNorms>,
    pub(super) output: Projection,
    pub(super) mlp_norm: Norm,
    /// Any gates come first among its outputs.
    pub(super) up: Projection,
    pub(super) down: Projection,
}

pub(super) struct HeadNorms {
    pub queries: Norm,
    pub keys: Norm,
}

impl Block {
    /// `hidden` is `[batch × tokens, hidden_size]`. `attend` is given the queries, keys and values as
    /// `[batch × tokens, heads, head_dim]`, and returns its output in the same way.
    pub fn forward(
        &self,
        hidden: Tensor<2>,
        angles: &Angles,
        attend: impl FnOnce([Tensor<3>; 3]) -> Result<Tensor<3>, Error>,
    ) -> Result<Tensor<2>, Error> {
        let beside = self.is_parallel.then(|| hidden.clone());
        let attended = attend(self.attention_inputs(hidden.clone(), angles))?;
        let hidden = self.output.added_to(hidden, attended.flatten(1, 2));

        let input = beside.unwrap_or_else(|| hidden.clone());
        let active = match self.feed_forward {
            FeedForward::GatedSilu => self.up.gated(input, &self.mlp_norm),
            FeedForward::Gelu => gelu(self.up.normed(input, &self.mlp_norm)),
            FeedForward::TanhGelu => gelu_approximate(self.up.normed(input, &self.mlp_norm)),
        };
        Ok(self.down.added_to(hidden, active))
    }

    fn attention_inputs(&self, hidden: Tensor<2>, angles: &Angles) -> [Tensor<3>; 3] {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let [rows, _] = hidden.dims();
        let by_head =
            |projected: Tensor<2>| projected.reshape([rows, heads + 2 * kv_heads, head_dim]);
        let heads_of = |tensor: &Tensor<3>, first, count| tensor.clone().narrow(1, first, count);
        let split = |encoded: &Tensor<3>, projected: &Tensor<3>| {
            [
                heads_of(encoded, 0, heads),
                heads_of(encoded, heads, kv_heads),
                heads_of(projected, heads + kv_heads, kv_heads),
            ]
        };

        let rope = angles
            .as_finish(heads + kv_heads, head_dim)
            .filter(|_| self.has_rope && self.head_norms.is_none());
        if let Some(all) = rope
            .and_then(|rope| self.qkv.fused(&hidden, Some(&self.attention_norm), rope))
            .map(by_head)
        {
            return split(&all, &all);
        }
        let projected = by_head(self.qkv.normed(hidden, &self.attention_norm));
        let normed = match &self.head_norms {
            Some(HeadNorms { queries, keys }) => Tensor::cat(
                vec![
                    queries.forward(heads_of(&projected, 0, heads)),
                    keys.forward(heads_of(&projected, heads, kv_heads)),
                ],
                1,
            ),
            None => heads_of(&projected, 0, heads + kv_heads),
        };
        split(&if self.has_rope { angles.apply(normed) } else { normed }, &projected)
    }
}
