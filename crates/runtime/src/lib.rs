//! The engine of a TurboQuant cache: plan a step once, and then run each layer over borrowed buffers.
//!
//! It has no tensor library. `burn-turboquant`, the tuner, the self-test and the benchmarks all call it, and model
//! code wants the first of those. This crate serves the other turboquant crates, and may change in any release.

pub mod cpu;
mod engine;
mod error;
#[cfg(feature = "gpu")]
pub mod gpu;
mod own_pages;
#[cfg(feature = "gpu")]
pub mod plans;
mod pool_step;
mod request;

pub use engine::{BucketStep, Engine, Limits, Step};
pub use error::Error;
pub use own_pages::OwnPages;
pub use pool_step::{Pass, PoolStep};
pub use request::{BucketSize, Request, Softmax};
