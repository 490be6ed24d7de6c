//! From a family's named tensors to the model's layers.

use super::block::{Block, HeadNorms};
use super::norm::Norm;
use super::projection::Projection;
use crate::checkpoint::weights::Weights;
use crate::{Error, LlamaConfig};
use burn::module::Param;
use burn::nn::{LayerNormConfig, RmsNorm};
use burn::tensor::{DType, Device, Tensor};

/// What a family calls its tensors.
struct Names {
    embedding: &'static str,
    layers: &'static str,
    final_norm: &'static str,
    head: &'static str,
    /// These are within a layer.
    output: &'static str,
    up: &'static [&'static str],
    down: &'static str,
}

const LLAMA: Names = Names {
    embedding: "model.embed_tokens",
    layers: "model.layers",
    final_norm: "model.norm",
    head: "lm_head",
    output: "self_attn.o_proj",
    up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
};

const GPT_NEOX: Names = Names {
    embedding: "gpt_neox.embed_in",
    layers: "gpt_neox.layers",
    final_norm: "gpt_neox.final_layer_norm",
    head: "embed_out",
    output: "attention.dense",
    up: &["mlp.dense_h_to_4h"],
    down: "mlp.dense_4h_to_h",
};

pub(super) struct Loader<'a> {
    pub weights: &'a mut dyn Weights,
    pub config: &'a LlamaConfig,
    pub dtype: DType,
    pub device: &'a Device,
}

impl Loader<'_> {
    /// The embedding table, and the layer that gives logits.
    pub fn ends(&mut self) -> Result<(Tensor<2>, Projection), Error> {
        let (Names { embedding, head, .. }, config) = (self.names(), self.config);
        let table =
            self.tensor(&format!("{embedding}.weight"), [config.vocab_size, config.hidden_size])?;
        // Transformers does not tie a head that was saved with other values.
        let has_own =
            self.weights.has_own(&format!("{head}.weight"), &format!("{embedding}.weight"));
        let head = if config.tied_embeddings && !has_own {
            Projection::new(table.clone(), None)
        } else {
            self.linear(&[(head.into(), config.vocab_size)], config.hidden_size, false)?
        };
        Ok((table, head))
    }

    pub fn final_norm(&mut self) -> Result<Norm, Error> {
        self.norm(self.names().final_norm, self.config.hidden_size)
    }

    pub fn block(&mut self, layer: usize) -> Result<Block, Error> {
        let (names, config) = (self.names(), self.config);
        let name = |part: &str| format!("{}.{layer}.{part}", names.layers);
        let (hidden, inner, dim) = (config.hidden_size, config.intermediate_size, config.head_dim);
        let (heads, kv_heads) = (config.heads, config.kv_heads);
        let head_norms = if config.qk_norm {
            Some(HeadNorms {
                queries: self.norm(&name("self_attn.q_norm"), dim)?,
                keys: self.norm(&name("self_attn.k_norm"), dim)?,
            })
        } else {
            None
        };
        let up: Vec<_> = names.up.iter().map(|part| (name(part), inner)).collect();
        Ok(Block {
            heads,
            kv_heads,
            head_dim: dim,
            has_rope: config.has_rope[layer],
            is_parallel: config.parallel_residual,
            feed_forward: config.feed_forward,
            attention_norm: self.norm(&name("input_layernorm"), hidden)?,
            qkv: if config.is_gpt_neox {
                self.interleaved_qkv(&name("attention.query_key_value"))?
            } else {
                let parts = [("q", heads), ("k", kv_heads), ("v", kv_heads)]
                    .map(|(part, heads)| (name(&format!("self_attn.{part}_proj")), heads * dim));
                self.linear(&parts, hidden, config.qkv_bias)?
            },
            head_norms,
            output: self.linear(
                &[(name(names.output), hidden)],
                heads * dim,
                config.output_bias,
            )?,
            mlp_norm: self.norm(&name("post_attention_layernorm"), hidden)?,
            up: self.linear(&up, hidden, config.mlp_bias)?,
            down: self.linear(&[(name(names.down), hidden)], inner, config.mlp_bias)?,
        })
    }

    fn names(&self) -> Names {
        if self.config.is_gpt_neox { GPT_NEOX } else { LLAMA }
    }

    fn tensor<const D: usize>(&mut self, name: &str, dims: [usize; D]) -> Result<Tensor<D>, Error> {
        Ok(self.weights.tensor(name, &dims, self.dtype, self.device)?.reshape(dims))
    }

    /// One layer for all of `parts`, each a name and a number of outputs: one product, not several.
    fn linear(
        &mut self,
        parts: &[(String, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Result<Projection, Error> {
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for (name, outputs) in parts {
            weights.push(self.tensor(&format!("{name}.weight"), [*outputs, inputs])?);
            if has_bias {
                biases.push(self.tensor(&format!("{name}.bias"), [*outputs])?);
            }
        }
        Ok(Projection::new(Tensor::cat(weights, 0), has_bias.then(|| Tensor::cat(biases, 0))))
    }

    /// From a layer whose outputs are one head's query, key and value after another's.
    fn interleaved_qkv(&mut self, name: &str) -> Result<Projection, Error> {
        let LlamaConfig { heads, head_dim, hidden_size, qkv_bias, .. } = *self.config;
        let outputs = 3 * heads * head_dim;
        let weight = self.tensor(&format!("{name}.weight"), [outputs, hidden_size])?;
        let bias = qkv_bias.then(|| self.tensor(&format!("{name}.bias"), [outputs])).transpose()?;
        let weight = weight.reshape([heads, 3, head_dim * hidden_size]).swap_dims(0, 1);
        let bias =
            bias.map(|bias| bias.reshape([heads, 3, head_dim]).swap_dims(0, 1).flatten(0, 2));
        Ok(Projection::new(weight.reshape([outputs, hidden_size]), bias))
    }

    fn norm(&mut self, name: &str, width: usize) -> Result<Norm, Error> {
        let gamma = Param::from_tensor(self.tensor(&format!("{name}.weight"), [width])?);
        let epsilon = self.config.norm_epsilon;
        if !self.config.is_gpt_neox {
            return Ok(Norm::Rms(RmsNorm { gamma, epsilon }));
        }
        let mut norm = LayerNormConfig::new(width).with_epsilon(epsilon).init(self.device);
        norm.gamma = gamma;
        norm.beta = Some(Param::from_tensor(self.tensor(&format!("{name}.bias"), [width])?));
        Ok(Norm::Layer(norm))
    }
}
