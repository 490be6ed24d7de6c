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
    /// f32 arithmetic fed from registers, on GPUs whose subgroups have 32 lanes or more.
    Subgroup,
    /// Tensor cores fed from registers, on NVIDIA's GPUs from Ampere on and AMD's from the MI200.
    RegisterMma,
    /// The same tensor cores, fed from a slab of the codes that is first expanded, for long chunks of queries.
    StagedMma,
    /// The staged routine on Hopper's `wgmma`.
    WarpgroupMma,
    /// Tensor cores over a latent, on the same GPUs as the register routine.
    LatentMma,
    /// burn's own operations, over a dense copy: see [`Mode::PreDequant`](crate::Mode::PreDequant).
    PreDequant,
    /// Whichever a remote worker chooses.
    Remote,
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Portable => "portable",
            Self::Subgroup => "subgroup",
            Self::RegisterMma => "register-mma",
            Self::StagedMma => "staged-mma",
            Self::WarpgroupMma => "warpgroup-mma",
            Self::LatentMma => "latent-mma",
            Self::PreDequant => "pre-dequant",
            Self::Remote => "remote",
        })
    }
}

impl Routine {
    /// Whether this process launches its kernels, so that a graph can hold them and the device counts the tokens.
    pub(crate) fn is_on_own_gpu(self) -> bool {
        !matches!(self, Self::Cpu | Self::PreDequant | Self::Remote)
    }
}

#[cfg(feature = "cube")]
impl From<turboquant_kernels::Routine> for Routine {
    fn from(routine: turboquant_kernels::Routine) -> Self {
        match routine {
            turboquant_kernels::Routine::Subgroup => Self::Subgroup,
            turboquant_kernels::Routine::RegisterMma => Self::RegisterMma,
            turboquant_kernels::Routine::StagedMma => Self::StagedMma,
            turboquant_kernels::Routine::WarpgroupMma => Self::WarpgroupMma,
            turboquant_kernels::Routine::LatentMma => Self::LatentMma,
            _ => Self::Portable,
        }
    }
}
