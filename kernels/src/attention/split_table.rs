//! Splits in proportion to each sequence's length, for a ragged batch.

use crate::host::tensor::whole;
use crate::{AttentionPlan, KernelError, Kernels};
use cubecl::prelude::*;
use cubecl::server::Handle;
use std::cmp::Reverse;

/// How many splits each sequence gets. One table serves every layer, and stays right as the
/// sequences grow: only its balance depends on the lengths.
#[derive(Clone, Debug)]
pub struct SplitTable {
    words: Handle,
    sequences: usize,
    /// Splits of all sequences together.
    pub(super) parts: usize,
    most: usize,
}

/// Each sequence's number of splits, and then each part's sequence, split and number of splits.
#[derive(CubeLaunch, CubeType)]
pub(super) struct SplitWords {
    pub words: Box<[u32]>,
}

pub(super) const PART_WORDS: usize = 3;

impl SplitTable {
    /// The longest sequence gets the splits of `plan`, and the others their share of that.
    ///
    /// # Errors
    /// If there are no sequences, or the device cannot run `plan`.
    pub fn new(
        kernels: &Kernels,
        lengths: &[usize],
        plan: AttentionPlan,
    ) -> Result<Self, KernelError> {
        kernels.check_plan(plan)?;
        let longest =
            lengths.iter().max().ok_or(KernelError::SplitTable { expected: 1, given: 0 })?;
        let per_split = longest.div_ceil(plan.splits).max(1);
        let splits: Vec<usize> =
            lengths.iter().map(|length| length.div_ceil(per_split).max(1)).collect();

        // The longest parts start first, and the short ones fill the gaps that they leave.
        let mut order: Vec<usize> = (0..lengths.len()).collect();
        order.sort_by_key(|&sequence| Reverse(lengths[sequence] / splits[sequence]));
        let parts = order.into_iter().flat_map(|sequence| {
            let count = splits[sequence];
            (0..count).flat_map(move |split| -> [usize; PART_WORDS] { [sequence, split, count] })
        });
        let words: Vec<u32> = splits.iter().copied().chain(parts).map(|word| word as u32).collect();
        Ok(Self {
            words: kernels.client().create_from_slice(bytemuck::cast_slice(&words)),
            sequences: lengths.len(),
            parts: splits.iter().sum(),
            most: splits.into_iter().fold(1, usize::max),
        })
    }

    pub(crate) fn check(&self, sequences: usize, plan: AttentionPlan) -> Result<(), KernelError> {
        if self.sequences != sequences {
            Err(KernelError::SplitTable { expected: sequences, given: self.sequences })
        } else if self.most > plan.splits {
            Err(KernelError::Plan { plan, needs: "as many splits as its split table has" })
        } else {
            Ok(())
        }
    }

    pub(super) fn argument(&self) -> SplitWordsLaunch {
        SplitWordsLaunch::new(whole(&self.words, 4))
    }
}
