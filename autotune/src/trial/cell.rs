//! What one trial measures.

use super::{Batch, Heads, InvalidInput, require};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use std::convert::Infallible;
use std::path::PathBuf;
use std::{fmt, str::FromStr};
use turboquant_core::{
    Format, Layout, MAX_DRAFTS, Mask, Masking, Operation, PageTable, Precision, QueryShape,
    SparseValues, StepSequence, Workload,
};
use turboquant_runtime::Request;
use turboquant_runtime::plans::{Call, Key};

/// The call that is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Work {
    /// A whole attention call over the context, without the append.
    Decode,
    /// An append and its attention, which end at the context.
    Step,
    /// The attention of a binary tree of drafts, which end at the context.
    Tree,
    /// Appending the whole context.
    Store,
    /// A long chunk's append and attention, after the context.
    Prefill,
    /// That for the first sequence, and in the same step one more token for each other.
    Mixed,
    /// The whole context as one chunk, with its attention.
    Prompt,
}

impl FromStr for Work {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        turboquant_runtime::plans::text::variant(name)
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Where queries, keys and values come from.
#[derive(Clone, Debug, Default, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
#[non_exhaustive]
pub enum Data {
    /// Standard normal values, which spread attention evenly.
    #[default]
    Random,
    /// The same, but one token in 509, a sink among them, has all the weight.
    Peaked,
    /// A layer that `generate --dump-qkv` wrote. Every sequence is its first tokens.
    File(PathBuf),
}

impl FromStr for Data {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match &*text.trim().to_lowercase() {
            "random" => Self::Random,
            "peaked" => Self::Peaked,
            _ => Self::File(text.into()),
        })
    }
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Random => f.pad("random"),
            Self::Peaked => f.pad("peaked"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// One call to be timed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cell {
    /// The call.
    pub work: Work,
    /// The context of each sequence.
    pub batch: Batch,
    /// Queries per sequence and head.
    pub queries: usize,
    /// The model's heads.
    pub heads: Heads,
    /// The cache's format.
    #[serde(with = "turboquant_runtime::plans::text::StoredFormat")]
    pub format: Format,
    /// What the tensors hold.
    pub data: Data,
    /// Whether values with weights under 1e-6 are skipped.
    pub sparse_values: bool,
}

impl Cell {
    /// One query for each of 32 heads over 8 of dim 128, on random data in `k4v4`. A prompt has one for each token.
    pub fn new(work: Work, batch: Batch) -> Self {
        let heads = Heads::new(32, 8, 128);
        Self {
            work,
            queries: if work == Work::Prompt { batch.longest() } else { 1 },
            batch,
            heads,
            format: Format::default(),
            data: Data::Random,
            sparse_values: false,
        }
    }

    /// The call that stands for a key's bucket.
    pub fn of(key: Key) -> Result<Self, InvalidInput> {
        let work = match key.call {
            Call::Store => Work::Store,
            Call::Prefill => Work::Prefill,
            // A model appends as it decodes, and the plan decides whether that takes a launch of its own.
            _ => Work::Step,
        };
        let mut cell = Self::new(work, Batch::even(key.batch, key.context)?);
        (cell.format, cell.heads, cell.queries) = (key.format, key.heads, key.queries);
        cell.layout().map(|_| cell)
    }

    /// The cache's layout.
    ///
    /// # Errors
    /// If the cell's sizes do not make a call.
    pub fn layout(&self) -> Result<Layout, InvalidInput> {
        let shortest = self.batch.lengths().iter().copied().fold(usize::MAX, usize::min);
        let most = match self.work {
            Work::Decode | Work::Step => Format::SPARE_TOKENS.min(shortest),
            Work::Tree => MAX_DRAFTS.min(shortest),
            Work::Store => 1,
            Work::Prefill | Work::Mixed | Work::Prompt => Key::MAX_QUERIES,
        };
        require!(
            (1..=most).contains(&self.queries),
            "expected 1 to {most} queries for this {}, got {}",
            self.work,
            self.queries
        );
        require!(
            self.work == Work::Decode || !self.batch.is_ragged(),
            "only a decode can have a ragged batch"
        );
        require!(
            self.work != Work::Mixed || self.queries > Format::SPARE_TOKENS,
            "expected a chunk of more than 16 queries for a mixed step, got {}",
            self.queries
        );
        require!(
            self.work != Work::Prompt || self.queries == shortest,
            "a prompt has a query for each of its {shortest} tokens, not {}",
            self.queries
        );
        require!(!self.sparse_values || self.heads.latent == 0, "a latent has no values to skip");
        require!(
            self.format.ageing().is_none(),
            "`{}` is two caches: time each of its formats, or use `replay`",
            self.format
        );
        self.heads.layout(self.format)
    }

    /// The most tokens that the call appends to a sequence.
    pub fn appended(&self) -> usize {
        match self.work {
            Work::Decode => 0,
            Work::Store => self.batch.longest(),
            _ => self.queries,
        }
    }

    /// Bytes that the call has to move: the cache once, and the tokens that it appends.
    pub fn bytes(&self, precision: Precision) -> Result<usize, InvalidInput> {
        let layout = self.layout()?;
        let cache: usize =
            self.lengths_after().map(|length| layout.used_bytes(length, precision)).sum();
        let appended: usize = self
            .lengths_after()
            .zip(self.lengths_before())
            .map(|(after, before)| after - before)
            .sum();
        Ok(cache + appended * layout.shape().values_per_token() * precision.bytes())
    }

    /// Tokens in each sequence after the call.
    pub fn lengths_after(&self) -> impl Iterator<Item = usize> {
        let grows = matches!(self.work, Work::Prefill | Work::Mixed);
        self.batch.lengths().iter().enumerate().map(move |(sequence, length)| {
            length + if grows { self.tokens_of(sequence) } else { 0 }
        })
    }

    pub(crate) fn lengths_before(&self) -> impl Iterator<Item = usize> {
        self.lengths_after()
            .enumerate()
            .map(|(sequence, length)| length - self.appended().min(self.tokens_of(sequence)))
    }

    /// A sequence's tokens in the call's tensors.
    pub(crate) fn tokens_of(&self, sequence: usize) -> usize {
        if self.work == Work::Mixed && sequence > 0 { 1 } else { self.appended().max(self.queries) }
    }

    pub(crate) fn operation(&self) -> Operation {
        let group = self.heads.query / self.heads.kv;
        match self.work {
            Work::Decode => Operation::Attend { group, masking: Masking::Causal },
            Work::Step | Work::Prefill | Work::Mixed | Work::Prompt => Operation::Forward { group },
            Work::Tree => Operation::Draft { group },
            Work::Store => Operation::Append,
        }
    }

    pub(crate) fn mask(&self) -> Mask {
        let parents = (0..self.queries).map(|draft| Some(draft.checked_sub(1)? / 2));
        if self.work == Work::Tree { Mask::Tree(parents.collect()) } else { Mask::Causal }
    }

    pub(crate) fn request(&self, table: &PageTable, precision: Precision) -> Request {
        let in_step = |(sequence, length)| StepSequence {
            mask: self.mask(),
            ..table.in_step(sequence, length, 0..self.tokens_of(sequence))
        };
        Request {
            sequences: self.lengths_before().enumerate().map(in_step).collect(),
            operation: self.operation(),
            precision,
        }
    }

    pub(crate) fn output_dims(&self) -> [usize; 4] {
        [self.batch.sequences(), self.heads.query, self.queries, self.heads.value_dim()]
    }

    pub(crate) fn sparse(&self) -> Option<SparseValues> {
        self.sparse_values.then(SparseValues::default)
    }

    pub(crate) fn scale(&self) -> f32 {
        1.0 / (self.heads.query_dim() as f32).sqrt()
    }

    /// The attention that a plan is chosen for. In a mixed step that is the chunk's.
    pub(crate) fn workload(&self) -> Workload {
        let group = self.heads.query / self.heads.kv;
        let queries = QueryShape { group, tokens: self.queries, masking: Masking::Causal };
        Workload {
            sequences: if self.work == Work::Mixed { 1 } else { self.batch.sequences() },
            context: self.lengths_after().fold(0, usize::max),
            queries,
            precision: Precision::Bf16,
        }
    }
}

impl fmt::Display for Cell {
    /// What differs from [`Cell::new`].
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let usual = Self::new(self.work, self.batch.clone());
        let parts = [
            (true, format!("{} {}", self.work, self.batch)),
            (self.queries != usual.queries, format!("{} queries", self.queries)),
            (self.heads != usual.heads, format!("heads {}", self.heads)),
            (self.format != usual.format, self.format.to_string()),
            (self.data != usual.data, self.data.to_string()),
            (self.sparse_values, "sparse values".into()),
        ];
        let shown: Vec<String> =
            parts.into_iter().filter(|(is_shown, _)| *is_shown).map(|(_, part)| part).collect();
        f.pad(&shown.join(", "))
    }
}
