//! The GPU kernels of TurboQuant, written once in CubeCL, and the code that launches them.
//!
//! [`Kernels`] appends to and attends over a [`DeviceCache`], on any CubeCL runtime. It works on
//! raw device buffers; model code wants the `burn-turboquant` crate instead. `docs/kernels.md`
//! explains how the kernels work.

// Kernel code is traced, not run: it has no iterators, and none of the integer helpers.
#![allow(clippy::needless_range_loop, clippy::manual_div_ceil, clippy::manual_is_multiple_of)]
#![allow(clippy::collapsible_if, reason = "the outer `if` is resolved at compile time")]
#![allow(clippy::too_many_arguments, reason = "a kernel's arguments are its bindings")]

mod attention;
mod common;
mod dequantize;
mod host;
mod rows;
mod search;
mod store;

pub use attention::plan::{AttentionPlan, Footprint, MAX_SPLITS, MAX_VECTOR_WORDS, Routine};
pub use attention::split_table::SplitTable;
pub use host::amd::{check_amd_architecture, check_device};
pub use host::cache::{CacheHandles, DeviceCache};
pub use host::capabilities::Capabilities;
pub use host::conformance::KernelSubject;
pub use host::devices::{Gpu, GpuError, Runtime};
pub use host::error::KernelError;
pub use host::inputs::{Chunk, Queries};
pub use host::kernels::Kernels;
pub use host::matrix_cores::MatrixCores;
pub use host::tensor::DeviceTensor;
pub use rows::Rows;
pub use search::{DeviceIndex, SearchError};
pub use store::plan::StorePlan;

/// Raised by a change that may move the best plans. A profile tuned on another version is stale.
pub const KERNEL_VERSION: u32 = 1;
