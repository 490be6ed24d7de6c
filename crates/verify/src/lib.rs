//! Checking an implementation of the cache against an independent f64 oracle.
//!
//! The same [`Case`]s run on the CPU engine and on every GPU routine, through the engine that serves. This crate is
//! for the other turboquant crates and their tests, and may change in any release.

mod case;
mod cases;
#[cfg(feature = "gpu")]
mod check;
mod compare;
mod cpu;
mod exact;
mod fuzz;
#[cfg(feature = "gpu")]
mod gpu;
mod oracle;
mod oracle_codec;
mod oracle_protection;
mod seen;
mod steps;
mod subject;
mod tensor;
pub mod tensor_file;
#[cfg(feature = "gpu")]
mod tiers;

pub use case::Case;
#[cfg(feature = "gpu")]
pub use check::Check;
pub use compare::{Mismatch, Tolerance, compare_directions, compare_vectors, relative_error};
pub use cpu::CpuSubject;
pub use exact::{Scoring, exact_attention};
pub use fuzz::mutations;
#[cfg(feature = "gpu")]
pub use gpu::{GpuSubject, download, upload};
pub use oracle::{Oracle, StoredHead};
pub use subject::{Cache, Failure, Setup, Stepping, Subject};
pub use tensor::HostTensor;
