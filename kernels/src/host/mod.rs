//! The host's side: devices, buffers, and the checks that make the unchecked launches sound.

pub(crate) mod amd;
pub(crate) mod cache;
pub(crate) mod capabilities;
pub(crate) mod conformance;
pub(crate) mod devices;
pub(crate) mod error;
pub(crate) mod inputs;
pub(crate) mod kernels;
pub(crate) mod matrix_cores;
pub(crate) mod tensor;
