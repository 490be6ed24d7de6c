//! What one benchmark measures.

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};
use turboquant_core::{Format, HeadShape, Layout, Masking, QueryShape, Workload};

/// The call that is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// A whole attention call over the context, without the append.
    Decode,
    /// An append and its attention, which end at the context.
    Step,
    /// Appending the whole context.
    Store,
    /// A long chunk's append and attention, after the context.
    Prefill,
}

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
            query > 0 && query.is_multiple_of(kv),
            "{query} query heads do not divide among {kv} KV heads"
        );
        Ok(Self { query, kv, dim })
    }
}

impl fmt::Display for Heads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}x{}", self.query, self.kv, self.dim)
    }
}

/// One benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    /// The call.
    pub work: Work,
    /// Sequences.
    pub batch: usize,
    /// Tokens in each.
    pub context: usize,
    /// Queries per sequence and head.
    pub queries: usize,
    /// The model's heads.
    pub heads: Heads,
    /// The cache's format.
    pub format: Format,
}

impl Cell {
    /// The cache's layout.
    pub fn layout(&self) -> anyhow::Result<Layout> {
        Ok(Layout::new(self.format, HeadShape::new(self.heads.kv, self.heads.dim))?)
    }

    /// Tokens in a sequence before the call.
    pub fn length_before(&self) -> usize {
        self.length_after() - self.appended()
    }

    /// Tokens that the call appends.
    pub fn appended(&self) -> usize {
        match self.work {
            Work::Decode => 0,
            Work::Step | Work::Prefill => self.queries,
            Work::Store => self.context,
        }
    }

    /// Tokens in a sequence after the call.
    pub fn length_after(&self) -> usize {
        self.context + if self.work == Work::Prefill { self.queries } else { 0 }
    }

    /// The attention that a plan is chosen for.
    pub fn workload(&self) -> Workload {
        let group = self.heads.query / self.heads.kv;
        let queries = QueryShape { group, tokens: self.queries, masking: Masking::Causal };
        Workload { sequences: self.batch, context: self.length_after(), queries }
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { work, batch, context, queries, heads, format } = self;
        write!(f, "{work:?} {batch}x{context} q{queries} {heads} {format}")
    }
}
