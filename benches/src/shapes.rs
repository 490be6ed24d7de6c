//! Sizes as people write them.

use anyhow::{Context, ensure};
use std::{fmt, str::FromStr};

const TIMES: [char; 3] = ['x', 'X', '×'];
const MAX_SEQUENCES: usize = 1 << 16;
const MAX_TOKENS: usize = 1 << 24;
const MAX_HEADS: usize = 1 << 10;

/// A model's attention heads, written `32/8x128`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// KV heads.
    pub kv: usize,
    /// Channels of each.
    pub dim: usize,
}

impl FromStr for Heads {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let numbers: Option<Vec<usize>> =
            text.split(['/', 'x', 'X', '×']).map(|number| number.trim().parse().ok()).collect();
        let [query, kv, dim] =
            numbers.and_then(|numbers| numbers.try_into().ok()).with_context(|| {
                format!("expected heads as QUERY/KVxDIM, such as 32/8x128, got `{text}`")
            })?;
        ensure!(
            (1..=MAX_HEADS).contains(&query) && query.is_multiple_of(kv),
            "expected 1 to {MAX_HEADS} query heads that divide among the KV heads, got `{text}`"
        );
        Ok(Self { query, kv, dim })
    }
}

impl fmt::Display for Heads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}x{}", self.query, self.kv, self.dim)
    }
}

/// The lengths of a batch's sequences, written `32x8K`, or `1x128K+31x1K` if they differ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    lengths: Vec<usize>,
}

impl Batch {
    /// Tokens in each sequence.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// How many there are.
    pub fn sequences(&self) -> usize {
        self.lengths.len()
    }

    /// Tokens in the longest.
    pub fn longest(&self) -> usize {
        self.lengths.iter().copied().fold(0, usize::max)
    }

    /// Whether they differ.
    pub fn is_ragged(&self) -> bool {
        self.lengths.iter().any(|&length| length != self.lengths[0])
    }
}

fn tokens(text: &str) -> Option<usize> {
    let text = text.trim().to_uppercase();
    let in_units =
        |(suffix, unit): (char, usize)| text.strip_suffix(suffix).map(|count| (count, unit));
    let (count, unit) =
        [('K', 1 << 10), ('M', 1 << 20)].into_iter().find_map(in_units).unwrap_or((&text, 1));
    count.trim().parse::<usize>().ok()?.checked_mul(unit)
}

impl FromStr for Batch {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut lengths = Vec::new();
        for run in text.split('+') {
            let sizes = run.split_once(TIMES).and_then(|(count, length)| {
                Some((count.trim().parse::<usize>().ok()?, tokens(length)?))
            });
            let (count, length) = sizes.with_context(|| {
                format!("expected a batch such as 32x8K or 1x128K+31x1K, got `{text}`")
            })?;
            ensure!(
                (1..=MAX_SEQUENCES - lengths.len()).contains(&count)
                    && (1..=MAX_TOKENS).contains(&length),
                "expected 1 to {MAX_SEQUENCES} sequences of 1 to {MAX_TOKENS} tokens, got `{text}`"
            );
            lengths.resize(lengths.len() + count, length);
        }
        Ok(Self { lengths })
    }
}

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |run: &[usize]| match run[0] {
            length if length.is_multiple_of(1 << 20) => format!("{}x{}M", run.len(), length >> 20),
            length if length.is_multiple_of(1 << 10) => format!("{}x{}K", run.len(), length >> 10),
            length => format!("{}x{length}", run.len()),
        };
        f.pad(&self.lengths.chunk_by(usize::eq).map(describe).collect::<Vec<_>>().join("+"))
    }
}
