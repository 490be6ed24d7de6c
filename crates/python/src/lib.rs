//! The native part of the Python package: torch's tensors as borrowed buffers, and our errors as Python's.

mod failure;
mod layer;
mod layout;
mod tensors;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<layer::Layer>()?;
    module.add_class::<layout::Layout>()?;
    module.add_function(wrap_pyfunction!(layout::layer_formats, module)?)?;
    module.add("COUNT_PLANES", turboquant_foreign::COUNT_PLANES)?;
    module.add("MAX_TOKENS", turboquant_core::MAX_TOKENS)?;
    module.add("SPARE_TOKENS", turboquant_core::Format::SPARE_TOKENS)
}
