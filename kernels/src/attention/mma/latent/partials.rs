//! Where a cube's partial results go. That is worked out at its start, and waits in shared memory to spare registers.

use super::ROWS;
use crate::attention::work::{Call, Work};
use crate::common::Quad;
use crate::common::spec::Spec;
use cubecl::prelude::*;

pub(super) const WORDS: usize = ROWS;
/// The start of a row that the block does not have.
const NOWHERE: u32 = u32::MAX;

#[derive(CubeType)]
pub(super) struct Places {
    starts: Shared<[u32]>,
}

#[cube]
impl Places {
    /// A barrier must follow.
    pub fn new(call: &Call, work: &Work, #[comptime] spec: Spec) -> Places {
        let (mut starts, row) = (Shared::<[u32]>::new_slice(WORDS), UNIT_POS as usize);
        if row < ROWS {
            let start = (work.partial_start(call, row, spec) / 4) as u32;
            starts[row] = select(work.has_row(call, row), start, NOWHERE);
        }
        Places { starts }
    }

    /// Sets a `quad` of a row's.
    pub fn write(&self, partials: &mut [Quad], row: usize, quad: usize, value: Quad) {
        let start = self.starts[row];
        if start != NOWHERE {
            partials[start as usize + quad] = value;
        }
    }
}
