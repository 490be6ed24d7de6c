//! Benchmarks that do not link burn: the read bandwidth, the criterion benches, and `sweep`.
//! `turboquant-matrix` adds the peers, the model and the report.
//!
//! It is a part of the `turboquant` command, and no API: any release may change it.

#![doc(hidden)]

mod bandwidth;

pub use bandwidth::{cpu_read_bandwidth, gpu_read_bandwidth};
