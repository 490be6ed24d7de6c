//! Benchmarks of the TurboQuant kernels. Each result is checked against the oracle before it is
//! timed, and is timed on the device with a cold cache.

mod cell;
mod fixture;
mod timing;

pub use cell::{Cell, Heads, Work};
pub use fixture::Fixture;
pub use timing::Timing;
