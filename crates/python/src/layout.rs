//! Formats, and the sizes of a cache's buffers.

use crate::failure::{guarded, invalid};
use crate::tensors::precision;
use pyo3::prelude::*;
use turboquant_core::pool::returns_exactly;
use turboquant_core::{Format, HeadShape, ModelFormat};

/// The format of each of a model's layers, from a name or a format file.
#[pyfunction]
pub fn layer_formats(name_or_path: &str, layers: usize) -> PyResult<Vec<String>> {
    guarded(|| {
        let formats = ModelFormat::open(name_or_path).and_then(|format| format.layers(layers));
        Ok(formats.map_err(invalid)?.iter().map(Format::to_string).collect())
    })
}

#[pyclass(frozen)]
pub struct Layout(pub turboquant_core::Layout);

#[pymethods]
impl Layout {
    #[new]
    fn new(
        format: &str,
        kv_heads: usize,
        key_dim: usize,
        value_dim: usize,
        window: Option<usize>,
    ) -> PyResult<Self> {
        guarded(|| {
            let shape = HeadShape { kv_heads, key_dim, value_dim };
            let layout = turboquant_core::Layout::new(format.parse().map_err(invalid)?, shape);
            Ok(Self(layout.and_then(|layout| layout.with_sliding_window(window)).map_err(invalid)?))
        })
    }

    #[getter]
    fn format(&self) -> String {
        self.0.format().to_string()
    }

    #[getter]
    fn page_words(&self) -> usize {
        self.0.page_words()
    }

    #[getter]
    fn exact_elements(&self) -> usize {
        self.0.kv_heads() * self.0.exact_elements_per_head()
    }

    fn pages_for(&self, tokens: usize, chunk: usize) -> usize {
        self.0.pages_for(self.0.held_tokens(tokens, chunk))
    }

    fn used_bytes(&self, tokens: usize, dtype: &Bound<PyAny>) -> PyResult<usize> {
        Ok(self.0.used_bytes(tokens, precision(dtype)?))
    }

    fn returns_exactly(&self, intact: usize, length: usize) -> bool {
        returns_exactly(&self.0.format(), intact, length)
    }
}
