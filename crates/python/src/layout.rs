//! Formats, and the sizes of a cache's buffers.

use crate::failure::{guarded, invalid};
use crate::tensors::precision;
use pyo3::prelude::*;
use turboquant_core::pool::returns_exactly;
use turboquant_core::{Format, HeadShape, ModelFormat, Variant};

/// The format of each of a model's layers, from a name or a format file.
#[pyfunction]
pub fn layer_formats(name_or_path: &str, layers: usize) -> PyResult<Vec<String>> {
    guarded(|| {
        let formats = ModelFormat::open(name_or_path).and_then(|format| format.layers(layers));
        Ok(formats.map_err(invalid)?.iter().map(Format::to_string).collect())
    })
}

#[pyclass(frozen)]
pub struct Layout {
    pub tier: turboquant_core::Layout,
    /// The name of the layer's whole format.
    #[pyo3(get)]
    format: String,
    /// The layer's number of them.
    #[pyo3(get)]
    tiers: usize,
}

#[pymethods]
impl Layout {
    /// One `tier` of a layer. The `shape` is its KV heads, and the dims of a key and a value.
    #[new]
    fn new(
        format: &str,
        shape: [usize; 3],
        window: Option<usize>,
        chunk: Option<usize>,
        is_latent: bool,
        tier: usize,
    ) -> PyResult<Self> {
        guarded(|| {
            let (format, [kv_heads, key_dim, value_dim]) =
                (format.parse::<Format>().map_err(invalid)?, shape);
            let (shape, variant) = (
                HeadShape { kv_heads, key_dim, value_dim },
                Variant { chunk, is_latent, tier: None },
            );
            let tiers =
                turboquant_core::Layout::tiers(format, shape, window, variant).map_err(invalid)?;
            let tier = *tiers.get(tier).ok_or_else(|| invalid("there is no such tier"))?;
            Ok(Self { tier, format: format.to_string(), tiers: tiers.len() })
        })
    }

    #[getter]
    fn is_ring(&self) -> bool {
        self.tier.lookback().is_some()
    }

    /// Of so many tokens, those that the last one sees in any tier.
    fn unmasked(&self, tokens: usize) -> usize {
        tokens - self.tier.first_unmasked(tokens)
    }

    /// Those that are not old to it.
    fn recent(&self, tokens: usize) -> usize {
        tokens - self.tier.first_recent(tokens)
    }

    #[getter]
    fn page_words(&self) -> usize {
        self.tier.page_words()
    }

    #[getter]
    fn exact_elements(&self) -> usize {
        self.tier.kv_heads() * self.tier.exact_elements_per_head()
    }

    fn pages_for(&self, tokens: usize, chunk: usize) -> usize {
        self.tier.pages_for(self.tier.held_tokens(tokens, chunk))
    }

    fn used_bytes(&self, tokens: usize, dtype: &Bound<PyAny>) -> PyResult<usize> {
        Ok(self.tier.used_bytes(tokens, precision(dtype)?))
    }

    fn returns_exactly(&self, intact: usize, length: usize) -> bool {
        returns_exactly(&self.tier.format(), intact, length)
    }
}
