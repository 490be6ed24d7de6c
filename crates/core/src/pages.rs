//! Which pages of a pool each sequence owns.

use crate::SplitMix64;

/// Page ids, `[sequences, pages_per_sequence]`. Every id is inside the pool, which is what lets kernels
/// follow them unchecked. Under a sliding window a row is a ring: page `n` of a sequence is at place
/// `n % pages_per_sequence`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageTable {
    ids: Vec<u32>,
    sequences: usize,
    pool_pages: usize,
    /// Where each sequence's exact tokens are, if they are some of a shared pool's.
    slots: Option<Vec<u32>>,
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
                Ok(Self { ids, sequences, pool_pages: pages as usize, slots: None })
            }
            _ => Err(PageError::TooManyPages { sequences, pages: pages_per_sequence }),
        }
    }

    /// Some sequences of a shared pool.
    pub(crate) fn listed(ids: Vec<u32>, slots: Vec<u32>, pool_pages: usize) -> Self {
        Self { ids, sequences: slots.len(), pool_pages, slots: Some(slots) }
    }

    /// A longer table, in which each sequence's pages from number `first` on are the same.
    ///
    /// # Errors
    /// If there are more pages than `u32` can number.
    pub fn grown(&self, pages_per_sequence: usize, first: usize) -> Result<Self, PageError> {
        let (mut grown, old) =
            (Self::interleaved(self.sequences, pages_per_sequence)?, self.pages_per_sequence());
        for (sequence, row) in grown.ids.chunks_exact_mut(pages_per_sequence).enumerate() {
            row[..old].copy_from_slice(self.row(sequence));
            row[..old].rotate_left(first % old);
            row.rotate_right(first % pages_per_sequence);
        }
        Ok(grown)
    }

    /// Whether its sequences are some of a shared pool's. Their lengths are then the host's to count.
    pub fn is_listed(&self) -> bool {
        self.slots.is_some()
    }

    /// Where the exact tokens of a stream are. A stream is one head of one sequence, numbered
    /// `sequence × heads + head`.
    pub fn home(&self, stream: usize, heads: usize) -> usize {
        self.slots
            .as_ref()
            .map_or(stream, |slots| slots[stream / heads] as usize * heads + stream % heads)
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
        self.pool_pages
    }

    /// One sequence's pages, in the order of its tokens.
    pub fn row(&self, sequence: usize) -> &[u32] {
        let pages = self.pages_per_sequence();
        &self.ids[sequence * pages..][..pages]
    }

    /// All rows, as a device stores them.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}
