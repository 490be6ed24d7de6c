//! What a plan is tuned for, and which tuned call is most like another.

use super::sizes::{Heads, InvalidInput, Tokens, check_batch};
use crate::require;
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};
use turboquant_core::{Format, Layout, Workload};
use turboquant_kernels::STAGED_ROWS;

/// Shorter contexts are all alike: a cube's start and end are all of their time.
const SHORTEST_CONTEXT: usize = 128;

/// A kind of call that has plans of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Call {
    /// Coding a chunk of more than 16 tokens.
    Store,
    /// Attention of up to 16 queries.
    Decode,
    /// Attention of more.
    Prefill,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Call {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        super::text::variant(name)
    }
}

/// A bucket of calls that share a plan. A profile adds the device and the kernels' version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Key {
    /// The kind of call.
    pub call: Call,
    /// The two codecs. A format's other settings share their plans.
    #[serde(with = "super::text::StoredFormat")]
    pub format: Format,
    /// The heads. A store has as many query heads as KV heads.
    pub heads: Heads,
    /// Sequences.
    pub batch: usize,
    /// Tokens in each: those that a store adds, a decode reads, or a prefill finds there.
    pub context: usize,
    /// Queries per sequence and head.
    pub queries: usize,
}

impl Key {
    /// The most queries of a prefill.
    #[doc(hidden)]
    pub const MAX_QUERIES: usize = 1 << 16;

    /// The bucket of an append of `tokens` to each sequence.
    #[doc(hidden)]
    pub fn store(format: Format, heads: Heads, batch: usize, tokens: usize) -> Self {
        let heads = Heads { query: heads.kv, ..heads };
        Self { call: Call::Store, ..Self::attention(format, heads, batch, tokens, 1) }
    }

    /// The bucket of a decode or a prefill.
    #[doc(hidden)]
    pub fn attention(
        format: Format,
        heads: Heads,
        batch: usize,
        context: usize,
        queries: usize,
    ) -> Self {
        let is_long = queries > Format::SPARE_TOKENS;
        Self {
            call: if is_long { Call::Prefill } else { Call::Decode },
            format: format.with_usual_settings(),
            heads,
            batch: nearest(batch, &[2, 3, 4]),
            context: nearest(context, &[2, 4]).max(SHORTEST_CONTEXT),
            queries: nearest(queries, &[2, 4]).max(if is_long {
                2 * Format::SPARE_TOKENS
            } else {
                1
            }),
        }
    }

    pub(crate) fn of_workload(layout: Layout, workload: Workload) -> Self {
        let Workload { sequences, context, queries, .. } = workload;
        let is_long = queries.tokens > Format::SPARE_TOKENS;
        let context = if is_long { context.saturating_sub(queries.tokens) } else { context };
        Self::attention(
            layout.format(),
            Heads::of(layout, queries.group),
            sequences,
            context,
            queries.tokens,
        )
    }

    /// Whether its sizes make a call.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), InvalidInput> {
        check_batch(self.batch, self.context)?;
        let most = match self.call {
            Call::Decode => Format::SPARE_TOKENS.min(self.context),
            Call::Store => 1,
            Call::Prefill => Self::MAX_QUERIES,
        };
        require!(
            (1..=most).contains(&self.queries),
            "expected 1 to {most} queries for this {}, got {}",
            self.call,
            self.queries
        );
        self.heads.layout(self.format).map(drop)
    }

    pub(crate) fn is_for(&self, layout: Layout) -> bool {
        let (format, shape) = (layout.format(), layout.shape());
        (self.format.keys(), self.format.values()) == (format.keys(), format.values())
            && [shape.key_dim, shape.value_dim] == [self.heads.dim, self.heads.value_dim()]
            && layout.latent_dim() == self.heads.latent
    }

    /// Whether they have the same kernels to choose from.
    #[doc(hidden)]
    pub fn has_kernels_of(&self, other: &Self) -> bool {
        let family = |key: &Self| {
            let rows =
                [4, 8, STAGED_ROWS - 1].into_iter().filter(|&most| key.rows() > most).count();
            (
                key.call == Call::Store,
                key.format.keys(),
                key.format.values(),
                [key.heads.dim, key.heads.latent],
                rows,
            )
        };
        family(self) == family(other)
    }

    /// In doublings. It is zero if they give the device the same work.
    #[doc(hidden)]
    pub fn distance_to(&self, other: &Self) -> f64 {
        let sizes = |key: &Self| [key.batch * key.heads.kv, key.context, key.rows()];
        let pairs = sizes(self).into_iter().zip(sizes(other));
        pairs.map(|(own, others)| (own as f64 / others as f64).log2().abs()).sum()
    }

    fn rows(&self) -> usize {
        self.heads.query / self.heads.kv.max(1) * self.queries
    }
}

/// The nearest, by ratio, of so many halves of the power of two at or below `size`.
fn nearest(size: usize, halves: &[usize]) -> usize {
    let power = 1usize << size.max(1).ilog2();
    let gap = |bucket: &usize| (*bucket as f64 / size.max(1) as f64).ln().abs();
    let buckets = halves.iter().map(|&halves| power.saturating_mul(halves) / 2);
    buckets.min_by(|a, b| gap(a).total_cmp(&gap(b))).unwrap_or(power)
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { call, format, heads, batch, context, queries } = *self;
        let queries = if queries > 1 { format!(" q{queries}") } else { String::new() };
        f.pad(&format!("{call} {format} {heads} {batch}x{}{queries}", Tokens(context)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(heads: &str, batch: usize, context: usize, queries: usize) -> Key {
        Key::attention(Format::default(), heads.parse().unwrap(), batch, context, queries)
    }

    #[test]
    fn sizes_go_to_their_nearest_bucket() {
        let cases = [
            (key("32/8x128", 1, 1, 1), "decode k4v4 32/8x128 1x128"),
            (key("32/8x128", 3, 5000, 3), "decode k4v4 32/8x128 3x4K q4"),
            (key("32/8x128", 27, 6000, 16), "decode k4v4 32/8x128 24x8K q16"),
            (key("32/8x128", 30, 0, 17), "prefill k4v4 32/8x128 32x128 q32"),
        ];
        for (key, expected) in cases {
            assert_eq!(key.to_string(), expected);
            assert!(key.check().is_ok());
        }
    }

    #[test]
    fn keys_share_kernels_at_the_same_dim_and_about_the_same_rows() {
        let usual = key("32/8x128", 32, 8192, 1);
        assert!(usual.has_kernels_of(&key("8/8x128", 1, 500, 2)));
        assert!(!usual.has_kernels_of(&key("64/8x128", 32, 8192, 1)));
        assert!(!usual.has_kernels_of(&key("32/8x64", 32, 8192, 1)));
        assert!(!usual.has_kernels_of(&Key::store(usual.format, usual.heads, 32, 8192)));
        assert_eq!(usual.distance_to(&key("16/4x128", 64, 8192, 1)), 0.0);
        assert_eq!(usual.distance_to(&key("32/8x128", 16, 32768, 1)), 3.0);
    }
}
