//! A quantized KV cache for [burn](https://burn.dev) models: 3.7 times smaller than bf16, close to
//! lossless, and faster to attend over.
//!
//! [`QuantizedKv`] replaces one layer's dense cache and its attention. [`KvPool`] serves many
//! sequences of a whole model from one budget.
//!
//! ```
//! use burn::tensor::{Device, Distribution, Tensor};
//! use burn_turboquant::QuantizedKvConfig;
//!
//! let device = Device::flex();
//! let (heads, kv_heads, head_dim) = (8, 2, 64);
//! let mut kv = QuantizedKvConfig::new(kv_heads, head_dim).init(&device)?;
//!
//! // A prompt of 100 tokens, and then one more.
//! for tokens in [100, 1] {
//!     let random = |heads| Tensor::<4>::random([1, heads, tokens, head_dim], Distribution::Default, &device);
//!     let output = kv.forward(random(heads), random(kv_heads), random(kv_heads))?;
//!     assert_eq!(output.dims(), [1, heads, tokens, head_dim]);
//! }
//! assert_eq!(kv.len(), 101);
//! # Ok::<(), burn_turboquant::Error>(())
//! ```
//!
//! # Features
//!
//! The CPU (burn's Flex) is always there. `wgpu` (a default), `cuda` and `hip` each add a runtime,
//! and `fusion` (a default) turns on burn's own. `vulkan` gives wgpu an NVIDIA card's tensor
//! cores, and `remote` lets a cache be on another machine.

mod cache;
mod capture;
mod config;
mod engine;
mod error;
mod fixed;
mod graph;
mod inputs;
mod layer;
mod memory;
mod ops;
mod partial;
mod plan_report;
mod pool;
#[doc(hidden)]
pub mod precise;
#[cfg(feature = "remote")]
pub mod remote;
mod routine;
mod settings;
mod tensors;
mod tiers;
#[cfg(feature = "cube")]
pub mod tune;

pub use cache::QuantizedKv;
pub use capture::CapturedStep;
pub use config::QuantizedKvConfig;
pub use error::{Axis, Error, Operand};
pub use fixed::StepTensors;
pub use memory::Memory;
pub use partial::Partial;
pub use plan_report::PlanReport;
pub use pool::{KvPool, KvPoolConfig, Step, StepGraphs, Usage};
pub use routine::Routine;
pub use settings::Mode;
pub use turboquant_core::{
    Codec, Format, FormatBuilder, FormatError, MAX_DRAFTS, MaskError, ModelFormat, PairWidth,
    PlanSource, PoolError, Preset, Resumed, RotationKind, ScalarWidth, SequenceId, Session,
    SessionError, ShapeError, Side, SparseValues, ThresholdError,
};
