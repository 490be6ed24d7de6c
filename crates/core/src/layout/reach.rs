//! Which tokens and pages are in reach.

use super::Layout;
use crate::{Format, Mask, Sight};
use std::ops::Range;

/// The positions that one query reads. The default has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seen {
    /// Through their codes.
    pub coded: Range<usize>,
    /// As they were given.
    pub exact: Vec<usize>,
}

impl Layout {
    /// The most tokens that a query sees, if it is set to slide.
    pub const fn sliding_window(&self) -> Option<usize> {
        self.sliding_window
    }

    /// The most that it reads here up to its own, for any reason. With a limit, a sequence's pages are a ring.
    pub fn lookback(&self) -> Option<usize> {
        let recent = self.recent_age().map(|age| age + self.page_tokens() - 1);
        [self.sliding_window, self.variant.chunk, recent].into_iter().flatten().min()
    }

    /// The first position that a query sees in any tier, when `visible` tokens stand up to its own.
    pub fn first_unmasked(&self, visible: usize) -> usize {
        let of_chunk =
            self.variant.chunk.map_or(0, |chunk| visible.saturating_sub(1) / chunk * chunk);
        self.sliding_window.map_or(of_chunk, |window| visible.saturating_sub(window))
    }

    /// The first that it reads here.
    pub fn first_seen(&self, visible: usize) -> usize {
        let recent = self.recent_age().map_or(0, |_| self.first_recent(visible));
        self.first_unmasked(visible).max(recent)
    }

    /// All that it reads here.
    pub fn seen(&self, visible: usize) -> Range<usize> {
        let first = self.first_seen(visible);
        first..self.old_age().map_or(visible, |_| self.first_recent(visible).max(first))
    }

    /// The first position that is not old to it.
    pub fn first_recent(&self, visible: usize) -> usize {
        let page = self.page_tokens();
        self.variant.tier.map_or(0, |tier| visible.saturating_sub(tier.age) / page * page)
    }

    /// That of one of a step's `tokens`, after a sequence's first `stored`. `is_stored` says that they have been appended too.
    pub fn sight(
        &self,
        mask: &Mask,
        stored: usize,
        token: usize,
        tokens: usize,
        is_stored: bool,
    ) -> Sight {
        let mut sight = mask.sight(token, tokens, &self.format, is_stored);
        if let Mask::Tree(_) = mask {
            // An ancestor is earlier than its place among the drafts, and so may be out of the window.
            let behind = self.first_seen(stored + sight.own).saturating_sub(stored);
            mask.path(token)[..behind].iter().for_each(|draft| sight.hidden |= 1 << draft);
        }
        sight
    }

    /// What a query of a step reads, after a sequence's first `stored` tokens. The step's own are at the positions that follow,
    /// in their order, even if they are a tree.
    pub fn seen_by(&self, stored: usize, sight: Sight) -> Seen {
        let (own, sinks) = (stored + sight.own, self.format.sink_tokens());
        let (first, mut end) = (self.first_seen(own), stored + sight.end);
        let mut coded_end = self.format.coded_positions(stored + sight.coded).end;
        if self.old_age().is_some() {
            end = self.first_recent(own);
            coded_end = end.max(sinks);
        }
        let is_shown = |position: &usize| {
            position.checked_sub(stored).is_none_or(|own| own >= 64 || sight.hidden >> own & 1 == 0)
        };
        let exact = (first..sinks.min(end)).chain(coded_end.max(first)..end);
        Seen {
            coded: first.clamp(sinks, coded_end)..coded_end,
            exact: exact.filter(is_shown).collect(),
        }
    }

    /// How far back from a sequence's end its pages are read or written.
    fn reach(&self) -> Option<usize> {
        self.lookback().map(|most| most.max(self.format.window_tokens()))
    }

    /// The first position whose page a sequence of `length` reads, or has yet to write.
    pub fn first_needed(&self, length: usize) -> usize {
        self.first_seen(length).min(length.saturating_sub(self.format.window_tokens()))
    }

    /// The pages of a sequence that have codes, and are in reach of it or of an exact rollback.
    pub fn kept_pages(&self, length: usize) -> Range<usize> {
        let coded = self.format.coded_positions(length);
        let first = self.first_needed(length.saturating_sub(Format::SPARE_TOKENS));
        first / self.page_tokens()..if coded.is_empty() { 0 } else { self.pages_for(coded.end) }
    }

    /// The room that a sequence needs on its way to `length`, in chunks of up to `chunk`.
    pub fn held_tokens(&self, length: usize, chunk: usize) -> usize {
        let ring = |reach| chunk.saturating_add(reach + Format::SPARE_TOKENS + self.page_tokens());
        self.reach().map_or(length, |reach| length.min(ring(reach)))
    }
}
