//! Chooses how to launch the TurboQuant kernels on a device.

mod heuristic;

pub use heuristic::{default_plan, default_plan_of, for_lengths};
