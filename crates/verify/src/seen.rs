//! Which tokens a query sees, and which of them through their codes, as plainly as the docs state it.

use turboquant_core::{Format, Layout, Mask, Tier, Variant};

/// A query of a call.
pub(crate) struct Place<'a> {
    /// The tokens before the call's, and its own.
    pub before: usize,
    pub tokens: usize,
    pub token: usize,
    pub mask: &'a Mask,
    /// Whether an earlier call appended them.
    pub is_reread: bool,
}

impl Place<'_> {
    /// Where each is among the case's tokens, and whether it is read through its codes.
    pub fn seen(&self, layout: Layout) -> Vec<(usize, bool)> {
        let Self { before, tokens, token, mask, is_reread } = *self;
        let mut own: Vec<usize> = (0..=token).collect();
        let mut visible = before + own.len();
        match mask {
            Mask::Causal => {}
            Mask::Spans(spans) => {
                let span = spans.iter().find(|span| span.contains(&token));
                own.extend(token + 1..span.map_or(0, |span| span.end));
            }
            Mask::Tree(parents) => {
                own = std::iter::successors(Some(token), |&draft| parents[draft]).collect();
                own.reverse();
                visible = before + own.len();
            }
        }
        let (format, Variant { chunk, tier, .. }) = (layout.format(), layout.variant());
        let (last, page) = (before + own.len(), format.page_tokens());
        let is_seen = |position: usize| {
            let is_old = |Tier { age, .. }| (position / page + 1) * page + age <= visible;
            layout.sliding_window().is_none_or(|window| position + window >= visible)
                && chunk.is_none_or(|chunk| position / chunk >= (visible - 1) / chunk)
                && tier.is_none_or(|tier| is_old(tier) == tier.is_old)
        };
        let is_coded = |position: usize| {
            let end = position + format.window_tokens();
            let is_draft = matches!(mask, Mask::Tree(_)) && position >= before;
            let is_overwritten =
                is_reread && position < before && end + Format::SPARE_TOKENS < before + tokens;
            position >= format.sink_tokens() && (end < last && !is_draft || is_overwritten)
        };
        let places = (0..before).chain(own.iter().map(|token| before + token)).enumerate();
        let seen = places.filter(|&(position, _)| is_seen(position));
        seen.map(|(position, place)| (place, is_coded(position))).collect()
    }
}
