//! The positions that one query row reads. `Layout::seen_by` is the same on the host.

use crate::common::excess;
use crate::common::tokens::coded_end;
use cubecl::prelude::*;
use turboquant_core::Layout;

/// All three edges grow with the row.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Seen {
    pub first: usize,
    /// It reads codes from the sinks up to here, and then exact tokens.
    pub coded_end: usize,
    pub end: usize,
    /// A bit for each of the first 64 tokens of the step that it does not see.
    hidden_low: u32,
    hidden_high: u32,
}

#[cube]
impl Seen {
    /// The three counts are those of a `Sight`, from the start of the sequence.
    pub fn new(
        own: usize,
        coded: usize,
        end: usize,
        hidden_low: u32,
        hidden_high: u32,
        #[comptime] layout: Layout,
    ) -> Seen {
        let mut first = 0usize.runtime();
        if comptime!(layout.sliding_window().is_some()) {
            first = excess(own, comptime!(layout.sliding_window().unwrap_or(0)));
        } else if comptime!(layout.variant().chunk.is_some()) {
            let chunk = comptime!(layout.variant().chunk.unwrap_or(1));
            first = excess(own, 1usize) / chunk * chunk;
        }
        if comptime!(layout.recent_age().is_some()) {
            first = max(first, first_recent(own, layout));
        }
        if comptime!(layout.old_age().is_some()) {
            let end = first_recent(own, layout);
            let coded_end = max(end, comptime!(layout.format().sink_tokens()));
            Seen { first, coded_end, end, hidden_low, hidden_high }
        } else {
            Seen { first, coded_end: coded_end(coded, layout), end, hidden_low, hidden_high }
        }
    }

    /// Whether its mask hides a `position`, where the step's tokens follow so many `stored` ones.
    pub fn hides(&self, position: usize, stored: usize) -> bool {
        let token = (position - stored) as u32;
        let word = select(token < 32, self.hidden_low, self.hidden_high);
        position >= stored && token < 64 && (word >> (token % 32)) & 1 == 1
    }
}

#[cube]
fn first_recent(own: usize, #[comptime] layout: Layout) -> usize {
    let page = comptime!(layout.page_tokens());
    excess(own, comptime!(layout.variant().tier.map_or(0, |tier| tier.age))) / page * page
}
