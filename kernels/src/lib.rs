//! The GPU kernels of TurboQuant, written once in CubeCL, and the code that launches them.
//!
//! Model code wants the `burn-turboquant` crate. This one is for searching a vector index on a [`Gpu`],
//! with a [`DeviceIndex`].
//!
//! The cache's kernels, which `docs/reference/kernels.md` explains, are hidden from these docs: they serve the
//! other turboquant crates, and may change in any release.

// Kernel code is traced, not run: it has no iterators, and none of the integer helpers.
#![allow(clippy::needless_range_loop, clippy::manual_div_ceil, clippy::manual_is_multiple_of)]
#![allow(clippy::collapsible_if, reason = "the outer `if` is resolved at compile time")]
#![allow(clippy::too_many_arguments, reason = "a kernel's arguments are its bindings")]

// For the macros that declare an operation.
extern crate alloc;
use cubecl::ir::interfaces;

mod arguments;
#[doc(hidden)]
pub mod async_copy;
mod attention;
mod common;
mod cooperative;
mod dequantize;
mod device;
mod error;
mod inputs;
mod kernels;
mod launcher;
mod pack;
mod plan;
mod rows;
mod run;
mod search;
mod step;
mod store;
mod tensor;

pub use device::{Capabilities, Gpu, GpuError, Runtime};
pub use error::KernelError;
pub use plan::{AttentionPlan, Routine, StorePlan};
pub use search::{DeviceIndex, SearchError};

#[doc(hidden)]
pub use {
    device::{Geometry, check_amd_architecture, check_device},
    inputs::{Attention, CacheBuffers, Chunk},
    kernels::Kernels,
    plan::{
        Footprint, MAX_SPLITS, MAX_VECTOR_WORDS, SHARING_REGISTERS, STAGED_BYTES, STAGED_ROWS, vary,
    },
    rows::Rows,
    run::{Tier, run_tiers},
    step::{Bucket, COUNTED_ROWS, DeviceStep, MAX_SPLIT_TOKENS, PartPlan, SPLIT_STEP, StepPlan},
    tensor::DeviceTensor,
};

/// Raised by a change that may move the best plans. `tune` starts a profile of an older version anew.
pub const KERNEL_VERSION: u32 = 2;
