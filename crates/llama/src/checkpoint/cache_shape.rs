//! The size of a model's cache.

use super::families::Fields;
use super::require_text;
use crate::Error;
use burn_turboquant::{Format, ModelFormat};
use std::path::Path;
use turboquant_core::pool::most_that_fit;
use turboquant_core::{HeadShape, Layout, MAX_TOKENS, Precision, Variant};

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
    /// Channels of a head: with a latent, those of its RoPE part.
    pub head_dim: usize,
    /// Channels of its latent, if it has latent attention.
    pub latent_dim: Option<usize>,
    /// Its sliding window, if it has one.
    pub window: Option<usize>,
}

impl LayerShape {
    fn shape(&self) -> HeadShape {
        let value_dim = self.latent_dim.unwrap_or(self.head_dim);
        HeadShape { value_dim, ..HeadShape::new(self.kv_heads, self.head_dim) }
    }

    /// Its one layout, or with ageing its two.
    fn tiers(&self, format: Format, window: Option<usize>) -> Result<Vec<Layout>, Error> {
        let variant = Variant { is_latent: self.latent_dim.is_some(), ..Variant::default() };
        let tiers = Layout::tiers(format, self.shape(), window, variant);
        Ok(tiers.map_err(burn_turboquant::Error::from)?)
    }

    pub(crate) fn bits_per_value(&self, format: Format, tokens: usize) -> Result<f64, Error> {
        let tiers = self.tiers(format, None)?;
        let bytes: usize = tiers.iter().map(|tier| tier.used_bytes(tokens, Precision::Bf16)).sum();
        Ok(8.0 * bytes as f64 / (tokens.max(1) * self.shape().values_per_token()) as f64)
    }
}

impl CacheShape {
    pub(super) fn load(path: &Path) -> Result<Self, Error> {
        let shape = Self { layers: Fields::parse(&require_text(path)?, path)?.layers(path)? };
        if shape.layers.is_empty() {
            return Err(Error::file(path, "no layer has attention"));
        }
        shape
            .page_bits_per_value(&ModelFormat::default())
            .map_err(|error| Error::file(path, error))?;
        Ok(shape)
    }

    fn each<T>(
        &self,
        format: &ModelFormat,
        of_layer: impl Fn(&LayerShape, Format) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let formats = format.layers(self.layers.len())?;
        self.layers.iter().zip(formats).map(|(layer, format)| of_layer(layer, format)).collect()
    }

    /// The bits that a sequence of `tokens` fills for each of its numbers, with exact tokens in bf16.
    ///
    /// # Errors
    /// If `format` is for another number of layers.
    pub fn bits_per_value(&self, format: &ModelFormat, tokens: usize) -> Result<f64, Error> {
        let bits = self.each(format, |layer, format| layer.bits_per_value(format, tokens))?;
        Ok(bits.iter().sum::<f64>() / bits.len() as f64)
    }

    /// What that tends to in a long sequence.
    ///
    /// # Errors
    /// The same.
    pub fn page_bits_per_value(&self, format: &ModelFormat) -> Result<f64, Error> {
        let tiers = self.each(format, |layer, format| layer.tiers(format, None))?;
        let oldest = tiers.iter().filter_map(|tiers| tiers.last());
        Ok(oldest.map(Layout::page_bits_per_value).sum::<f64>() / tiers.len() as f64)
    }

    /// The longest sequence that fits in `bytes`; `None` if sliding windows let any fit.
    ///
    /// # Errors
    /// The same.
    pub fn tokens_in(&self, format: &ModelFormat, bytes: usize) -> Result<Option<usize>, Error> {
        let window = |layer: &LayerShape| layer.window.map(|window| window.min(MAX_TOKENS));
        let tiers = self.each(format, |layer, format| layer.tiers(format, window(layer)))?;
        Ok(self.longest(bytes, |layer, tokens| {
            // A window may start anywhere in a page, and keeps what a rollback needs.
            let pages = |tier: &Layout| tier.pages_for(tier.held_tokens(tokens, 0));
            let size = |tier: &Layout| tier.sequence_bytes(pages(tier), Precision::Bf16);
            tiers[layer].iter().map(size).fold(0, usize::saturating_add)
        }))
    }

    /// The same in a dense bf16 cache.
    pub fn dense_tokens_in(&self, bytes: usize) -> Option<usize> {
        self.longest(bytes, |layer, tokens| {
            let own = self.layers[layer];
            tokens
                .min(own.window.unwrap_or(tokens))
                .saturating_mul(2 * own.shape().values_per_token())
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
