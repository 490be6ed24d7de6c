//! What a `config.json` of any architecture says of its model's cache.

use super::{parse_json, require_text};
use crate::Error;
use burn_turboquant::ModelFormat;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::path::Path;
use turboquant_core::pool::most_that_fit;
use turboquant_core::{HeadShape, Layout, Precision};

const MAX_LAYERS: usize = 4096;

/// The keys and values that a model keeps for each token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheShape {
    /// Key and value heads.
    pub kv_heads: usize,
    /// Channels of a head.
    pub head_dim: usize,
    /// For each layer that has attention, its sliding window if it has one.
    pub windows: Vec<Option<usize>>,
}

/// The fields that say which layers have attention, and how far back.
#[derive(Default, Deserialize)]
pub(super) struct LayerKinds {
    model_type: Option<String>,
    layer_types: Option<Vec<String>>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
}

impl LayerKinds {
    pub fn windows(&self, layers: usize, path: &Path) -> Result<Vec<Option<usize>>, Error> {
        let window = self.sliding_window.filter(|_| self.use_sliding_window != Some(false));
        if !(1..=MAX_LAYERS).contains(&layers) {
            let reason =
                format!("expected `num_hidden_layers` from 1 to {MAX_LAYERS}, got {layers}");
            return Err(Error::file(path, reason));
        } else if window == Some(0) {
            return Err(Error::file(path, "expected a `sliding_window` above 0"));
        }
        let Some(kinds) = &self.layer_types else {
            let first = match (self.model_type.as_deref(), self.use_sliding_window) {
                (Some("mistral"), _) => 0,
                (_, Some(true)) => self.max_window_layers.unwrap_or(28),
                _ => layers,
            };
            return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
        };
        if kinds.len() != layers {
            return Err(Error::file(
                path,
                format!("it has {} `layer_types` for {layers} layers", kinds.len()),
            ));
        }
        let of_kind = |kind: &String| match &**kind {
            "sliding_attention" => Some(window),
            "linear_attention" | "mamba" | "conv" => None,
            _ => Some(None),
        };
        Ok(kinds.iter().filter_map(of_kind).collect())
    }
}

#[derive(Deserialize)]
struct Sizes {
    #[serde(alias = "n_layer")]
    num_hidden_layers: usize,
    #[serde(alias = "n_head")]
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    multi_query: Option<bool>,
    #[serde(alias = "n_embd")]
    hidden_size: usize,
    head_dim: Option<usize>,
    kv_lora_rank: Option<usize>,
}

/// A multimodal model nests these fields.
fn text_config<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Nested<T> {
        text_config: Option<T>,
    }
    match parse_json::<Nested<T>>(text, path)?.text_config {
        Some(fields) => Ok(fields),
        None => parse_json(text, path),
    }
}

impl CacheShape {
    pub(super) fn load(path: &Path) -> Result<Self, Error> {
        let text = require_text(path)?;
        let sizes: Sizes = text_config(&text, path)?;
        let kinds: LayerKinds = text_config(&text, path)?;
        if sizes.kv_lora_rank.is_some() {
            return Err(Error::Unsupported { what: "latent attention".into() });
        }
        let heads = sizes.num_attention_heads;
        let shape = Self {
            kv_heads: sizes.num_key_value_heads.unwrap_or(if sizes.multi_query == Some(true) {
                1
            } else {
                heads
            }),
            head_dim: sizes.head_dim.unwrap_or(sizes.hidden_size / heads.max(1)),
            windows: kinds.windows(sizes.num_hidden_layers, path)?,
        };
        match shape.layouts(&ModelFormat::default()) {
            Ok(layouts) if layouts.is_empty() => Err(Error::file(path, "no layer has attention")),
            Ok(_) => Ok(shape),
            Err(error) => Err(Error::file(path, error)),
        }
    }

    pub(crate) fn layouts(&self, format: &ModelFormat) -> Result<Vec<Layout>, Error> {
        let layout = |format| Layout::new(format, HeadShape::new(self.kv_heads, self.head_dim));
        let layouts = format.layers(self.windows.len())?.into_iter().map(layout);
        Ok(layouts.collect::<Result<_, _>>().map_err(burn_turboquant::Error::from)?)
    }

    /// The bits that a sequence of `tokens` fills for each of its numbers, with exact tokens in bf16.
    ///
    /// # Errors
    /// If `format` is for another number of layers.
    pub fn bits_per_value(&self, format: &ModelFormat, tokens: usize) -> Result<f64, Error> {
        let layouts = self.layouts(format)?;
        let bits = |layout: &Layout| bits_per_value(layout, tokens);
        Ok(layouts.iter().map(bits).sum::<f64>() / layouts.len() as f64)
    }

    /// What that tends to in a long sequence.
    ///
    /// # Errors
    /// The same.
    pub fn page_bits_per_value(&self, format: &ModelFormat) -> Result<f64, Error> {
        let layouts = self.layouts(format)?;
        Ok(layouts.iter().map(Layout::page_bits_per_value).sum::<f64>() / layouts.len() as f64)
    }

    /// The longest sequence that fits in `bytes`; `None` if sliding windows let any fit.
    ///
    /// # Errors
    /// The same.
    pub fn tokens_in(&self, format: &ModelFormat, bytes: usize) -> Result<Option<usize>, Error> {
        let layouts = self.layouts(format)?;
        Ok(self.longest(bytes, |layer, tokens| {
            layouts[layer].sequence_bytes(layouts[layer].pages_for(tokens), Precision::Bf16)
        }))
    }

    /// The same in a dense bf16 cache.
    pub fn dense_tokens_in(&self, bytes: usize) -> Option<usize> {
        self.longest(bytes, |_, tokens| tokens.saturating_mul(4 * self.kv_heads * self.head_dim))
    }

    fn longest(&self, bytes: usize, size: impl Fn(usize, usize) -> usize) -> Option<usize> {
        let fits = |tokens: usize| {
            let of_layer = |(layer, window): (usize, &Option<usize>)| {
                size(layer, tokens.min(window.unwrap_or(tokens))) as u128
            };
            self.windows.iter().enumerate().map(of_layer).sum::<u128>() <= bytes as u128
        };
        Some(most_that_fit(usize::BITS - 1, fits)).filter(|&most| most < usize::MAX / 2)
    }
}

pub(crate) fn bits_per_value(layout: &Layout, tokens: usize) -> f64 {
    let values = tokens.max(1) * layout.shape().values_per_token();
    8.0 * layout.used_bytes(tokens, Precision::Bf16) as f64 / values as f64
}
