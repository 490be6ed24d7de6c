//! Reading a torch tensor through its Python methods, so that nothing links libtorch.

use crate::failure::invalid;
use pyo3::intern;
use pyo3::prelude::*;
use turboquant_core::Precision;
use turboquant_foreign::{Buffer, Role, Tensor};

pub fn precision(dtype: &Bound<PyAny>) -> PyResult<Precision> {
    match &*dtype.str()?.to_cow()? {
        "torch.float32" => Ok(Precision::F32),
        "torch.float16" => Ok(Precision::F16),
        "torch.bfloat16" => Ok(Precision::Bf16),
        other => Err(invalid(format!("expected float32, float16 or bfloat16, got {other}"))),
    }
}

pub fn precision_of(tensor: &Bound<PyAny>) -> PyResult<Precision> {
    precision(&tensor.getattr(intern!(tensor.py(), "dtype"))?)
}

pub fn address(tensor: &Bound<PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

fn check_device(
    what: impl std::fmt::Display,
    tensor: &Bound<PyAny>,
    expected: &Bound<PyAny>,
) -> PyResult<()> {
    let given = tensor.getattr(intern!(tensor.py(), "device"))?;
    if given.eq(expected)? {
        Ok(())
    } else {
        Err(invalid(format!("expected {what} on {expected}, got {given}")))
    }
}

pub fn buffer(tensor: &Bound<PyAny>, device: &Bound<PyAny>) -> PyResult<Buffer> {
    let py = tensor.py();
    check_device("the cache", tensor, device)?;
    if !tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
        return Err(invalid("expected the cache's buffers to be contiguous"));
    }
    Ok(Buffer {
        address: address(tensor)?,
        bytes: tensor.getattr(intern!(py, "nbytes"))?.extract()?,
    })
}

pub fn view(role: Role, tensor: &Bound<PyAny>, device: &Bound<PyAny>) -> PyResult<Tensor> {
    check_device(role, tensor, device)?;
    let shape = tensor.getattr(intern!(tensor.py(), "shape"))?;
    let not_four =
        |_| invalid(format!("expected {role} as [batch, heads, tokens, dim], got {shape}"));
    Ok(Tensor {
        address: address(tensor)?,
        dims: shape.extract().map_err(not_four)?,
        strides: tensor.call_method0(intern!(tensor.py(), "stride"))?.extract()?,
        precision: precision_of(tensor)?,
    })
}
