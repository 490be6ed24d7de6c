//! The pages of sequences that each own as many.

use crate::{Mask, SplitMix64, StepSequence};
use std::ops::Range;

/// Page ids, `[sequences, pages_per_sequence]`. Under a sliding window a row is a ring: page `n` of a sequence is
/// at `n % pages_per_sequence`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageTable {
    ids: Vec<u32>,
    sequences: usize,
}

/// Why a page table could not be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum PageError {
    #[error("a page table needs at least one sequence and one page")]
    Empty,
    #[error("{sequences} sequences of {pages} pages are more than 32-bit page ids can number")]
    TooManyPages { sequences: usize, pages: usize },
}

impl PageTable {
    /// Deals pages out to the sequences in turn. A longer table then starts with the same pages, so
    /// a pool grows by adding to its end.
    ///
    /// # Errors
    /// If there are no pages, or more than `u32` can number.
    pub fn interleaved(sequences: usize, pages_per_sequence: usize) -> Result<Self, PageError> {
        match sequences.checked_mul(pages_per_sequence).map(u32::try_from) {
            Some(Ok(0)) => Err(PageError::Empty),
            Some(Ok(pages)) => {
                let row = |sequence| (sequence as u32..pages).step_by(sequences);
                let ids = (0..sequences).flat_map(row).collect();
                Ok(Self { ids, sequences })
            }
            _ => Err(PageError::TooManyPages { sequences, pages: pages_per_sequence }),
        }
    }

    /// A longer table, in which each sequence's pages from its number `first` on are the same.
    ///
    /// # Errors
    /// If there are more pages than `u32` can number.
    pub fn grown(
        &self,
        pages_per_sequence: usize,
        first: impl Fn(usize) -> usize,
    ) -> Result<Self, PageError> {
        let (mut grown, old) =
            (Self::interleaved(self.sequences, pages_per_sequence)?, self.pages_per_sequence());
        for (sequence, row) in grown.ids.chunks_exact_mut(pages_per_sequence).enumerate() {
            row[..old].copy_from_slice(self.row(sequence));
            row[..old].rotate_left(first(sequence) % old);
            row.rotate_right(first(sequence) % pages_per_sequence);
        }
        Ok(grown)
    }

    /// One of its sequences in a step. Its slot is its number.
    pub fn in_step(&self, sequence: usize, length: usize, tokens: Range<usize>) -> StepSequence {
        StepSequence {
            slot: sequence as u32,
            pages: self.row(sequence).to_vec(),
            length,
            tokens,
            mask: Mask::Causal,
        }
    }

    /// The same pages in random order, as in a pool that has served for a while.
    #[must_use]
    pub fn shuffled(mut self, seed: u64) -> Self {
        SplitMix64::new(seed).shuffle(&mut self.ids);
        self
    }

    /// Sequences in the table.
    pub fn sequences(&self) -> usize {
        self.sequences
    }

    /// Pages that each sequence owns.
    pub fn pages_per_sequence(&self) -> usize {
        self.ids.len() / self.sequences
    }

    /// Pages in the pool.
    pub fn pool_pages(&self) -> usize {
        self.ids.len()
    }

    /// One sequence's pages, in the order of its tokens.
    pub fn row(&self, sequence: usize) -> &[u32] {
        let pages = self.pages_per_sequence();
        &self.ids[sequence * pages..][..pages]
    }

    /// All rows.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}
