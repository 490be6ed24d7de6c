//! A plan of either kind, and how two are related.

use std::fmt;
use turboquant_kernels::{AttentionPlan, KernelError, Kernels, StorePlan};

/// How to launch a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Plan {
    /// That of a long append.
    Store(StorePlan),
    /// That of a decode or a prefill.
    Attention(AttentionPlan),
}

impl Plan {
    /// Whether the device can run it.
    #[doc(hidden)]
    pub fn check(self, kernels: &Kernels) -> Result<(), KernelError> {
        match self {
            Self::Store(plan) => kernels.check_store_plan(plan),
            Self::Attention(plan) => kernels.check_plan(plan).map(drop),
        }
    }

    /// The same kernel on another grid: `size` is its splits, or its cubes for each compute unit.
    #[doc(hidden)]
    pub fn with_grid(self, size: usize) -> Self {
        match self {
            Self::Store(mut plan) => {
                plan.cubes_per_compute_unit = size;
                Self::Store(plan)
            }
            Self::Attention(plan) => Self::Attention(plan.with_splits(size)),
        }
    }

    /// The doublings and halvings that turn its kernel into `other`'s, if they are of one routine.
    #[doc(hidden)]
    pub fn steps_to(self, other: Self) -> Option<u32> {
        let steps = |from: usize, to: usize| from.ilog2().abs_diff(to.ilog2());
        match (self, other) {
            (Self::Store(from), Self::Store(to)) => Some(
                steps(from.units, to.units)
                    + steps(from.vector_words, to.vector_words)
                    + u32::from(from.shared_tables != to.shared_tables),
            ),
            (Self::Attention(from), Self::Attention(to)) if from.routine == to.routine => Some(
                steps(from.rows, to.rows)
                    + steps(from.units, to.units)
                    + steps(from.tile_tokens, to.tile_tokens)
                    + steps(from.table_copies, to.table_copies)
                    + steps(from.vector_words, to.vector_words),
            ),
            _ => None,
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(plan) => plan.fmt(f),
            Self::Attention(plan) => plan.fmt(f),
        }
    }
}
