//! Reading runs of pair codes out of a token's row, at any width.

use cubecl::prelude::*;
use turboquant_core::{SEGMENT, SideLayout};

/// A row cut into equal runs of pairs, each of which one unit loads into its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Run {
    pub pairs: usize,
    pub code_bits: usize,
    pub row_words: usize,
    pub codes_start: usize,
    /// The most words in one load.
    widest: usize,
}

impl Run {
    pub fn new(part: SideLayout, pairs: usize, widest: usize) -> Self {
        let first = Self::of_rows(part.codec.code_bits(), part.row_words(), pairs, widest);
        Self { codes_start: part.codes_start, ..first }
    }

    /// Of rows that start at the buffer's first word.
    pub fn of_rows(code_bits: usize, row_words: usize, pairs: usize, widest: usize) -> Self {
        Self { pairs, code_bits, row_words, codes_start: 0, widest }
    }

    pub fn bits(&self) -> usize {
        self.pairs * self.code_bits
    }

    pub fn is_aligned(&self) -> bool {
        self.bits().is_multiple_of(32)
    }

    /// Words that cover a run wherever it starts. The last may lie past the end of the row; the
    /// scales follow the codes, so it is still in the block.
    pub fn words(&self) -> usize {
        let latest_start = 32 - (1 << self.bits().trailing_zeros().min(5));
        (latest_start + self.bits()).div_ceil(32)
    }

    pub fn row_vectors(&self) -> usize {
        self.row_words / self.vector_words()
    }

    /// Words in the widest load that every run is aligned to.
    pub fn vector_words(&self) -> usize {
        if self.is_aligned() {
            1 << (self.words() | self.row_words | self.widest).trailing_zeros()
        } else {
            1
        }
    }
}

/// The vector of the pool at which run `index` of token `row` starts, in the block at word `block`.
#[cube]
pub(crate) fn run_start(block: usize, row: usize, index: usize, #[comptime] run: Run) -> usize {
    let width = comptime!(run.vector_words());
    block / width
        + comptime!(run.codes_start / width)
        + row * comptime!(run.row_vectors())
        + index * comptime!(run.bits()) / comptime!(32 * width)
}

/// Starts loading the run at vector `first` into place `at` of `words`. Nothing here needs the
/// result, so the load stays in flight until [`take_run`].
#[cube]
pub(crate) fn load_run<N: Size>(
    pool: &[Vector<u32, N>],
    first: usize,
    words: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] run: Run,
) {
    let width = comptime!(run.vector_words());
    #[unroll]
    for load in 0..comptime!(run.words() / width) {
        let loaded = pool[first + load];
        #[unroll]
        for word in 0..width {
            words[comptime!(at * run.words() + load * width + word)] = loaded.extract(word);
        }
    }
}

/// The run in place `at` of `words`, shifted to start at bit 0.
#[cube]
pub(crate) fn take_run(
    words: &Array<u32>,
    index: usize,
    #[comptime] at: usize,
    #[comptime] run: Run,
) -> Array<u32> {
    let shift = (index * comptime!(run.bits()) % 32) as u32;
    let mut taken = Array::<u32>::new(comptime!(run.bits().div_ceil(32)));
    #[unroll]
    for word in 0..comptime!(run.bits().div_ceil(32)) {
        let source = comptime!(at * run.words() + word);
        if comptime!(run.is_aligned()) {
            taken[word] = words[source];
        } else if comptime!(word + 1 < run.words()) {
            // Two shifts, since one of 32 is undefined. Compilers make it one funnel shift.
            taken[word] = (words[source] >> shift) | ((words[source + 1] << 1) << (31 - shift));
        } else {
            taken[word] = words[source] >> shift;
        }
    }
    taken
}

/// Loads and takes a run at once.
#[cube]
pub(crate) fn read_run<N: Size>(
    pool: &[Vector<u32, N>],
    block: usize,
    row: usize,
    index: usize,
    #[comptime] run: Run,
) -> Array<u32> {
    let mut words = Array::<u32>::new(comptime!(run.words()));
    load_run(pool, run_start(block, row, index, run), &mut words, 0usize, run);
    take_run(&words, index, 0usize, run)
}

/// A word that starts with so many `bits` of a taken run from `first`, as far as it has them. Any others may follow.
#[cube]
pub(crate) fn bits_from(
    taken: &Array<u32>,
    #[comptime] first: usize,
    #[comptime] bits: usize,
) -> u32 {
    let (word, shift, words) = (comptime!(first / 32), comptime!((first % 32) as u32), taken.len());
    let mut moved = taken[word] >> shift;
    if comptime!(shift as usize + bits > 32 && word + 1 < words) {
        moved |= taken[word + 1] << comptime!(32 - shift);
    }
    moved
}

/// The code of one pair of a taken run.
#[cube]
pub(crate) fn code_of(taken: &Array<u32>, #[comptime] pair: usize, #[comptime] bits: usize) -> u32 {
    bits_from(taken, comptime!(pair * bits), bits) & comptime!(u32::MAX >> (32 - bits))
}

/// The 32 QJL signs of a taken segment: the top two bits of each code.
#[cube]
pub(crate) fn signs_of(taken: &Array<u32>, #[comptime] bits: usize) -> u32 {
    let mut signs = 0u32.runtime();
    #[unroll]
    for pair in 0..comptime!(SEGMENT / 2) {
        signs |= (code_of(taken, pair, bits) >> comptime!(bits as u32 - 2))
            << comptime!(2 * pair as u32);
    }
    signs
}
