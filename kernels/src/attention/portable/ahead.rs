//! Codes that a unit loads before it needs them.

use crate::attention::blueprint::Blueprint;
use crate::common::codes::{Run, load_run, run_start, take_run};
use cubecl::prelude::*;

/// Registers that one side may take. Runs past them are loaded when they are needed.
const MAX_WORDS: usize = 32;
/// The same beside the sums of eight rows, where RDNA would spill.
const MAX_WORDS_OF_EIGHT_ROWS: usize = 12;

/// The first runs that a unit reads of one side of a tile.
#[derive(CubeType)]
pub(super) struct Ahead {
    words: Array<u32>,
    #[cube(comptime)]
    pub runs: usize,
    #[cube(comptime)]
    run: Run,
}

#[cube]
impl Ahead {
    /// It has a multiple of `together` runs.
    pub fn new(
        #[comptime] run: Run,
        #[comptime] wanted: usize,
        #[comptime] together: usize,
        #[comptime] blueprint: Blueprint,
    ) -> Ahead {
        let most = comptime!(if blueprint.rows > 4 { MAX_WORDS_OF_EIGHT_ROWS } else { MAX_WORDS });
        let runs = comptime!(if blueprint.unrolled {
            wanted.min(most / run.words() / together * together)
        } else {
            0
        });
        Ahead { words: Array::new(comptime!((runs * run.words()).max(1))), runs, run }
    }

    /// Starts loading run `index` of token `row` of a block into place `at`.
    pub fn load<N: Size>(
        &mut self,
        codes: &[Vector<u32, N>],
        block: usize,
        row: usize,
        index: usize,
        #[comptime] at: usize,
    ) {
        load_run(codes, run_start(block, row, index, self.run), &mut self.words, at, self.run);
    }

    pub fn take(&self, index: usize, #[comptime] at: usize) -> Array<u32> {
        take_run(&self.words, index, at, self.run)
    }
}
