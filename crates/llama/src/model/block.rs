//! One transformer block.

use super::loader::Loader;
use super::projection::Projection;
use super::rotary::Turns;
use crate::{AttentionInputs, Error};
use burn::nn::RmsNorm;
use burn::tensor::Tensor;
use burn::tensor::activation::silu;

pub(crate) struct Block {
    heads: usize,
    kv_heads: usize,
    has_rope: bool,
    attention_norm: RmsNorm,
    qkv: Projection,
    head_norms: Option<HeadNorms>,
    output: Projection,
    mlp_norm: RmsNorm,
    gate_and_up: Projection,
    down: Projection,
}

struct HeadNorms {
    queries: RmsNorm,
    keys: RmsNorm,
}

impl Block {
    pub(super) fn load(loader: &mut Loader, layer: usize) -> Result<Self, Error> {
        let config = loader.config;
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let (hidden, inner, dim) = (config.hidden_size, config.intermediate_size, config.head_dim);
        let (heads, kv_heads) = (config.heads, config.kv_heads);
        let qkv = [("q", heads), ("k", kv_heads), ("v", kv_heads)]
            .map(|(part, heads)| (name(&format!("self_attn.{part}_proj")), heads * dim));
        let head_norms = if config.qk_norm {
            Some(HeadNorms {
                queries: loader.norm(&name("self_attn.q_norm"), dim)?,
                keys: loader.norm(&name("self_attn.k_norm"), dim)?,
            })
        } else {
            None
        };
        Ok(Self {
            heads,
            kv_heads,
            has_rope: config.has_rope[layer],
            attention_norm: loader.norm(&name("input_layernorm"), hidden)?,
            qkv: loader.linear(&qkv, hidden, config.qkv_bias)?,
            head_norms,
            output: loader.linear(
                &[(name("self_attn.o_proj"), hidden)],
                heads * dim,
                config.output_bias,
            )?,
            mlp_norm: loader.norm(&name("post_attention_layernorm"), hidden)?,
            gate_and_up: loader.linear(
                &[(name("mlp.gate_proj"), inner), (name("mlp.up_proj"), inner)],
                hidden,
                config.mlp_bias,
            )?,
            down: loader.linear(&[(name("mlp.down_proj"), hidden)], inner, config.mlp_bias)?,
        })
    }

    /// `hidden` is `[batch × tokens, hidden_size]`.
    pub fn forward(
        &self,
        hidden: Tensor<2>,
        turns: &Turns,
        attend: impl FnOnce(AttentionInputs) -> Result<Tensor<4>, Error>,
    ) -> Result<Tensor<2>, Error> {
        let [rows, _] = hidden.dims();
        let attended = attend(self.attention_inputs(hidden.clone(), turns))?;
        let hidden =
            hidden + self.output.forward(attended.swap_dims(1, 2).reshape([rows as i64, -1]));

        let both = self.gate_and_up.forward(self.mlp_norm.forward(hidden.clone()));
        let inner = both.dims()[1] / 2;
        let gated = silu(both.clone().narrow(1, 0, inner)) * both.narrow(1, inner, inner);
        Ok(hidden + self.down.forward(gated))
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
