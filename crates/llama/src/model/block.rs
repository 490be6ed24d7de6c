//! One transformer block.

use super::norm::Norm;
use super::projection::Projection;
use super::rotary::Turns;
use crate::checkpoint::config::FeedForward;
use crate::{AttentionInputs, Error};
use burn::tensor::Tensor;
use burn::tensor::activation::{gelu, gelu_approximate, silu};

pub(crate) struct Block {
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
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
    /// `hidden` is `[batch × tokens, hidden_size]`.
    pub fn forward(
        &self,
        hidden: Tensor<2>,
        turns: &Turns,
        attend: impl FnOnce(AttentionInputs) -> Result<Tensor<4>, Error>,
    ) -> Result<Tensor<2>, Error> {
        let ([rows, _], beside) = (hidden.dims(), self.is_parallel.then(|| hidden.clone()));
        let attended = attend(self.attention_inputs(hidden.clone(), turns))?;
        let hidden =
            hidden + self.output.forward(attended.swap_dims(1, 2).reshape([rows as i64, -1]));

        let wide = self.up.forward(self.mlp_norm.forward(beside.unwrap_or_else(|| hidden.clone())));
        let active = match self.feed_forward {
            FeedForward::GatedSilu => {
                let inner = wide.dims()[1] / 2;
                silu(wide.clone().narrow(1, 0, inner)) * wide.narrow(1, inner, inner)
            }
            FeedForward::Gelu => gelu(wide),
            FeedForward::TanhGelu => gelu_approximate(wide),
        };
        Ok(hidden + self.down.forward(active))
    }

    fn attention_inputs(&self, hidden: Tensor<2>, turns: &Turns) -> AttentionInputs {
        let Self { heads, kv_heads, .. } = *self;
        let projected = self.qkv.forward(self.attention_norm.forward(hidden));
        let ([rows, width], tokens) = (projected.dims(), turns.tokens());
        let all_heads = heads + 2 * kv_heads;
        let projected = projected.reshape([rows / tokens, tokens, all_heads, width / all_heads]);
        let heads_of = |tensor: &Tensor<4>, first, count| tensor.clone().narrow(2, first, count);

        let normed = match &self.head_norms {
            Some(HeadNorms { queries, keys }) => Tensor::cat(
                vec![
                    queries.forward(heads_of(&projected, 0, heads)),
                    keys.forward(heads_of(&projected, heads, kv_heads)),
                ],
                2,
            ),
            None => heads_of(&projected, 0, heads + kv_heads),
        };
        let encoded = if self.has_rope { turns.apply(normed) } else { normed };
        AttentionInputs {
            queries: heads_of(&encoded, 0, heads).swap_dims(1, 2),
            keys: heads_of(&encoded, heads, kv_heads).swap_dims(1, 2),
            values: heads_of(&projected, heads + kv_heads, kv_heads).swap_dims(1, 2),
        }
    }
}
