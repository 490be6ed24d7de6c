//! Benchmarks of the TurboQuant kernels and CPU path. A call is checked against the oracle before it
//! is timed, on random data in shuffled pages, with a cold cache. A GPU is timed by its own clock.
//!
//! This crate does not link burn. `turboquant-matrix` adds the peers, the model and the report.

mod bandwidth;
mod cell;
mod check;
mod cpu;
mod gpu;
mod shapes;
mod source;
pub mod text;
mod timing;

pub use bandwidth::{cpu_read_bandwidth, gpu_read_bandwidth};
pub use cell::{Cell, Data, Work};
pub use cpu::CpuFixture;
pub use gpu::{GpuFixture, Plan};
pub use shapes::{Batch, Heads};
pub use timing::{Rounds, Sampler, Timing};
