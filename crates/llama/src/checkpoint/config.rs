//! `config.json`.

use super::cache_shape::{CacheShape, LayerShape};
use super::families::{Fields, check_layers};
use super::rope::RopeParameters;
use super::{parse_json, require_text};
use crate::Error;
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;
use turboquant_core::MAX_HEAD_DIM;

/// Far above any real model's widths, and low enough that their products cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// The shape of a Llama-family or GPT-NeoX model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LlamaConfig {
    /// Tokens in the vocabulary.
    pub vocab_size: usize,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// Width of the feed-forward layers.
    pub intermediate_size: usize,
    /// Transformer blocks.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Channels of a head.
    pub head_dim: usize,
    /// The most tokens in a sequence.
    pub max_context: usize,
    pub(crate) windows: Vec<Option<usize>>,
    /// Whether each layer has the position encoding.
    pub(crate) has_rope: Vec<bool>,
    pub(crate) norm_epsilon: f64,
    pub(crate) rope: super::rope::Frequencies,
    pub(crate) tied_embeddings: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
    pub(crate) feed_forward: FeedForward,
    pub(crate) parallel_residual: bool,
    /// That family has layer norms, and its own names and order of weights.
    pub(crate) is_gpt_neox: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FeedForward {
    GatedSilu,
    Gelu,
    TanhGelu,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    SmolLm3,
    #[serde(rename = "gpt_neox")]
    GptNeoX,
}

/// The sizes of a [`LlamaConfig`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelShape {
    /// Tokens in the vocabulary.
    pub vocab_size: usize,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// Width of the feed-forward layers.
    pub intermediate_size: usize,
    /// Transformer blocks.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Channels of a head.
    pub head_dim: usize,
}

#[derive(Default, Deserialize)]
struct ConfigFile {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f64>,
    layer_norm_eps: Option<f64>,
    hidden_act: Option<String>,
    rope_theta: Option<f64>,
    /// Transformers 5 writes this in place of `rope_theta` and `rope_scaling`.
    rope_parameters: Option<RopeParameters>,
    rope_scaling: Option<RopeParameters>,
    partial_rotary_factor: Option<f64>,
    /// GPT-NeoX's older names of `rope_theta` and `partial_rotary_factor`.
    rotary_emb_base: Option<f64>,
    rotary_pct: Option<f64>,
    use_parallel_residual: Option<bool>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    quantization_config: Option<Value>,
}

impl LlamaConfig {
    /// Reads a `config.json`.
    ///
    /// # Errors
    /// If it is missing or malformed, or asks for something that is not supported.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = require_text(path)?;
        let json: Value = parse_json(&text, path)?;
        // Another architecture has other fields, so its name is the first thing to look at.
        let Ok(family) = Family::deserialize(&json["model_type"]) else {
            return Err(match (json["model_type"].as_str(), json["architectures"][0].as_str()) {
                (Some(kind), Some(class)) => {
                    Error::Architecture { name: format!("{class} (`{kind}`)") }
                }
                (Some(kind), None) => Error::Architecture { name: format!("`{kind}`") },
                (None, Some(class)) => Error::Architecture { name: class.to_owned() },
                (None, None) => Error::file(path, "it has no `model_type`"),
            });
        };
        let file: ConfigFile = parse_json(&text, path)?;
        let fields = Fields::parse(&text, path)?;
        let has_rope = |layer| family != Family::SmolLm3 || fields.has_rope(layer);
        file.into_config(family, &fields.layers(path)?, has_rope, path)
    }

    /// A Llama of this shape, for [`Llama::seeded`](crate::Llama::seeded).
    ///
    /// # Errors
    /// If the sizes do not make a model.
    pub fn of_shape(shape: ModelShape) -> Result<Self, Error> {
        let file = ConfigFile {
            vocab_size: shape.vocab_size,
            hidden_size: shape.hidden_size,
            intermediate_size: shape.intermediate_size,
            num_hidden_layers: shape.layers,
            num_attention_heads: shape.heads,
            max_position_embeddings: Some(MAX_SIZE),
            rope_theta: Some(500_000.0),
            ..ConfigFile::default()
        };
        let ModelShape { heads, kv_heads, head_dim, layers, .. } = shape;
        let path = Path::new("the model's shape");
        let layer = LayerShape { heads, kv_heads, head_dim, latent_dim: None, window: None };
        let layers = check_layers(layers).map_err(|reason| Error::file(path, reason))?;
        file.into_config(Family::Llama, &vec![layer; layers], |_| true, path)
    }

    /// Whether a sequence can have so many tokens.
    ///
    /// # Errors
    /// If that is more than its context.
    pub fn check_context(&self, needed: usize) -> Result<(), Error> {
        let available = self.max_context;
        if needed <= available { Ok(()) } else { Err(Error::Context { needed, available }) }
    }

    /// The numbers in its matrices.
    pub(crate) fn weights(&self) -> usize {
        let attention = 2 * (self.heads + self.kv_heads) * self.head_dim;
        let tables = if self.tied_embeddings { 1 } else { 2 } * self.vocab_size;
        let matrices = if self.feed_forward == FeedForward::GatedSilu { 3 } else { 2 };
        (self.layers * (attention + matrices * self.intermediate_size) + tables)
            .saturating_mul(self.hidden_size)
    }

    /// Whether 16-bit activations visibly change its predictions. GPT-NeoX's queries and keys have
    /// means so large that their rounding does.
    pub fn needs_f32(&self) -> bool {
        self.is_gpt_neox
    }

    /// The shape of its cache.
    pub fn cache_shape(&self) -> CacheShape {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let layer = |&window| LayerShape { heads, kv_heads, head_dim, latent_dim: None, window };
        CacheShape { layers: self.windows.iter().map(layer).collect() }
    }
}

impl ConfigFile {
    fn feed_forward(&self, family: Family) -> Result<FeedForward, Error> {
        match (family == Family::GptNeoX, self.hidden_act.as_deref()) {
            (false, None | Some("silu" | "swish")) => Ok(FeedForward::GatedSilu),
            (true, None | Some("gelu")) => Ok(FeedForward::Gelu),
            (true, Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh")) => {
                Ok(FeedForward::TanhGelu)
            }
            (_, Some(other)) => {
                Err(Error::Unsupported { what: format!("the activation `{other}`") })
            }
        }
    }

    /// The channels of a head that RoPE turns.
    fn rotary_dim(&self, family: Family, head_dim: usize) -> Result<usize, Error> {
        let rope = self.rope_scaling.as_ref().or(self.rope_parameters.as_ref());
        let given = rope.and_then(|rope| rope.partial_rotary_factor);
        let factor = match family {
            Family::GptNeoX => {
                given.or(self.rotary_pct).or(self.partial_rotary_factor).unwrap_or(0.25)
            }
            _ => given.or(self.partial_rotary_factor).unwrap_or(1.0),
        };
        let dim = (head_dim as f64 * factor) as usize;
        let is_partial = family == Family::GptNeoX && (2..head_dim).contains(&dim);
        if factor == 1.0 || is_partial && dim.is_multiple_of(2) {
            Ok(dim)
        } else {
            Err(Error::Unsupported { what: format!("a `partial_rotary_factor` of {factor}") })
        }
    }

    fn into_config(
        self,
        family: Family,
        shapes: &[LayerShape],
        has_rope: impl Fn(usize) -> bool,
        path: &Path,
    ) -> Result<LlamaConfig, Error> {
        let size = |name: &str, value: usize| match value {
            1..=MAX_SIZE => Ok(value),
            _ => Err(Error::file(
                path,
                format!("expected `{name}` from 1 to {MAX_SIZE}, got {value}"),
            )),
        };
        if self.quantization_config.is_some() {
            return Err(Error::Unsupported { what: "a checkpoint with quantized weights".into() });
        }
        let (is_gpt_neox, feed_forward) = (family == Family::GptNeoX, self.feed_forward(family)?);
        let hidden_size = size("hidden_size", self.hidden_size)?;
        let heads = size("num_attention_heads", self.num_attention_heads)?;
        let layers = self.num_hidden_layers;
        let is_alike = |own: &LayerShape| {
            (own.kv_heads, own.head_dim) == (shapes[0].kv_heads, shapes[0].head_dim)
        };
        if shapes.len() != layers || shapes.is_empty() || !shapes.iter().all(is_alike) {
            return Err(Error::Unsupported {
                what: "a model whose layers differ in their heads".into(),
            });
        }
        let (kv_heads, head_dim) =
            (size("num_key_value_heads", shapes[0].kv_heads)?, shapes[0].head_dim);
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::file(
                path,
                format!("{heads} query heads do not divide among {kv_heads} KV heads"),
            ));
        }
        if !head_dim.is_multiple_of(2) || !(2..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(Error::file(
                path,
                format!("expected an even head dim from 2 to {MAX_HEAD_DIM}, got {head_dim}"),
            ));
        }

        let rotary_dim = self.rotary_dim(family, head_dim)?;
        let theta = self.rotary_emb_base.filter(|_| is_gpt_neox).or(self.rope_theta);
        let theta = theta.or((family == Family::SmolLm3).then_some(2e6));
        let trained = self.max_position_embeddings.unwrap_or(match family {
            Family::Llama | Family::GptNeoX => 2048,
            Family::Qwen2 | Family::Qwen3 | Family::SmolLm3 => 32_768,
            Family::Mistral => 131_072,
        });
        let rope = self.rope_scaling.or(self.rope_parameters).unwrap_or_default();
        let rope = rope.frequencies(theta, rotary_dim, trained, path)?;
        let is_llama = matches!(family, Family::Llama | Family::SmolLm3);
        let attention_bias = self.attention_bias.unwrap_or(is_gpt_neox)
            && (is_llama || is_gpt_neox || family == Family::Qwen3);
        Ok(LlamaConfig {
            vocab_size: size("vocab_size", self.vocab_size)?,
            hidden_size,
            intermediate_size: size("intermediate_size", self.intermediate_size)?,
            layers,
            windows: shapes.iter().map(|shape| shape.window).collect(),
            has_rope: (0..layers).map(has_rope).collect(),
            heads,
            kv_heads,
            head_dim,
            // Positions are counted in f32, which is exact up to here.
            max_context: rope.context.min(MAX_SIZE),
            norm_epsilon: if is_gpt_neox {
                self.layer_norm_eps.unwrap_or(1e-5)
            } else {
                self.rms_norm_eps.unwrap_or(1e-6)
            },
            rope,
            tied_embeddings: self.tie_word_embeddings.unwrap_or(family == Family::SmolLm3),
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: self.mlp_bias == Some(true) && is_llama || is_gpt_neox,
            qk_norm: family == Family::Qwen3,
            feed_forward,
            parallel_residual: is_gpt_neox && self.use_parallel_residual != Some(false),
            is_gpt_neox,
        })
    }
}
