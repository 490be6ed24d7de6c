//! The host's side: devices, buffers, and the checks that make the unchecked launches sound.

pub(crate) mod amd;
mod arguments;
pub(crate) mod cache;
pub(crate) mod capabilities;
pub(crate) mod conformance;
pub(crate) mod devices;
pub(crate) mod error;
pub(crate) mod inputs;
pub(crate) mod kernels;
mod limits;
pub(crate) mod matrix_cores;
pub(crate) mod tensor;
