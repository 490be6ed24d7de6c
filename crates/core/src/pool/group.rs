//! The pages of the layers that page alike.

use super::{PageCounts, PoolError, most_that_fit};
use crate::{Format, Layout, MAX_TOKENS, Mask, StepSequence};
use std::ops::Range;

/// The part of a layout that decides which pages a sequence holds. Layers with equal ones can share
/// page ids.
#[derive(Clone, Copy, Debug)]
pub struct Paging(pub Layout);

impl PartialEq for Paging {
    fn eq(&self, other: &Self) -> bool {
        let rule = |Self(layout): &Self| {
            let format = layout.format();
            (
                format.page_tokens(),
                format.sink_tokens(),
                format.window_tokens(),
                layout.sliding_window(),
                layout.variant().chunk,
                layout.recent_age(),
            )
        };
        rule(self) == rule(other)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Holder {
    Sequence,
    Cache,
}

/// A sequence's pages, from its page number `first` on.
#[derive(Clone, Debug)]
pub(super) struct Held {
    pub first: usize,
    pub ids: Vec<u32>,
}

#[derive(Debug)]
pub(super) struct Group {
    layout: Layout,
    /// For each page, how many of each [`Holder`] it has.
    holders: Vec<[u32; 2]>,
    free: Vec<u32>,
    live: usize,
}

impl Group {
    pub fn new(Paging(layout): Paging, pages: u32) -> Self {
        Self {
            layout,
            holders: vec![[0; 2]; pages as usize],
            free: (0..pages).rev().collect(),
            live: 0,
        }
    }

    pub fn counts(&self) -> PageCounts {
        let (live, free) = (self.live, self.free.len());
        PageCounts { live, free, cached: self.holders.len() - live - free }
    }

    /// Whether evicting could free so many.
    pub fn check_room(&self, needed: usize) -> Result<(), PoolError> {
        let available = self.holders.len() - self.live;
        if needed <= available { Ok(()) } else { Err(PoolError::Full { needed, available }) }
    }

    pub fn holders(&self, page: u32, holder: Holder) -> usize {
        self.holders[page as usize][holder as usize] as usize
    }

    pub fn count(&mut self, page: u32, holder: Holder, change: i32) {
        let counts = &mut self.holders[page as usize];
        self.live -= usize::from(counts[Holder::Sequence as usize] > 0);
        counts[holder as usize] = counts[holder as usize].strict_add_signed(change);
        self.live += usize::from(counts[Holder::Sequence as usize] > 0);
        if *counts == [0; 2] {
            self.free.push(page);
        }
    }

    /// A free page, for a sequence.
    pub fn take_page(&mut self) -> u32 {
        let page = self.free.pop().expect("room has been made");
        self.count(page, Holder::Sequence, 1);
        page
    }

    pub fn take(&mut self, pages: Range<usize>) -> Held {
        Held { first: pages.start, ids: pages.map(|_| self.take_page()).collect() }
    }

    /// The numbers of the pages that `added` more tokens write to.
    pub fn written(&self, length: usize, added: usize) -> Range<usize> {
        let [start, end] =
            [length, length + added].map(|length| self.layout.format().coded_positions(length).end);
        if start == end {
            0..0
        } else {
            start / self.layout.page_tokens()..self.layout.pages_for(end)
        }
    }

    pub fn trim(&mut self, held: &mut Held, length: usize) {
        let kept = self.kept_of(held, length);
        held.ids.drain(kept.end..).for_each(|page| self.count(page, Holder::Sequence, -1));
        held.ids.drain(..kept.start).for_each(|page| self.count(page, Holder::Sequence, -1));
        held.first += kept.start;
    }

    /// Where in `held.ids` the pages of a sequence of `length` are.
    fn kept_of(&self, held: &Held, length: usize) -> Range<usize> {
        let kept = self.layout.kept_pages(length);
        let end = kept.end.saturating_sub(held.first).min(held.ids.len());
        kept.start.saturating_sub(held.first).min(end)..end
    }

    /// The least length that still finds all the pages in its reach.
    pub fn shortest(&self, held: &Held) -> usize {
        let first = held.first * self.layout.page_tokens();
        let is_too_short = |length| self.layout.first_needed(length) < first;
        if first == 0 { 0 } else { most_that_fit(MAX_TOKENS.ilog2() + 1, is_too_short) + 1 }
    }

    /// That of any of its layers, for what they have in common.
    pub fn format(&self) -> Format {
        self.layout.format()
    }

    /// Those of a sequence's pages that it holds at `length`.
    pub fn kept(&self, held: &Held, length: usize) -> Held {
        let kept = self.kept_of(held, length);
        Held { first: held.first + kept.start, ids: held.ids[kept].to_vec() }
    }

    /// Where it has no page yet it gets page 0, which no query gives weight and no token is written to.
    pub fn in_step(
        &self,
        held: &Held,
        slot: u32,
        length: usize,
        tokens: Range<usize>,
    ) -> StepSequence {
        // Past its last page, a sequence has only the tokens that are exact.
        let exact = self.format().sink_tokens() + self.format().window_tokens();
        let count = (held.ids.len() + self.layout.pages_for(exact)).max(1);
        let mut pages = held.ids.clone();
        pages.resize(count, 0);
        pages.rotate_right(held.first % count);
        StepSequence { slot, pages, length, tokens, mask: Mask::Causal }
    }
}
