//! The sequences and queries of one step.

use crate::{Format, MAX_DRAFTS, Mask, Precision};
use std::ops::Range;

/// The log-sum-exp of a query that sees nothing. It is finite, so that two can be subtracted.
pub const NO_LOGIT: f32 = -1.0e30;

/// One sequence of a step: where its tokens are stored, and where its new ones are in the step's tensors.
///
/// Those are `[sequences, heads, tokens, dim]`, or have a first dimension of 1 and are shared by all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepSequence {
    /// The row of the exact tokens that it has.
    pub slot: u32,
    /// Its pages, of which there is at least one. Page `n` is at `n % pages.len()`, so under a sliding window
    /// they are a ring.
    pub pages: Vec<u32>,
    /// Its tokens before the step.
    pub length: usize,
    /// Its tokens in the tensors. With none it takes no part.
    pub tokens: Range<usize>,
    /// Which of those each of them sees, if the step has their keys and values.
    pub mask: Mask,
}

/// What a step does with its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// Stores them.
    Append,
    /// Stores them, and attends causally with `group` query heads for each KV head.
    Forward {
        /// Query heads per KV head.
        group: usize,
    },
    /// Attends as that does, but leaves the sequences as they are. Only the rows of their pages past their ends change.
    Draft {
        /// Query heads per KV head.
        group: usize,
    },
    /// Attends as that does, where they are the sequences' last tokens already.
    Reread {
        /// Query heads per KV head.
        group: usize,
    },
    /// Takes them as queries alone.
    Attend {
        /// Query heads per KV head.
        group: usize,
        /// What they see.
        masking: Masking,
    },
}

impl Operation {
    /// Whether the sequences grow.
    pub const fn appends(self) -> bool {
        matches!(self, Self::Append | Self::Forward { .. })
    }

    /// Whether its tokens follow those that the sequences have.
    pub const fn has_new_tokens(self) -> bool {
        self.appends() || matches!(self, Self::Draft { .. })
    }

    /// Whether it takes keys and values.
    pub const fn has_chunk(self) -> bool {
        !matches!(self, Self::Attend { .. })
    }

    /// The most tokens of a sequence that are not a prompt's chunk. A graph can hold such a step.
    pub const fn short_tokens(self) -> usize {
        if matches!(self, Self::Draft { .. }) { MAX_DRAFTS } else { Format::SPARE_TOKENS }
    }

    /// The queries of a sequence that has so many `tokens` in the step, if there are any.
    pub const fn queries(self, tokens: usize) -> Option<QueryShape> {
        match self {
            Self::Append => None,
            Self::Forward { group } | Self::Draft { group } | Self::Reread { group } => {
                Some(QueryShape { group, tokens, masking: Masking::Causal })
            }
            Self::Attend { group, masking } => Some(QueryShape { group, tokens, masking }),
        }
    }
}

/// Which tokens each query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Masking {
    /// The queries are those of the last tokens, and each sees up to its own.
    Causal,
    /// Every query sees every token, just as the last token's query does.
    Full,
}

/// The queries of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueryShape {
    /// Query heads per KV head.
    pub group: usize,
    /// Queries per head.
    pub tokens: usize,
    /// What they see.
    pub masking: Masking,
}

impl QueryShape {
    /// Queries that read one KV head. Row `r` is token `r / group` of the group's head `r % group`,
    /// so neighbouring rows see nearly the same tokens.
    pub const fn rows(&self) -> usize {
        self.group * self.tokens
    }

    /// How many of a sequence's `length` tokens the query at `token` sees.
    pub const fn visible(&self, token: usize, length: usize) -> usize {
        match self.masking {
            Masking::Causal => (length + token + 1).saturating_sub(self.tokens),
            Masking::Full => length,
        }
    }
}

/// The size of an attention call, from which a plan is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Workload {
    /// Sequences in the batch.
    pub sequences: usize,
    /// Tokens in each.
    pub context: usize,
    /// The queries of each.
    pub queries: QueryShape,
    /// The type of its tensors.
    pub precision: Precision,
}

impl Workload {
    /// One query over one token: enough to learn which routine a device and format get.
    pub const SMALLEST: Self = Self {
        sequences: 1,
        context: 1,
        queries: QueryShape { group: 1, tokens: 1, masking: Masking::Full },
        precision: Precision::F32,
    };
}
