//! Checked timings of one call, on caches of its own. The tuner and the benchmarks share them.
//!
//! A call is compared with the oracle before it is timed, on random data in shuffled pages, with a
//! cold cache. A GPU is timed by its own clock.

mod batch;
mod cell;
mod check;
mod cpu;
mod error;
mod gpu;
mod source;
mod timing;

pub use batch::Batch;
pub use cell::{Cell, Data, Work};
pub use cpu::CpuFixture;
pub use error::TrialError;
pub use gpu::GpuFixture;
pub use timing::{Recording, Rounds, Timing};
use turboquant_runtime::plans::{Heads, InvalidInput};
use turboquant_runtime::require;
