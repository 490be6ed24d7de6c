//! Checking an implementation of the cache against an independent f64 oracle.
//!
//! The same [`Case`]s run on the CPU engine and on every GPU routine.

mod case;
mod cases;
mod compare;
mod exact;
mod fuzz;
mod host;
mod oracle;
mod oracle_codec;
mod oracle_protection;
mod tensor;
pub mod tensor_file;

pub use case::{Cache, Case, Failure, Setup, Subject};
pub use compare::{Mismatch, Tolerance, compare_vectors, relative_error};
pub use exact::{Scoring, exact_attention};
pub use fuzz::mutations;
pub use host::CpuSubject;
pub use oracle::{Oracle, StoredHead};
pub use tensor::HostTensor;
