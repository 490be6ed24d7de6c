//! Checked timings of one call, on caches of its own. The tuner and the benchmarks share them.
//!
//! A call is compared with the oracle before it is timed, on random data in shuffled pages, with a
//! cold cache. A GPU is timed by its own clock.

mod cell;
mod check;
mod cpu;
mod error;
mod gpu;
mod shapes;
mod source;
mod timing;

pub use cell::{Cell, Data, Work};
pub use cpu::CpuFixture;
pub(crate) use error::require;
pub use error::{InvalidInput, TrialError};
pub use gpu::GpuFixture;
pub use shapes::{Batch, Heads, Tokens};
pub use timing::{Recording, Rounds, Timing};
