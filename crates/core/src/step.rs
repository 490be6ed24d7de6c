//! The queries of one attention call.

use crate::Precision;

/// The log-sum-exp of a query that sees nothing. It is finite, so that two can be subtracted.
pub const NO_LOGIT: f32 = -1.0e30;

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
