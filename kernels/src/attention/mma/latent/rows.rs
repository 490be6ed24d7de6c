//! What a cube knows of each of its query rows. That is worked out at its start, and waits in shared memory to spare registers.

use super::ROWS;
use crate::attention::work::{Call, Work};
use crate::common::Quad;
use crate::common::spec::Spec;
use cubecl::prelude::*;

/// Those of the coded positions that each row reads, and the quad at which its partial result starts.
const BEGINS: usize = 0;
const ENDS: usize = ROWS;
const PLACES: usize = 2 * ROWS;
pub(super) const WORDS: usize = 3 * ROWS;
/// The place of a row that the block does not have.
const NOWHERE: u32 = u32::MAX;

#[derive(CubeType)]
pub(super) struct Rows {
    words: Shared<[u32]>,
}

#[cube]
impl Rows {
    /// A barrier must follow.
    pub fn new(call: &Call, work: &Work, #[comptime] spec: Spec) -> Rows {
        let (mut words, row) = (Shared::<[u32]>::new_slice(WORDS), UNIT_POS as usize);
        if row < ROWS {
            let place = (work.partial_start(call, row, spec) / 4) as u32;
            words[BEGINS + row] = work.coded_start(call, row, comptime!(spec.layout));
            words[ENDS + row] = work.coded_end(call, row, comptime!(spec.layout));
            words[PLACES + row] = select(work.has_row(call, row), place, NOWHERE);
        }
        Rows { words }
    }

    /// Whether every row reads every position from `start` up to `stop`. Later rows see later ones.
    pub fn all_read(&self, start: u32, stop: u32) -> bool {
        let (begin, end) = (self.words[comptime!(BEGINS + ROWS - 1)], self.words[ENDS]);
        start >= begin && stop <= end
    }

    pub fn reads(&self, row: usize, position: u32) -> bool {
        let (begin, end) = (self.words[BEGINS + row], self.words[ENDS + row]);
        position >= begin && position < end
    }

    /// That of a row's partial result.
    pub fn place(&self, row: usize) -> u32 {
        self.words[PLACES + row]
    }
}

/// Sets a `quad` of the partial result at a `place`, if the block has that row.
#[cube]
pub(super) fn write_quad(partials: &mut [Quad], place: u32, quad: usize, value: Quad) {
    if place != NOWHERE {
        partials[place as usize + quad] = value;
    }
}
