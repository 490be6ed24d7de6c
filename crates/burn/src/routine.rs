//! The ways to read a cache.

use std::fmt;

/// The way a cache's codes are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Routine {
    /// Threaded and vectorized, on the processor.
    Cpu,
    /// f32 arithmetic, on any GPU.
    Portable,
    /// Tensor cores fed from registers, on NVIDIA GPUs from Ampere on.
    RegisterMma,
    /// The same tensor cores, fed from shared memory, for long chunks of queries.
    StagedMma,
    /// Any other matrix cores, where a tuning profile has chosen them.
    Cooperative,
    /// burn's own operations, over a dense copy: see [`Mode::PreDequant`](crate::Mode::PreDequant).
    PreDequant,
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Portable => "portable",
            Self::RegisterMma => "register-mma",
            Self::StagedMma => "staged-mma",
            Self::Cooperative => "cooperative",
            Self::PreDequant => "pre-dequant",
        })
    }
}

#[cfg(feature = "cube")]
impl From<turboquant_kernels::Routine> for Routine {
    fn from(routine: turboquant_kernels::Routine) -> Self {
        match routine {
            turboquant_kernels::Routine::RegisterMma => Self::RegisterMma,
            turboquant_kernels::Routine::StagedMma => Self::StagedMma,
            turboquant_kernels::Routine::Cooperative => Self::Cooperative,
            _ => Self::Portable,
        }
    }
}
