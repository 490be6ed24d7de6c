//! The GPUs that this build can reach, and what each can do.

mod amd;
mod capabilities;
mod error;
mod geometry;
mod gpu;
mod runtime;

pub use amd::{check_amd_architecture, check_device};
pub use capabilities::Capabilities;
pub(crate) use capabilities::{BINDINGS, LEAST_BINDINGS};
pub use error::GpuError;
pub use geometry::Geometry;
pub use gpu::Gpu;
pub use runtime::Runtime;
