//! A step's descriptor, as the kernels read it. [`crate::step`] writes it.
//!
//! ```text
//! the values' rotation | a record for each sequence | lists | page ids and any sights
//! ```
//!
//! A launch finds its share of the work in a list. Where all sequences get the same work, it has none, and
//! finds it by division, which spares it a load. The rotation is here to spare the merge a binding.

use cubecl::prelude::*;
use turboquant_core::{Layout, MAX_TOKENS};

// The words of a record.
/// The sequence's first token in the step's tensors.
pub(crate) const FIRST_TOKEN: usize = 0;
pub(crate) const TOKENS: usize = 1;
pub(crate) const SLOT: usize = 2;
/// The word of the descriptor at which its page ids start.
pub(crate) const FIRST_PAGE: usize = 3;
pub(crate) const PAGES: usize = 4;
pub(crate) const SPLITS: usize = 5;
/// Its first partial result of one KV head, in the scratch of its launch.
pub(crate) const FIRST_PARTIAL: usize = 6;
/// Its first tile of one KV head in the scratch of a staged routine, and how many it has there.
pub(crate) const FIRST_STAGED: usize = 7;
pub(crate) const SLAB_TILES: usize = 8;
/// The word at which its sights start, in a step that has them.
pub(crate) const SIGHTS: usize = 9;
/// The tokens of each split but the last, or 0 if all are as long.
pub(crate) const SPLIT_TOKENS: usize = 10;
pub(crate) const RECORD_WORDS: usize = 16;

/// Each query then has the fields of its `Sight`, with two words for the last. They are sorted so that what a row sees grows.
pub(crate) const SIGHT_WORDS: usize = 6;

/// The sequence of a list's unused entries.
pub(crate) const NO_SEQUENCE: u32 = u32::MAX;

pub(crate) fn records_start(layout: Layout) -> usize {
    let segments = layout.values().segments();
    (segments + 2 * segments * segments).next_multiple_of(RECORD_WORDS)
}

#[derive(CubeLaunch, CubeType)]
pub(crate) struct Descriptor {
    pub words: Box<[u32]>,
}

#[cube]
impl Descriptor {
    /// A word of the record of a stream's sequence.
    pub fn field(
        &self,
        stream: usize,
        #[comptime] field: usize,
        #[comptime] layout: Layout,
    ) -> u32 {
        let sequence = stream / comptime!(layout.kv_heads());
        self.words[comptime!(records_start(layout) + field) + sequence * RECORD_WORDS]
    }

    /// The row of the exact tokens that a stream has.
    pub fn exact_row(&self, stream: usize, #[comptime] layout: Layout) -> usize {
        let heads = comptime!(layout.kv_heads());
        self.field(stream, SLOT, layout) as usize * heads + stream % heads
    }

    /// The id of the page that holds `position` of a stream. It is one of the stream's whatever the
    /// position.
    pub fn page(&self, stream: usize, position: usize, #[comptime] layout: Layout) -> usize {
        let page = position / comptime!(layout.page_tokens());
        let pages = self.field(stream, PAGES, layout) as usize;
        let index = if comptime!(layout.lookback().is_some()) {
            page % pages
        } else {
            min(page, pages - 1)
        };
        self.words[self.field(stream, FIRST_PAGE, layout) as usize + index] as usize
    }

    /// `stored + added` if that many tokens fit, else `stored`. A replayed graph runs no host check, so this
    /// is what keeps a step too many off the sequence's last page.
    pub fn length_after(
        &self,
        stream: usize,
        stored: u32,
        added: u32,
        #[comptime] layout: Layout,
    ) -> u32 {
        let capacity = if comptime!(layout.lookback().is_some()) {
            comptime!(MAX_TOKENS as u32).runtime()
        } else {
            self.field(stream, PAGES, layout) * comptime!(layout.page_tokens() as u32)
        };
        select(stored + added <= capacity, stored + added, stored)
    }
}
