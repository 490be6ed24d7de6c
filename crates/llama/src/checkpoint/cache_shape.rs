//! The size of a model's cache.

use super::families::Fields;
use super::require_text;
use crate::Error;
use burn_turboquant::{Format, ModelFormat};
use std::path::Path;
use turboquant_core::pool::most_that_fit;
use turboquant_core::{HeadShape, Layout, MAX_TOKENS, Precision};

/// The keys and values that a model keeps for each token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheShape {
    /// Those that have a cache of their own.
    pub layers: Vec<LayerShape>,
}

/// One layer's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerShape {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Channels of a head.
    pub head_dim: usize,
    /// Its sliding window, if it has one.
    pub window: Option<usize>,
}

impl LayerShape {
    pub(crate) fn layout(&self, format: Format) -> Result<Layout, Error> {
        let layout = Layout::new(format, HeadShape::new(self.kv_heads, self.head_dim));
        Ok(layout.map_err(burn_turboquant::Error::from)?)
    }
}

impl CacheShape {
    pub(super) fn load(path: &Path) -> Result<Self, Error> {
        let shape = Self { layers: Fields::parse(&require_text(path)?, path)?.layers(path)? };
        if shape.layers.is_empty() {
            return Err(Error::file(path, "no layer has attention"));
        }
        shape.layouts(&ModelFormat::default()).map_err(|error| Error::file(path, error))?;
        Ok(shape)
    }

    fn layouts(&self, format: &ModelFormat) -> Result<Vec<Layout>, Error> {
        let formats = format.layers(self.layers.len())?;
        self.layers.iter().zip(formats).map(|(layer, format)| layer.layout(format)).collect()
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
            // A window may start anywhere in a page, and keeps what a rollback needs.
            let window = self.layers[layer].window.map(|window| window.min(MAX_TOKENS));
            let layout = layouts[layer].with_sliding_window(window).expect("it is in range");
            let held = layout.held_tokens(tokens, 0);
            layout.sequence_bytes(layout.pages_for(held), Precision::Bf16)
        }))
    }

    /// The same in a dense bf16 cache.
    pub fn dense_tokens_in(&self, bytes: usize) -> Option<usize> {
        self.longest(bytes, |layer, tokens| {
            let LayerShape { kv_heads, head_dim, window, .. } = self.layers[layer];
            tokens.min(window.unwrap_or(tokens)).saturating_mul(4 * kv_heads * head_dim)
        })
    }

    fn longest(&self, bytes: usize, size: impl Fn(usize, usize) -> usize) -> Option<usize> {
        let fits = |tokens: usize| {
            let sizes = (0..self.layers.len()).map(|layer| size(layer, tokens) as u128);
            sizes.sum::<u128>() <= bytes as u128
        };
        Some(most_that_fit(usize::BITS - 1, fits)).filter(|&most| most < usize::MAX / 2)
    }
}

pub(crate) fn bits_per_value(layout: &Layout, tokens: usize) -> f64 {
    let values = tokens.max(1) * layout.shape().values_per_token();
    8.0 * layout.used_bytes(tokens, Precision::Bf16) as f64 / values as f64
}
