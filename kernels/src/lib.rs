//! The GPU kernels of TurboQuant, written once in CubeCL, and the code that launches them.
//!
//! Model code wants the `burn-turboquant` crate. This one is for searching a vector index on a [`Gpu`],
//! with a [`DeviceIndex`].
//!
//! The cache's kernels, which `docs/kernels.md` explains, are hidden from these docs: they serve the
//! other turboquant crates, and may change in any release.

// Kernel code is traced, not run: it has no iterators, and none of the integer helpers.
#![allow(clippy::needless_range_loop, clippy::manual_div_ceil, clippy::manual_is_multiple_of)]
#![allow(clippy::collapsible_if, reason = "the outer `if` is resolved at compile time")]
#![allow(clippy::too_many_arguments, reason = "a kernel's arguments are its bindings")]

// For the macros that declare an operation.
extern crate alloc;

mod attention;
mod common;
mod dequantize;
mod host;
mod pack;
mod rows;
mod search;
mod store;

pub use attention::plan::{AttentionPlan, Routine};
pub use host::capabilities::Capabilities;
pub use host::devices::{Gpu, GpuError, Runtime};
pub use host::error::KernelError;
pub use search::{DeviceIndex, SearchError};
pub use store::plan::StorePlan;

#[doc(hidden)]
pub use {
    attention::plan::{Footprint, MAX_SPLITS, MAX_VECTOR_WORDS},
    attention::split_table::SplitTable,
    host::amd::{check_amd_architecture, check_device},
    host::cache::{CacheHandles, DeviceCache},
    host::conformance::KernelSubject,
    host::inputs::{Chunk, Queries},
    host::kernels::Kernels,
    host::matrix_cores::MatrixCores,
    host::tensor::DeviceTensor,
    rows::Rows,
};

/// Raised by a change that may move the best plans. A profile tuned on another version is stale.
pub const KERNEL_VERSION: u32 = 1;
