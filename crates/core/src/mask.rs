//! Which of a step's tokens each of its queries sees.

use crate::Format;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::Arc;

/// The most drafts in a tree.
pub const MAX_DRAFTS: usize = 64;

/// Why a mask was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum MaskError {
    #[error("expected a tree of 1 to {MAX_DRAFTS} drafts, got {given}")]
    Drafts { given: usize },
    #[error("expected the parent of draft {draft} to come before it, got {parent}")]
    Parent { draft: usize, parent: usize },
    #[error(
        "expected spans that are in order, apart and among the {tokens} new tokens, got {given:?}"
    )]
    Span { given: Range<usize>, tokens: usize },
}

/// That of one sequence's tokens in a step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mask {
    /// Each sees those up to its own.
    #[default]
    Causal,
    /// A token in one of these sees the rest of it too.
    Spans(Arc<[Range<usize>]>),
    /// Each has the parent that it follows, or else follows the sequence. It sees only its ancestors.
    Tree(Arc<[Option<usize>]>),
}

/// What one query sees, in tokens from the first of its step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sight {
    /// The query's token.
    pub token: usize,
    /// One past its position, from which a window or an age is measured.
    pub own: usize,
    /// It reads the codes that a sequence of so many more tokens has.
    pub coded: usize,
    /// It sees none from here on.
    pub end: usize,
    /// Nor those of the first 64 whose bit is set.
    pub hidden: u64,
}

impl Sight {
    /// Of a query that sees the tokens up to its own.
    pub const fn causal(token: usize) -> Self {
        Self { token, own: token + 1, coded: token + 1, end: token + 1, hidden: 0 }
    }
}

impl Mask {
    /// With no span that changes anything, it is causal.
    ///
    /// # Errors
    /// If they overlap, are out of order, or pass so many `tokens`.
    pub fn spans(spans: &[Range<usize>], tokens: usize) -> Result<Self, MaskError> {
        spans.iter().try_fold(0, |free, span| {
            if free <= span.start && span.start <= span.end && span.end <= tokens {
                Ok(span.end)
            } else {
                Err(MaskError::Span { given: span.clone(), tokens })
            }
        })?;
        let spans: Arc<[_]> = spans.iter().filter(|span| span.len() > 1).cloned().collect();
        Ok(if spans.is_empty() { Self::Causal } else { Self::Spans(spans) })
    }

    /// The same for a sequence whose `own` tokens are only some of those that the spans count, as after left padding.
    ///
    /// # Errors
    /// If what is left of them overlaps, is out of order, or passes those tokens.
    pub fn spans_among(
        spans: impl IntoIterator<Item = Range<usize>>,
        own: &Range<usize>,
    ) -> Result<Self, MaskError> {
        let shifted = |span: Range<usize>| {
            span.start.saturating_sub(own.start)..span.end.saturating_sub(own.start)
        };
        Self::spans(&spans.into_iter().map(shifted).collect::<Vec<_>>(), own.len())
    }

    /// Of drafts with these parents.
    ///
    /// # Errors
    /// If there are none or too many, or one comes before its parent.
    pub fn tree(parents: &[Option<usize>]) -> Result<Self, MaskError> {
        if !(1..=MAX_DRAFTS).contains(&parents.len()) {
            return Err(MaskError::Drafts { given: parents.len() });
        }
        for (draft, parent) in parents.iter().enumerate() {
            if let Some(parent) = parent.filter(|&parent| parent >= draft) {
                return Err(MaskError::Parent { draft, parent });
            }
        }
        Ok(Self::Tree(parents.into()))
    }

    /// Whether it is one of so many `tokens`.
    pub fn suits(&self, tokens: usize) -> bool {
        match self {
            Self::Causal => true,
            Self::Spans(spans) => Self::spans(spans, tokens).is_ok(),
            Self::Tree(parents) => parents.len() == tokens && Self::tree(parents).is_ok(),
        }
    }

    /// The tokens that lead to `last`, and that one.
    pub fn path(&self, last: usize) -> Vec<usize> {
        let Self::Tree(parents) = self else { return (0..=last).collect() };
        let mut path: Vec<_> = std::iter::successors(Some(last), |&own| parents[own]).collect();
        path.reverse();
        path
    }

    /// How far a token's position is past that of the first.
    pub fn depth(&self, token: usize) -> usize {
        if matches!(self, Self::Tree(_)) { self.path(token).len() - 1 } else { token }
    }

    /// That of one of so many `tokens`. `is_stored` says that they were appended before the step.
    pub(crate) fn sight(
        &self,
        token: usize,
        tokens: usize,
        format: &Format,
        is_stored: bool,
    ) -> Sight {
        let (causal, window) = (Sight::causal(token), format.window_tokens());
        let sight = match self {
            Self::Causal => causal,
            Self::Spans(spans) => {
                let next = spans.get(spans.partition_point(|span| span.end <= token));
                let end = next.filter(|span| span.contains(&token)).map(|span| span.end);
                end.map_or(causal, |end| Sight { coded: end, end, ..causal })
            }
            Self::Tree(_) => {
                let path = self.path(token);
                let hidden = !path.iter().fold(0, |bits, token| bits | 1 << token);
                // The rows of the pages that follow the sequence have other branches in them.
                Sight { token, own: path.len(), coded: path.len().min(window), end: tokens, hidden }
            }
        };
        // A long chunk has overwritten the exact tokens before it, so its first queries read their codes.
        let overwritten = if is_stored { tokens.saturating_sub(Format::SPARE_TOKENS) } else { 0 };
        Sight { coded: sight.coded.max(overwritten.min(window)), ..sight }
    }
}
