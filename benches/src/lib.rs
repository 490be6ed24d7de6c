//! Benchmarks that do not link burn: the read bandwidth, the criterion benches, and `sweep`.
//! `turboquant-matrix` adds the peers, the model and the report.

mod bandwidth;

pub use bandwidth::{cpu_read_bandwidth, gpu_read_bandwidth};
